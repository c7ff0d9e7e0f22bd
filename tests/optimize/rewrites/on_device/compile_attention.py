"""Compiles the Gluon attention kernels for sm_90 with no GPU."""

import torch
import triton

from runner.optimize.kernels import hopper_flash
from runner.optimize.kernels.flash import Grads, new_summary
from tests.optimize.no_driver import NoDriver

SHARED_MEMORY = 227 * 1024


def compile_only(kernel, *arguments, warmup, **options):
    compiled = run(kernel, *arguments, warmup=True, **options)
    if "HGMMA" in (code := compiled.asm["sass"]):
        # Short of registers, ptxas waits for each instruction of a matmul, and only prints a note.
        is_asynchronous = 0 < 4 * code.count("WARPGROUP.DEPBAR") < code.count("HGMMA")
        print("sound" if compiled.metadata.shared <= SHARED_MEMORY and is_asynchronous else "wrong")


def flash_of(width, mask=None, causal=False, dropout=0.0):
    x, rows = torch.empty(1, 2, 200, width, dtype=torch.bfloat16), torch.empty(1, 2, 200)
    summary, draws = None if mask is None else new_summary(mask, 200, 200), [rows.int()] * 2 if dropout else []
    flash = hopper_flash.HopperFlash(x, x, x, mask, causal, 1.0, None, dropout, draws, summary)
    if mask is None:
        flash.forward(x, rows, rows, None)
    return lambda: flash.backward(x, x, Grads(x, x, x, rows, None), rows, rows)


triton.runtime.driver.set_active(NoDriver())
run, triton.JITFunction.run = triton.JITFunction.run, compile_only
hopper_flash.multiprocessors_of = lambda device: 1
flash_of(64, dropout=0.1)()
flash_of(128, causal=True)
flash_of(128, torch.empty(1, 1, 200, 200, dtype=torch.bool))()
