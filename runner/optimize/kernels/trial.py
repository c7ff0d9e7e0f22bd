"""The smallest Triton kernel, to learn whether Triton works on a device at all."""

import torch
import triton
import triton.language as tl

SIZE = 16


@triton.jit
def _fill_with_ones(out: tl.tensor, SIZE: tl.constexpr) -> None:
    tl.store(out + tl.arange(0, SIZE), 1.0)


def launch_trial(device: str) -> None:
    _fill_with_ones[(1,)](torch.empty(SIZE, dtype=torch.float32, device=device), SIZE)
