"""Where a series of times moves to a new level."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from runner.analysis.significance import LEAST_NOISE, Estimate, Rule, TimeChange, judged, time_change

FEWEST_TO_SHOW_NOISE = 8
# The largest steps may be real changes, so they are left out of the noise.
SHARE_OF_STEPS_KEPT = 0.7
# What the root mean square of that share of normal values is of their standard deviation.
SHRINKAGE = 0.556
# Degrees of freedom of that estimate for each point. Set by simulation, so that false alarms stay under 5%.
FREEDOM_A_POINT = 0.7


@dataclass(frozen=True)
class Level:
    time: Estimate
    gauges: dict[str, float]
    """The logarithm of the seconds of each piece of fixed work."""


@dataclass(frozen=True)
class _Stretch:
    """Neighbours that are taken to have one speed."""

    start: int
    count: int
    mean: float
    gauges: dict[str, float]

    def joined(self, later: "_Stretch") -> "_Stretch":
        count = self.count + later.count

        def mean(ours: float, theirs: float) -> float:
            return (ours * self.count + theirs * later.count) / count

        gauges = {name: mean(ours, later.gauges[name]) for name, ours in self.gauges.items() if name in later.gauges}
        return _Stretch(self.start, count, mean(self.mean, later.mean), gauges)


def change_points(levels: Sequence[Level], rule: Rule, steps_in_all: int) -> dict[int, TimeChange]:
    """By the place of the first point at each new level. `steps_in_all` are those of all series on one page."""
    if len(levels) >= FEWEST_TO_SHOW_NOISE:
        return _between_stretches(levels, rule, steps_in_all)
    changes = (
        time_change(old.time, new.time, rule, steps_in_all, _drift(old.gauges, new.gauges))
        for old, new in pairwise(levels)
    )
    return {place: change for place, change in enumerate(changes, 1) if _is_change(change)}


def _between_stretches(levels: Sequence[Level], rule: Rule, steps_in_all: int) -> dict[int, TimeChange]:
    """Joins the two neighbours that differ least, until all that are left differ beyond the series' own noise."""
    from scipy.special import stdtrit

    means = [level.time.mean for level in levels]
    doubt = (1 - rule.confidence) / (2 * steps_in_all)
    reach = -float(stdtrit(FREEDOM_A_POINT * len(means), doubt)) * _noise(means)

    def between(old: _Stretch, new: _Stretch) -> tuple[bool, float, TimeChange]:
        change, margin = new.mean - old.mean, reach * math.sqrt(1 / old.count + 1 / new.count)
        verdict = judged(change, margin, rule, _drift(old.gauges, new.gauges), may_be_same=False)
        return _is_change(verdict), abs(change) / margin, verdict

    stretches = [_Stretch(place, 1, level.time.mean, level.gauges) for place, level in enumerate(levels)]
    gaps = [between(old, new)[:2] for old, new in pairwise(stretches)]
    while gaps and not (weakest := min(gaps))[0]:
        place = gaps.index(weakest)
        stretches[place : place + 2] = [stretches[place].joined(stretches[place + 1])]
        del gaps[place]
        for near in range(max(place - 1, 0), min(place + 1, len(gaps))):
            gaps[near] = between(stretches[near], stretches[near + 1])[:2]
    return {new.start: between(old, new)[2] for old, new in pairwise(stretches)}


def _noise(means: Sequence[float]) -> float:
    """The standard deviation of one point, from the steps between neighbours."""
    squares = sorted((new - old) ** 2 for old, new in pairwise(means))
    kept = squares[: math.ceil(SHARE_OF_STEPS_KEPT * len(squares))]
    return max(math.sqrt(fmean(kept) / 2) / SHRINKAGE, LEAST_NOISE)


def _drift(old: dict[str, float], new: dict[str, float]) -> list[float]:
    return [math.exp(new[name] - old[name]) for name in old if name in new]


def _is_change(change: TimeChange) -> bool:
    return change.verdict in ("faster", "slower")
