"""Starts the attention kernels. Tensors are (batch, heads, length, width), with any strides that TMA can follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from runner.optimize.kernels import attention as kernels
from runner.optimize.kernels.attention_masks import PADDING, SPAN_ROWS, WORD, summarise_mask_kernel
from runner.optimize.kernels.dropout import threshold_and_boost
from runner.optimize.kernels.launch import block_for, blocks_in, for_tma


class Tiling(NamedTuple):
    queries: int
    keys: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = None


class Tilings(NamedTuple):
    forward: Tiling
    query_grad: Tiling
    key_grad: Tiling
    splits_key_grad: bool = False
    """Whether keys and values each get a launch, since the registers cannot hold both sums."""


class Layout(NamedTuple):
    """Where the heads lie in one tensor of (batch, length, all heads, width)."""

    first_query: int
    first_key: int
    first_value: int
    heads: int
    key_heads: int
    step: int

    def apart(self, packed: Tensor) -> list[Tensor]:
        parts = zip(self[:3], (self.heads, self.key_heads, self.key_heads), strict=True)
        return [packed[:, :, first : first + self.step * count : self.step].transpose(1, 2) for first, count in parts]


class Grads(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    deltas: Tensor
    scores: Tensor | None


TILINGS = {
    64: Tilings(Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3, 96), Tiling(32, 64, 4, 3, 128)),
    128: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)),
    256: Tilings(Tiling(64, 32, 4, 2), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2), splits_key_grad=True),
}
"""By the width of a head."""
# Short sequences need many programs at once to hide each one's start. Long ones gain more from larger tiles.
LONG = 1024
LONG_AND_NARROW = Tilings(Tiling(64, 128, 4, 2), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3, 168))


def _summary_sizes(mask: Tensor, queries: int, keys: int) -> list[int]:
    """The bits by query and by key, which a bias does not have, and the spans by query and by key."""
    planes = mask.shape[0] * mask.shape[1]
    down, across = (blocks_in(length, PADDING.value) * PADDING.value for length in (queries, keys))
    words = planes * down * across // WORD.value if mask.dtype == torch.bool else 0
    return [words, words, *(planes * 2 * length // SPAN_ROWS.value for length in (down, across))]


def new_summary(mask: Tensor, queries: int, keys: int) -> Tensor:
    return mask.new_zeros(sum(_summary_sizes(mask, queries, keys)), dtype=torch.int32)


def _parts(summary: Tensor, mask: Tensor, queries: int, keys: int) -> list[Tensor | None]:
    return [each if each.numel() else None for each in summary.split_with_sizes(_summary_sizes(mask, queries, keys))]


def summarise(mask: Tensor, queries: int, keys: int) -> Tensor:
    summary, is_bias = new_summary(mask, queries, keys), mask.dtype != torch.bool
    mask, across = mask.expand(-1, -1, queries, keys), blocks_in(keys, SPAN_ROWS.value)
    summarise_mask_kernel[(mask.shape[0] * mask.shape[1] * blocks_in(queries, SPAN_ROWS.value) * across,)](
        mask if is_bias else mask.view(torch.uint8), mask.amax(-1).contiguous() if is_bias else None,
        *_parts(summary, mask, queries, keys), mask.stride(), mask.shape[1], queries, keys,
    )  # fmt: skip
    return summary


def by_position(like: Tensor, heads: int, length: int, width: int) -> Tensor:
    """Heads side by side in memory, as the linear layers around attention want them."""
    return like.new_empty((like.shape[0], length, heads, width)).transpose(1, 2)


def _tiles(tensor: Tensor | None, rows: int, columns: int | None = None) -> TensorDescriptor | None:
    if tensor is None:
        return None
    block = [1, 1, rows, columns or max(block_for(tensor.shape[3]), 16)]
    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), block)


@dataclass
class Flash:
    """One call of attention. It fills tensors that the caller makes."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    causal: bool
    scale: float
    cap: float | None
    dropout: float
    draws: list[Tensor]
    summary: Tensor | None

    def __post_init__(self) -> None:
        self.query, self.key, self.value = for_tma(self.query), for_tma(self.key), for_tma(self.value)
        self.batch, self.heads, self.queries, width = self.query.shape
        self.keys = self.key.shape[2]
        self.bias, self.parts, self.planes = None, list[Tensor | None]([None] * 4), (1, 1)
        if self.mask is not None and self.summary is not None:
            self.parts = _parts(self.summary, self.mask, self.queries, self.keys)
            self.planes = self.mask.shape[0], self.mask.shape[1]
        if self.mask is not None and self.mask.is_floating_point():
            self.bias = for_tma(self.mask.expand(-1, -1, self.queries, self.keys))
        width = max(block_for(max(width, self.value.shape[3])), 64)
        self.tilings = LONG_AND_NARROW if width == 64 and self.keys > LONG else TILINGS[width]

    def forward(self, out: Tensor, tops: Tensor, log_totals: Tensor, sinks: Tensor | None) -> None:
        tiling = self.tilings.forward
        self._launch(kernels.attention_kernel, tiling, _tiles(out, tiling.queries), tops, log_totals, sinks)

    def backward(self, out: Tensor, grad_out: Tensor, grads: Grads, tops: Tensor, log_totals: Tensor) -> None:
        tiling, by_row = self.tilings.query_grad, (tops, log_totals, grads.deltas)
        tiled = [_tiles(each, tiling.queries) for each in (out, grad_out, grads.query)]
        scores = _tiles(grads.scores, tiling.queries, tiling.keys)
        self._launch(kernels.attention_query_grad_kernel, tiling, *tiled, scores, *by_row)
        tiling = self.tilings.key_grad
        with self.by_group(grads, 1) as partial:
            keys, values = (_tiles(each, tiling.keys) for each in partial)
            for wanted in [(keys, None), (None, values)] if self.tilings.splits_key_grad else [(keys, values)]:
                self._launch(
                    kernels.attention_key_grad_kernel, tiling, _tiles(grad_out, tiling.queries), *wanted, *by_row
                )

    @contextmanager
    def by_group(self, grads: Grads, group: int) -> Iterator[list[Tensor]]:
        """Gradients of keys and values to fill for each `group` of the queries' heads. They are then summed."""
        whole, count = [grads.key, grads.value], self.heads // group
        if count == self.key.shape[1]:
            yield whole
            return
        partial = [by_position(each, count, *each.shape[2:]) for each in whole]
        yield partial
        for terms, total in zip(partial, whole, strict=True):
            torch.sum(terms.unflatten(1, (total.shape[1], -1)), 2, out=total)

    def _launch(self, kernel: Any, tiling: Tiling, *own: object) -> None:
        by_key = kernel is kernels.attention_key_grad_kernel
        blocks = blocks_in(self.keys, tiling.keys) if by_key else blocks_in(self.queries, tiling.queries)
        kernel[(blocks * self.batch * self.heads,)](
            _tiles(self.query, tiling.queries), _tiles(self.key, tiling.keys), _tiles(self.value, tiling.keys), *own,
            _tiles(self.bias, tiling.queries, tiling.keys), *self.parts[by_key::2],
            *(self.draws or (None, None)), *threshold_and_boost(self.dropout), self.scale, self.cap,
            (self.heads, self.heads // self.key.shape[1], self.queries, self.keys, *self.planes),
            CAUSAL=self.causal, RAGGED=bool(self.queries % PADDING.value or self.keys % PADDING.value),
            num_warps=tiling.num_warps, num_stages=tiling.num_stages, maxnreg=tiling.maxnreg,
        )  # fmt: skip
