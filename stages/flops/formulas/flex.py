"""Flex attention, whose mask is a function."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask, noop_mask

from runner.stages.flops.formulas.pairs import Attention, mask_pairs
from runner.stages.flops.values import asked_once, values_of
from runner.stages.flops.work import UNKNOWN_MASK, Formula, Work

MOST_PAIRS_AT_ONCE = 2**24


def _flex(query: Tensor, key: Tensor, value: Tensor, block_mask: tuple[Any, ...], buffers: Any = ()) -> Attention:
    batch, heads, q_len, _ = query.shape
    k_len, mask_mod, blocks = key.shape[2], block_mask[-1], block_mask[2]
    square = batch * heads * q_len * k_len
    whole = Attention(square, square, query.shape[-1], value.shape[-1])
    if mask_mod is noop_mask:
        return _listed_blocks(whole, block_mask, (batch, heads, q_len, k_len))
    if q_len * k_len <= MOST_PAIRS_AT_ONCE or buffers:
        return _by_mask_function(whole, query, k_len, block_mask, buffers)
    # Every layer gets the same block mask, and a long one takes seconds.
    return asked_once(
        blocks, (mask_mod, whole, query.shape), lambda: _by_mask_function(whole, query, k_len, block_mask)
    )


def _by_mask_function(
    whole: Attention, query: Tensor, k_len: int, block_mask: tuple[Any, ...], buffers: Any = ()
) -> Attention:
    (batch, heads, q_len, _), mask_mod, blocks = query.shape, block_mask[-1], block_mask[2]
    # A block mask that was made for one batch entry or head holds for all.
    distinct = batch if blocks.shape[0] > 1 else 1, heads if blocks.shape[1] > 1 else 1
    rows = max(1, MOST_PAIRS_AT_ONCE // (prod(distinct) * k_len))
    pairs = 0
    for first in range(0, q_len, rows):
        size = min(rows, q_len - first)
        mask = create_mask(_from_row(first, mask_mod, buffers), *distinct, size, k_len, query.device)
        visible, note = mask_pairs(mask, (batch, heads, size, k_len))
        if note:
            return replace(whole, note=note)
        pairs += visible
    return replace(whole, pairs=pairs)


def _from_row(first: int, mask_mod: Callable[..., Tensor], buffers: Any) -> Callable[..., Tensor]:
    return lambda batch, head, query, key: mask_mod(batch, head, query + first, key, *buffers)


def _listed_blocks(whole: Attention, block_mask: tuple[Any, ...], shape: tuple[int, int, int, int]) -> Attention:
    """With no mask function, a pair is visible if its block is listed."""
    batch, heads, q_len, k_len = shape
    q_block, k_block = block_mask[-3:-1]
    if q_block >= q_len and k_block >= k_len:
        return whole
    pairs = 0
    for counts, columns in (block_mask[2:4], block_mask[4:6]):
        if counts is None:
            continue
        counts, columns = values_of(counts), values_of(columns)
        if counts is None or columns is None:
            return replace(whole, note=UNKNOWN_MASK)
        place = counts.device
        is_listed = torch.arange(columns.shape[-1], device=place) < counts[..., None]
        widths = ((k_len - columns.long() * k_block).clamp(0, k_block) * is_listed).sum(-1)
        heights = (q_len - torch.arange(counts.shape[-1], device=place) * q_block).clamp(0, q_block)
        pairs += int((widths * heights).sum(-1).expand(batch, heads).sum())
    return replace(whole, pairs=pairs)


def _flex_forward(query: Tensor, key: Tensor, value: Tensor, _: Any, block_mask: Any, *rest: Any) -> Work:
    return _flex(query, key, value, block_mask, *rest[3:]).forward()


def _flex_backward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Work:
    needed = [each.requires_grad for each in (query, key, value)]
    return _flex(query, key, value, rest[6], *rest[10:]).backward(*(needed if any(needed) else ()))


FORMULAS: dict[str, Formula] = {
    "higher_order::flex_attention": _flex_forward,
    "higher_order::flex_attention_backward": _flex_backward,
}
