"""Ways to measure a result against the truth. Each gives the error, and the truth's size in the same measure."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from runner.accuracy.sketch import Sketch

Norm = Callable[[Any, Any], tuple[float, float]]

ONE_ELEMENT_MAY_ERR_TIMES = 8
CHUNK_ELEMENTS = 2**24


def sketch_l2(got: Sketch, truth: Sketch) -> tuple[float, float]:
    return float(torch.dist(got.values, truth.values)), float(truth.values.norm())


def sketch_max(got: Sketch, truth: Sketch) -> tuple[float, float]:
    if not truth.values.numel():
        return 0.0, 0.0
    return float(torch.dist(got.values, truth.values, math.inf)), float(truth.values.abs().max())


def tensor_max(got: Tensor, truth: Tensor) -> tuple[float, float]:
    real = (torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in (got, truth))
    maxima = [(float(gap.max()), float(size.max())) for gap, size in _gaps(*real)] or [(0.0, 0.0)]
    return max(gap for gap, _ in maxima), max(size for _, size in maxima)


def elementwise(got: Tensor, truth: Tensor) -> tuple[float, float]:
    """The larger of the relative error of the whole and, with more room, that of the worst element.

    An element is set against its own size plus the typical size, since a sum may cancel to nearly nothing.
    """
    error = 0.0
    for gap, size in () if got.dtype == truth.dtype and torch.equal(got, truth) else _gaps(got, truth):
        tiny = torch.finfo(size.dtype).tiny
        # Scaled first, so that no square overflows.
        amax = size.max().clamp_min(tiny)
        gap, size = gap.div_(amax), size.div_(amax)
        typical = size.square().mean().sqrt().clamp_min(tiny)
        whole, worst = gap.square().mean().sqrt() / typical, (gap / (size + typical)).max()
        error = max(error, float(torch.maximum(whole, worst / ONE_ELEMENT_MAY_ERR_TIMES)))
    return error, 1.0


def _gaps(got: Tensor, truth: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each element's error and size, a chunk at a time. An integer, a NaN or an infinity is equal or infinitely off."""
    dtype = torch.promote_types(truth.dtype, torch.float32) if truth.itemsize > 1 else torch.float32
    for chunks in zip(*(each.flatten().split(CHUNK_ELEMENTS) for each in (got, truth) if each.numel()), strict=True):
        actual, expected = (chunk.to(dtype) for chunk in chunks)
        if truth.is_floating_point() or truth.is_complex():
            same = (actual == expected) | (actual.isnan() & expected.isnan())
            gap = (actual - expected).abs().nan_to_num_(math.inf, math.inf)
        else:
            same, gap = torch.eq(*chunks), torch.full_like(expected, math.inf)
        yield gap.masked_fill_(same, 0), expected.abs().nan_to_num_(0, 0, 0)
