"""Attention's work, from the query-key pairs that are visible."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import reduce
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import torch

from runner.flops.mask_ranges import range_of_tile
from runner.flops.mask_rows import is_large, tile_of
from runner.flops.values import Certainty, asked_once, certainty_of, values_of
from runner.flops.work import ASSUMED_KEYS, HIDES, UNKNOWN_BIAS, UNKNOWN_MASK, Work

MOST_PAIRS_AT_ONCE = 2**22
SMALLEST_TILE = 2**20
ASSUMPTIONS = {Certainty.BIAS_LEFT_OUT: UNKNOWN_BIAS, Certainty.ASSUMED: ASSUMED_KEYS}


@dataclass(frozen=True)
class Attention:
    pairs: int
    """Visible ones, summed over the batch and the query heads."""
    square: int
    """All of them."""
    qk_width: int
    v_width: int
    note: str | None = None

    def forward(self) -> Work:
        return self._over(self.qk_width + self.v_width)

    def backward(self, query: bool = True, key: bool = True, value: bool = True, bias: bool = False) -> Work:
        """For the gradients that are needed. A fused kernel works out all three, and the scores once more."""
        scores = query or key or bias
        needed = self._over(self.qk_width * (query + key) + self.v_width * (scores + value))
        return replace(needed, recomputed=2 * self.pairs * (3 * self.qk_width + 2 * self.v_width) - needed.flops)

    def both(self, *inputs: torch.Tensor | None) -> Work:
        """The forward pass, with the backward pass that the query, key, value and bias will need."""
        trained = [id(tensor) if tensor is not None and tensor.requires_grad else None for tensor in inputs]

        def without(unwanted: Collection[int]) -> Work:
            return self.backward(*[each is not None and each not in unwanted for each in trained])

        return replace(self.forward(), backward=without(()), backward_without=without)

    def _over(self, width: int) -> Work:
        return Work(2 * self.pairs * width, full_square=2 * self.square * width, note=self.note)


def visible_pairs(
    q_len: int, k_len: int, left: int | None = None, right: int | None = None, bottom_right: bool = False
) -> int:
    """Query i sees keys i - left to i + right; None is no limit, and `right=0` is causal.

    With `bottom_right` the last query lines up with the last key, and not the first with the first.
    """
    shift = k_len - q_len if bottom_right else 0

    def triangle(side: int) -> int:
        return side * (side + 1) // 2 if side > 0 else 0

    def up_to(diagonal: int) -> int:
        side = q_len + diagonal
        return triangle(side) - triangle(diagonal) - triangle(side - k_len) + triangle(diagonal - k_len)

    upper = q_len * k_len if right is None else up_to(shift + right)
    return max(upper - (0 if left is None else up_to(shift - left - 1)), 0)


class Hides(Enum):
    """Which values of a mask hide a pair."""

    LOW = auto()
    """Of a mask that is added to the scores. A boolean one hides where it is false."""
    HIGH = auto()
    """Of a mask that is subtracted."""
    TRUE = auto()
    ZERO = auto()


class Mask(NamedTuple):
    tensor: torch.Tensor
    hides: Hides

    def visible(self, shape: tuple[int, ...], rows: slice, columns: slice) -> torch.Tensor | None:
        """Of that tile, with each broadcast dimension left at length 1. None where the values cannot be known."""
        values = tile_of(self.tensor, shape, rows, columns)
        return None if values is None else self._shows(values)

    def shows_all_or_none(self, shape: tuple[int, ...], rows: slice, columns: slice) -> bool | None:
        """Of a tile that is not computed. None where it may show a part."""
        extremes = range_of_tile(self.tensor, shape, rows, columns)
        answers = set() if extremes is None else set(self._shows(extremes).tolist())
        return bool(answers.pop()) if len(answers) == 1 else None

    def _shows(self, values: torch.Tensor) -> torch.Tensor:
        if self.hides is Hides.TRUE:
            return ~values.bool()
        if self.hides is Hides.ZERO or not values.is_floating_point():
            return values.bool()
        return values < -HIDES if self.hides is Hides.HIGH else values > HIDES


def mask_pairs(
    mask: torch.Tensor, shape: Sequence[int], true_hides: bool = False, causal: bool = False
) -> tuple[int, str | None]:
    """The pairs that a boolean or additive mask leaves visible when broadcast to `shape`, and what was assumed."""
    hides = Hides.TRUE if true_hides and not mask.is_floating_point() else Hides.LOW
    return pairs_under([Mask(mask, hides)], tuple(shape), causal)


def pairs_under(masks: Sequence[Mask], shape: tuple[int, ...], causal: bool = False) -> tuple[int, str | None]:
    """The pairs that all these masks leave visible, and what was assumed."""
    if len(masks) > 1:
        return _pairs_under(masks, shape, causal)
    return asked_once(masks[0].tensor, (shape, masks[0].hides, causal), lambda: _pairs_under(masks, shape, causal))


def _pairs_under(masks: Sequence[Mask], shape: tuple[int, ...], causal: bool) -> tuple[int, str | None]:
    *outer, q_len, k_len = shape
    if not prod(shape):
        return 0, None
    count = _by_halves if all(m.tensor.is_meta for m in masks) and any(is_large(m.tensor) for m in masks) else _by_rows
    if (pairs := count(masks, shape, causal, slice(0, q_len), slice(0, k_len))) is None:
        return prod(outer) * visible_pairs(q_len, k_len, right=0 if causal else None), UNKNOWN_MASK
    return pairs, ASSUMPTIONS.get(max(certainty_of(mask.tensor) for mask in masks))


def _by_halves(masks: Sequence[Mask], shape: tuple[int, ...], causal: bool, rows: slice, columns: slice) -> int | None:
    """Only the tiles on an edge of what is visible are computed, so a window or a triangle takes linear time."""
    height, width = rows.stop - rows.start, columns.stop - columns.start
    shown = [mask.shows_all_or_none(shape, rows, columns) for mask in masks]
    if False in shown:
        return 0
    if all(shown):
        return prod(shape[:-2]) * visible_pairs(height, width, right=rows.start - columns.start if causal else None)
    if height * width <= SMALLEST_TILE:
        return _by_rows(masks, shape, causal, rows, columns)
    halves = product(_halves(rows), [columns]) if height >= width else product([rows], _halves(columns))
    first = _by_halves(masks, shape, causal, *next(halves))
    second = None if first is None else _by_halves(masks, shape, causal, *next(halves))
    return None if first is None or second is None else first + second


def _halves(span: slice) -> tuple[slice, slice]:
    middle = (span.start + span.stop) // 2
    return slice(span.start, middle), slice(middle, span.stop)


def _by_rows(masks: Sequence[Mask], shape: tuple[int, ...], causal: bool, rows: slice, columns: slice) -> int | None:
    outer, width = prod(shape[:-2]), columns.stop - columns.start
    pairs, first, at_once = 0, rows.start, max(1, MOST_PAIRS_AT_ONCE // (outer * width))
    while first < rows.stop:
        some = slice(first, min(first + at_once, rows.stop))
        parts = [part for mask in masks if (part := mask.visible(shape, some, columns)) is not None]
        if len(parts) < len(masks):
            return None
        visible, height = reduce(torch.logical_and, parts), some.stop - first
        if causal:
            visible = visible.expand(*visible.shape[:-2], height, width).tril(first - columns.start)
        pairs += int(visible.count_nonzero()) * (outer * height * width // visible.numel())
        # The first rows show how much of the mask is only broadcast.
        first, at_once = some.stop, max(1, MOST_PAIRS_AT_ONCE // (prod(visible.shape[:-2]) * width))
    return pairs


def lengths(cumulative: torch.Tensor | Sequence[int]) -> list[int] | None:
    """Of packed sequences, from their starts and the last one's end. None where the values cannot be known."""
    if isinstance(cumulative, torch.Tensor):
        values = values_of(cumulative)
        return None if values is None else lengths(values.tolist())
    return [end - start for start, end in pairwise(cumulative)]
