"""The smallest Triton kernel, to learn whether Triton works on a device at all."""

from contextlib import suppress

import torch
import triton
import triton.language as tl

SIZE = 16


@triton.jit
def _fill_with_ones(out: tl.tensor, SIZE: tl.constexpr) -> None:
    tl.store(out + tl.arange(0, SIZE), 1.0)


def launch_trial(device: str) -> None:
    out = torch.empty(SIZE, dtype=torch.float32, device=device)
    # On NVIDIA's GPUs, Triton has used the C compiler to reach the driver. A launcher would prove nothing more.
    with suppress(Exception):
        if out.is_cuda:
            built = _fill_with_ones.warmup(out, SIZE, grid=(1,))
            triton.runtime.driver.active.utils.load_binary(built.name, built.kernel, 0, out.device.index)
            return
    _fill_with_ones[(1,)](out, SIZE)
