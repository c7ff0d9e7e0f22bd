"""Compiles the Gluon kernels for sm_90 with no GPU. Triton's interpreter cannot run them."""

import torch
import triton
from triton.backends.compiler import GPUTarget

from runner.optimize.kernels import hopper, hopper_tiles
from runner.optimize.kernels.cuda import HopperKernels
from runner.optimize.kernels.portable import Finish

SHARED_MEMORY = 227 * 1024


class NoDriver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_only(kernel, *arguments, warmup, **options):
    compiled = run(kernel, *arguments, warmup=True, **options)
    if kernel is hopper.matmul_and_finish_kernel:
        print("fits" if compiled.metadata.shared <= SHARED_MEMORY and "m64n256k" in compiled.asm["ptx"] else "wrong")


triton.runtime.driver.set_active(NoDriver())
run, triton.JITFunction.run = triton.JITFunction.run, compile_only
kernels, x = HopperKernels(), torch.empty(256, 256, dtype=torch.bfloat16)
kernels.gated_grads(x, x, kernels.gated_matmul(x, x, x))
kernels.logit_grads(x, x, torch.zeros(256, dtype=torch.int64), -100, torch.empty(256))
kernels.logit_grads(x, x, torch.zeros(256, dtype=torch.int64), -100, torch.empty(256), (), Finish(x[0], 30.0))
narrow, pair = x.to(torch.float8_e4m3fn), (torch.ones(()), torch.ones(()))
kernels.gated_matmul(narrow, narrow, narrow, pair, pair)
kernels.multiply(hopper_tiles.ACTIVATED.value, x, [x], (x, x, x[0]), activation="gelu", tail=[x, x])
table = torch.empty(2, 3, dtype=torch.int32)
kernels.multiply(hopper_tiles.SLOPED.value, x, [x], (x, x, x.float()), groups=(table, table, 256))
kernels.multiply(hopper_tiles.PLAIN_GRADS.value, x, [x, x], (x,), tail=[x, x])
kernels.weight_grads(x, x, table[0])
