"""AdamW's update of any number of tensors in one launch, which reads and writes each byte once.

torch's fused kernel takes its tensors in its arguments, so it needs a launch for each 320 blocks, and they do not
fill a large GPU. This one reads them from a table.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.optimize.kernels.launch import blocks_in

BLOCK, WARPS = 1024, 4
ALIGNMENT = tl.constexpr(16)
COLUMNS = tl.constexpr(6)
"""Of the table: the addresses of a weight, its gradient, its two averages and its step, and then its size."""


@triton.jit
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """In the first steps the difference would cancel most of float32's digits."""
    return tl.where(x > -0.03, -x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), 1 - tl.exp(x))


@triton.jit
def _address(row: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(row).to(like.dtype), ALIGNMENT)


@triton.jit
def _update(row: tl.tensor, like: tl.tensor, at: tl.tensor, inside: tl.tensor, numbers: "tl.tuple") -> None:
    # The quotes let Triton 3.2, which Ascend uses and which has no tuples, import this file.
    decay, gain1, gain2, eps, step_size, inverse_root = numbers
    weights, grads = _address(row, like) + at, _address(row + 1, like) + at
    means, squares = _address(row + 2, like) + at, _address(row + 3, like) + at
    weight, grad = tl.load(weights, inside).to(tl.float32), tl.load(grads, inside).to(tl.float32)
    mean, square = tl.load(means, inside).to(tl.float32), tl.load(squares, inside).to(tl.float32)
    mean += gain1 * (grad - mean)
    square = (1 - gain2) * square + gain2 * grad * grad
    tl.store(weights, weight - decay * weight - step_size * mean / (tl.sqrt(square) * inverse_root + eps), inside)
    tl.store(means, mean, inside)
    tl.store(squares, square, inside)


@triton.jit
def adamw_kernel(
    like: tl.tensor,
    table: tl.tensor,
    owners: tl.tensor,
    firsts: tl.tensor,
    lr: tl.tensor,
    decay: tl.tensor,
    gain1: tl.tensor,
    gain2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`owners` has the tensor of each block, and `firsts` the first block of each tensor. A gain is 1 - beta."""
    owner = tl.load(owners + tl.program_id(0))
    row = table + owner * COLUMNS
    start = (tl.program_id(0) - tl.load(firsts + owner)) * BLOCK
    step, size = tl.load(tl.load(row + 4).to(tl.pointer_type(tl.float32))), tl.load(row + 5)
    step_size, inverse_root = lr / _one_minus_exp(step * log_beta1), tl.rsqrt(_one_minus_exp(step * log_beta2))
    numbers, at = (decay, gain1, gain2, eps, step_size, inverse_root), start + tl.arange(0, BLOCK)
    # Only an access with no mask is made 16 bytes at a time.
    if start + BLOCK <= size:
        _update(row, like, at, None, numbers)
    else:
        _update(row, like, at, at < size, numbers)


def table_of(*columns: Sequence[Tensor]) -> tuple[int, ...] | None:
    """Of the weights, gradients, means, squares and steps. None where the kernel cannot take them."""
    *four, steps = columns
    every = [each for column in four for each in column]
    addresses = [list(map(Tensor.data_ptr, column)) for column in columns]
    is_dense = all(map(Tensor.is_contiguous, every)) and len({each.dtype for each in every}) == 1
    is_aligned = not math.gcd(*chain.from_iterable(addresses[:-1])) % ALIGNMENT.value
    if not (is_dense and is_aligned and {each.dtype for each in steps} == {torch.float32}):
        return None
    return tuple(chain.from_iterable(zip(*addresses, map(Tensor.numel, four[0]), strict=True)))


def adamw(
    like: Tensor, table: tuple[int, ...], lr: float, beta1: float, beta2: float, weight_decay: float, eps: float
) -> None:
    """`like` has the dtype and device of the weights. Each step has been counted already."""
    owners, firsts = _blocks(table[COLUMNS.value - 1 :: COLUMNS.value], like.device)
    logs = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
    adamw_kernel[(len(owners),)](
        like, _on_device(table, like.device), owners, firsts,
        float(lr), float(lr * weight_decay), 1.0 - beta1, 1.0 - beta2, *logs, float(eps), BLOCK=BLOCK, num_warps=WARPS,
    )  # fmt: skip


def _on_device(numbers: Sequence[int], device: torch.device) -> Tensor:
    """The host must not wait for the backward pass to end."""
    return torch.tensor(numbers, device="cpu", pin_memory=device.type != "cpu").to(device, non_blocking=True)


@lru_cache(maxsize=64)
def _blocks(sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    counts = [blocks_in(size, BLOCK) for size in sizes]
    repeats = _on_device(counts, device)
    return torch.repeat_interleave(repeats, output_size=sum(counts)).int(), repeats.cumsum(0) - repeats
