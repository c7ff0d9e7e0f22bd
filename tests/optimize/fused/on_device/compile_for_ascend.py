"""Launches every portable kernel at its largest sizes. On the stand-in CANN, triton-ascend really compiles each."""

from dataclasses import replace

import torch

from runner.optimize.kernels.portable import Kernels

kernels = Kernels()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="npu")


def loss(kernels, dtype):
    logits, labels = empty(4, 128256, dtype=dtype), empty(4, dtype=torch.int64)
    kernels.cross_entropy(logits, labels, -100, empty(4, dtype=torch.float32), torch.empty_like(logits))


# Under autocast the residual is float32, which takes the most room.
x, gain = empty(16, kernels.widest_norm, dtype=torch.float32), empty(kernels.widest_norm, dtype=torch.float32)
normed = kernels.rms_norm(x, x.bfloat16(), gain, 1e-5, torch.bfloat16, torch.empty_like(x))
kernels.rms_norm_backward(normed.normed, x, x, gain, normed.inverse_rms)
angles = empty(8, 128, dtype=torch.float32)
kernels.rope_backward(kernels.rope(empty(16, 48 * 128), angles, angles, 8 * 128), angles, angles, None)
kept = kernels.gated_matmul(empty(16, 64), empty(14336, 64), empty(14336, 64))
kernels.gated_grads(empty(16, 64), empty(64, 14336), kept)
loss(kernels, torch.bfloat16)
loss(kernels, torch.float16)
print("every kernel fits", flush=True)

try:
    loss(replace(kernels, loss_block=65536), torch.bfloat16)
except Exception as error:
    print("a block that is too large is refused:", "overflow" in str(error).lower())
