"""Flex attention, whose mask is a function."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask, noop_mask

from runner.flops.formulas.pairs import Attention, mask_pairs
from runner.flops.values import asked_once, values_of
from runner.flops.work import UNKNOWN_MASK, Formula, Work

MOST_PAIRS_AT_ONCE = 2**24
Mod = Callable[..., Tensor]
Shape = tuple[int, int, int, int]


def _flex(
    query: Tensor, key: Tensor, value: Tensor, block_mask: tuple[Any, ...], score_mod: Mod, mask_mod: Mod
) -> Attention:
    batch, heads, q_len, _ = query.shape
    shape, blocks = (batch, heads, q_len, key.shape[2]), block_mask[2]
    whole = Attention(prod(shape), prod(shape), query.shape[-1], value.shape[-1])
    zero = torch.zeros((), device=query.device)

    def additive(*position: Tensor) -> Tensor:
        return torch.where(mask_mod(*position), score_mod(zero, *position), -torch.inf)

    if _hides_pairs(partial(score_mod, zero), shape, query.device):
        return _visible(whole, additive, shape, shape[:2], query.device)
    if block_mask[-1] is noop_mask:
        return _listed_blocks(whole, block_mask, shape)
    # A block mask that was made for one batch entry or head holds for all.
    distinct = batch if blocks.shape[0] > 1 else 1, heads if blocks.shape[1] > 1 else 1
    visible = partial(_visible, whole, mask_mod, shape, distinct, query.device)
    # Every layer gets the same block mask, and a long one takes seconds.
    return asked_once(blocks, (block_mask[-1], whole), visible) if prod(shape[2:]) > MOST_PAIRS_AT_ONCE else visible()


def _hides_pairs(mod: Mod, shape: Shape, device: torch.device) -> bool:
    """Whether a score function is a mask too. One that is hides a key from the first query or from the last."""
    batch, heads, q_len, k_len = shape
    ends = create_mask(lambda b, h, q, k: mod(b, h, q * (q_len - 1), k), batch, heads, 2, k_len, device)
    return mask_pairs(ends, (batch, heads, 2, k_len))[0] < batch * heads * 2 * k_len


def _visible(whole: Attention, mod: Mod, shape: Shape, distinct: tuple[int, int], device: torch.device) -> Attention:
    batch, heads, q_len, k_len = shape
    rows = max(1, MOST_PAIRS_AT_ONCE // (prod(distinct) * k_len))
    pairs, note = 0, None
    for first in range(0, q_len, rows):
        size = min(rows, q_len - first)
        mask = create_mask(_from_row(first, mod), *distinct, size, k_len, device)
        visible, note = mask_pairs(mask, (batch, heads, size, k_len))
        if note == UNKNOWN_MASK:
            return replace(whole, note=note)
        pairs += visible
    return replace(whole, pairs=pairs, note=note)


def _from_row(first: int, mod: Mod) -> Mod:
    return lambda batch, head, query, key: mod(batch, head, query + first, key)


def _with_buffers(mod: Mod, buffers: Any) -> Mod:
    return lambda *args: mod(*args, *buffers)


def _listed_blocks(whole: Attention, block_mask: tuple[Any, ...], shape: Shape) -> Attention:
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


def _described(qkv: tuple[Tensor, Tensor, Tensor], score_mod: Mod, block_mask: Any, buffers: Any) -> Attention:
    of_scores, of_mask = (*buffers, (), ())[:2]
    return _flex(*qkv, block_mask, _with_buffers(score_mod, of_scores), _with_buffers(block_mask[-1], of_mask))


def _flex_forward(query: Tensor, key: Tensor, value: Tensor, score_mod: Mod, block_mask: Any, *rest: Any) -> Work:
    return _described((query, key, value), score_mod, block_mask, rest[2:]).forward()


def _flex_backward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Work:
    needed = [each.requires_grad for each in (query, key, value)]
    return _described((query, key, value), rest[4], rest[6], rest[9:]).backward(*(needed if any(needed) else ()))


FORMULAS: dict[str, Formula] = {
    "higher_order::flex_attention": _flex_forward,
    "higher_order::flex_attention_backward": _flex_backward,
}
