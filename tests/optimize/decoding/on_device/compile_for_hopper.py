"""Compiles the kernels of a step for sm_90 with no GPU. Triton's interpreter cannot run their PTX."""

import torch
import triton

from runner.devices.cpu import Cpu
from runner.optimize.decoding.loop import LoopDecoder
from runner.optimize.decoding.structure import read_stack
from runner.optimize.decoding.tiles import Chip
from runner.optimize.decoding.triton_operators import TritonOperators
from tests.optimize.decoding.models import quantise, tiny
from tests.optimize.no_driver import NoDriver

# As little shared memory as a GeForce has.
CHIP = Chip(132, 99 * 1024)


def compile_only(kernel, *arguments, warmup, **options):
    compiled = run(kernel, *arguments, warmup=True, **options)
    assert compiled.metadata.shared <= CHIP.shared_bytes and "griddepcontrol.wait" in compiled.asm["ptx"]
    print(compiled.name)


triton.runtime.driver.set_active(NoDriver())
run, triton.JITFunction.run = triton.JITFunction.run, compile_only
operators = TritonOperators(Cpu(), is_step=True)
operators.chip, operators.has_bf16_mma, operators.overlap = CHIP, True, {"OVERLAP": 1, "launch_pdl": True}
operators.late = operators.overlap | {"OVERLAP": 2}
sizes = {"hidden_size": 512, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 1}
stack = read_stack(quantise(tiny("llama", dtype=torch.bfloat16, **sizes), "w4"))
for batch in (1, 64):
    LoopDecoder(stack, batch, 8, operators, operators).step(torch.zeros(batch, dtype=torch.int64))
