"""The way from a merged projection to attention: each head's RMSNorm, if any, and RoPE."""

from typing import Any

import torch
from torch import Tensor

from runner.optimize.kernels.flash import Layout
from runner.optimize.kernels.heads import rotate_in_place_kernel, split_heads_kernel
from runner.optimize.kernels.launch import block_for, blocks_in
from runner.optimize.rewrites.ops import composite, kernel
from runner.optimize.rewrites.ops.sums import shared_dtype, sum_shares

# Backward, each program ends with a sum across its warps.
PROGRAMS, BACKWARD_PROGRAMS = 1024, 528
# Of half rows, for each program.
ELEMENTS = 1024


def _programs(like: Tensor, is_backward: bool) -> int:
    return (BACKWARD_PROGRAMS if is_backward else PROGRAMS) if like.is_cuda else 2


def _launch(
    merged: list[Tensor | None], parts: list[Tensor], tables: list[Tensor], weights: list[Tensor], numbers: list[float]
) -> None:
    (batch, length, heads, width), block = parts[0].shape, block_for(parts[0].shape[3] // 2)
    dense = [
        None if each is None else each.contiguous() for each in (*merged, *parts, *tables, *(weights or (None, None)))
    ]
    split_heads_kernel[(_programs(parts[0], merged[1] is not None),)](
        *dense, (batch * length, tables[0].numel() // width, *numbers),
        HEADS=heads, KEY_HEADS=parts[1].shape[2], HALF=width // 2, BLOCK=block, ROWS=ELEMENTS // block,
    )  # fmt: skip


def _fake(merged: Tensor, heads: int, dtype: torch.dtype, tables: list[Tensor], *_: Any) -> list[Tensor]:
    width = int(tables[0].shape[-1])
    key_heads = (merged.shape[2] // width - heads) // 2
    kinds = [(heads, dtype), (key_heads, dtype), (key_heads, merged.dtype)]
    return [merged.new_empty((*merged.shape[:2], count, width), dtype=each) for count, each in kinds]


@kernel(_fake)
def split_heads(
    merged: Tensor, heads: int, dtype: torch.dtype, tables: list[Tensor], weights: list[Tensor], numbers: list[float]
) -> list[Tensor]:
    parts = _fake(merged, heads, dtype, tables)
    _launch([merged, None, None], parts, tables, weights, numbers)
    return parts


def _fake_grads(grads: list[Tensor], *_: Any) -> list[Tensor]:
    batch, length, _heads, width = grads[2].shape
    merged = grads[2].new_empty((batch, length, sum(each.shape[2] for each in grads) * width))
    return [merged, merged.new_empty((_programs(merged, True), 2, width), dtype=torch.float32)]


@kernel(_fake_grads)
def split_heads_backward(
    grads: list[Tensor], merged: Tensor | None, tables: list[Tensor], weights: list[Tensor], numbers: list[float]
) -> list[Tensor]:
    results = _fake_grads(grads)
    _launch([merged, *results], grads, tables, weights, numbers)
    return results


@kernel(lambda *_: None, writes=("packed",))
def rotate_in_place(
    packed: Tensor, layout: list[int], cos: Tensor, sin: Tensor, pairs_neighbours: bool, is_backward: bool
) -> None:
    """`packed` is contiguous."""
    where, tokens, half = Layout(*layout), packed.shape[0] * packed.shape[1], cos.shape[-1] // 2
    rows = max(ELEMENTS // block_for(half), 1)
    rotate_in_place_kernel[(blocks_in(tokens * (where.heads + where.key_heads), rows),)](
        packed, cos.contiguous(), sin.contiguous(), tokens, cos.numel() // (2 * half), *where[:2], *where[3:],
        packed.shape[3], half, block_for(half), rows, pairs_neighbours, is_backward,
    )  # fmt: skip


class _Heads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: int, dtype: torch.dtype, numbers: list[float], merged: Tensor, *rest: Tensor) -> Any:
        ctx.save_for_backward(merged if rest[2:] else None, *rest)
        ctx.numbers = numbers
        return tuple(split_heads(merged, heads, dtype, list(rest[:2]), list(rest[2:]), numbers))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        merged, cos, sin, *weights = ctx.saved_tensors
        grad, sums = split_heads_backward(
            [each.contiguous() for each in grads], merged, [cos, sin], weights, ctx.numbers
        )
        of_weights = sum_shares(sums.flatten(1)[None], shared_dtype(weights)).view(2, -1) if weights else ()
        return None, None, None, grad, None, None, *of_weights


@composite
def rotated_heads(
    merged: Tensor, heads: int, dtype: torch.dtype, tables: list[Tensor], weights: list[Tensor], numbers: list[float]
) -> list[Tensor]:
    """Queries and keys of (batch, heads, length, width), and the values as they lie in `merged`.

    `numbers` are the norms' eps and what is added to their weights.
    """
    query, key, value = _Heads.apply(heads, dtype, numbers, merged, *tables, *weights)
    return [query.transpose(1, 2), key.transpose(1, 2), value.flatten(2)]
