"""The FLOPs of work that was not counted, as a linear function of terms that are known without counting."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy

Terms = tuple[float, ...]

MOST_POINTS = 64
MOST_REMEMBERED = 4096
NEGLIGIBLE = 1e-9
MOST_LEVERAGE = 50
"""A point far outside the counted ones would magnify whatever the terms fail to explain."""


class Estimate(NamedTuple):
    flops: float
    error: float
    """In FLOPs, by how far the fit misses counted points that it is not given."""
    is_checked: bool
    """Whether there are more counted points than the fit needs, so that `error` says something."""


class Fit:
    def __init__(self) -> None:
        self.points: deque[tuple[Terms, int]] = deque(maxlen=MOST_POINTS)
        self._answers: dict[Terms, Estimate | None] = {}
        self._solution: _Solution | None = None

    def add(self, terms: Terms, flops: int) -> None:
        self.points.append((terms, flops))
        self._answers, self._solution = {}, None

    def estimate(self, terms: Terms) -> Estimate | None:
        """None where the counted points do not settle it."""
        if terms not in self._answers:
            if len(self._answers) > MOST_REMEMBERED:
                self._answers.clear()
            self._answers[terms] = self._work_out(terms) if self.points else None
        return self._answers[terms]

    def _work_out(self, terms: Terms) -> Estimate | None:
        solution = self._solution = self._solution or _Solution(self.points)
        if same := [flops for known, flops in self.points if known == terms]:
            flops = fmean(same)
            return Estimate(flops, solution.error * flops, len(self.points) > solution.rank)
        row = numpy.array(terms, dtype=float) / solution.scale
        inside = solution.basis @ row
        if numpy.linalg.norm(row - inside @ solution.basis) > 100 * NEGLIGIBLE * numpy.linalg.norm(row):
            return None
        flops = max(0.0, float(inside @ solution.weights))
        is_near = solution.error < NEGLIGIBLE or numpy.linalg.norm(inside / solution.spread) < MOST_LEVERAGE
        return Estimate(flops, solution.error * flops, bool(solution.distinct > solution.rank and is_near))


class _Solution:
    def __init__(self, points: Sequence[tuple[Terms, int]]) -> None:
        rows = numpy.array([terms for terms, _ in points], dtype=float)
        flops = numpy.array([flops for _, flops in points], dtype=float)
        self.scale = numpy.maximum(numpy.abs(rows).max(axis=0), 1)
        left, spread, basis = numpy.linalg.svd(rows / self.scale, full_matrices=False)
        self.rank = rank = int((spread > NEGLIGIBLE * spread[0]).sum())
        self.distinct = len({terms for terms, _ in points})
        left, self.spread, self.basis = left[:, :rank], spread[:rank], basis[:rank]
        self.weights = left.T @ flops / self.spread
        # A point's residual over one less its leverage is what the fit would miss it by, had it been left out.
        freedom = 1 - numpy.square(left).sum(axis=1)
        misses = numpy.abs(flops - left @ (left.T @ flops)) / numpy.maximum(flops, max(flops.mean() / 10, 1))
        self.error = float((misses[freedom > 1e-6] / freedom[freedom > 1e-6]).max(initial=0))
