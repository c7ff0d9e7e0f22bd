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
STANDARD_ERRORS = 4


class Estimate(NamedTuple):
    flops: float
    error: float
    """In FLOPs, by how far it may miss, to judge by the fit's misses of the counted points."""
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
        if same := solution.by_terms.get(terms):
            return Estimate(fmean(same), solution.scatter * fmean(same), len(self.points) > solution.rank)
        row = numpy.array(terms, dtype=float) / solution.scale
        inside = solution.basis @ row
        if numpy.linalg.norm(row - inside @ solution.basis) > 100 * NEGLIGIBLE * numpy.linalg.norm(row):
            return None
        flops = max(0.0, float(inside @ solution.weights))
        # Far from the counted points, whatever the terms fail to explain is magnified.
        leverage = float(numpy.linalg.norm(inside / solution.spread))
        error = solution.error * max(flops, leverage) if solution.error > NEGLIGIBLE else 0.0
        return Estimate(flops, error, len(solution.by_terms) > solution.rank)


class _Solution:
    """Least squares of the relative misses."""

    def __init__(self, points: Sequence[tuple[Terms, int]]) -> None:
        self.by_terms: dict[Terms, list[int]] = {}
        for terms, each in points:
            self.by_terms.setdefault(terms, []).append(each)
        self.scatter = max((max(same) - min(same)) / max(fmean(same), 1) for same in self.by_terms.values())
        """Among counts that no term tells apart."""
        rows = numpy.array([terms for terms, _ in points], dtype=float)
        flops = numpy.array([flops for _, flops in points], dtype=float)
        self.scale, sizes = numpy.maximum(numpy.abs(rows).max(axis=0), 1), numpy.maximum(flops, flops.mean() / 10 + 1)
        left, spread, basis = numpy.linalg.svd(rows / self.scale / sizes[:, None], full_matrices=False)
        self.rank = rank = int((spread > NEGLIGIBLE * spread[0]).sum())
        left, self.spread, self.basis = left[:, :rank], spread[:rank], basis[:rank]
        along = left.T @ (flops / sizes)
        self.weights = along / self.spread
        misses = numpy.linalg.norm(flops / sizes - left @ along)
        self.error = float(STANDARD_ERRORS * misses / max(len(points) - rank, 1) ** 0.5)
