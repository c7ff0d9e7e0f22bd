"""Whether two times differ, decided on one figure a process: the samples of a process are not independent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import sub
from statistics import NormalDist, fmean, median, quantiles, stdev
from typing import Literal

from runner.errors import require_range
from runner.results.records import Repeat, Timing

Verdict = Literal["faster", "slower", "same", "inconclusive"]

# How far the medians of identical processes are taken to scatter, where a side has only one.
CPU_NOISE = 0.10
ACCELERATOR_NOISE = 0.05
# A coarse timer can give every process the same figure. That is not certainty.
LEAST_NOISE = 0.002
# A process is a stray when it is slower than its side's median by this many deviations, and by this share.
STRAY_DEVIATIONS = 5
LEAST_STRAY = 0.05
FEWEST_KEPT = 3
# For the drift between two runs that no gauge shows, the interval must clear this share of the least effect.
DRIFT_SHARE = 1 / 3
SHORTEST_SAMPLE = 1e-9
# By how many bytes the peak resident sets of identical processes may differ. Version 0.1.0 stored those.
CPU_MEMORY_NOISE = 4 * 2**20
QUARTILE_IN_DEVIATIONS = NormalDist().inv_cdf(0.75)


@dataclass(frozen=True)
class Rule:
    confidence: float = 0.95
    """That all the intervals of one comparison hold, together."""
    least_effect: float = 0.03
    noise: float | None = None
    """Between processes, for a side that has only one. None leaves it to the kind of device."""
    drift: float = 2.0
    """How many times as much as a gauge a case may be slowed by the machine."""
    memory_rise: float = 0.10
    """The share by which peak memory may rise."""

    def __post_init__(self) -> None:
        require_range("--confidence", self.confidence, 0.5, 0.9999)
        require_range("--least-effect", self.least_effect, 0, 1)
        require_range("--noise", self.noise, LEAST_NOISE, 1)
        require_range("--drift", self.drift, 0, 10)
        require_range("--memory-rise", self.memory_rise, 0, 1000)


@dataclass(frozen=True)
class Estimate:
    """A side's time, on a log scale, where a ratio is a difference."""

    mean: float
    deviation: float
    processes: int
    strays: tuple[float, ...] = ()
    """The seconds of each process that was left out."""

    @property
    def seconds(self) -> float:
        return math.exp(self.mean)

    def per(self, amount: float) -> "Estimate":
        return replace(self, mean=self.mean - math.log(amount))

    @property
    def variance_of_mean(self) -> float:
        return self.deviation**2 / self.processes


@dataclass(frozen=True)
class TimeChange:
    ratio: float
    low: float
    high: float
    verdict: Verdict


@dataclass(frozen=True)
class MemoryChange:
    a: float
    b: float
    verdict: Literal["more", "less", "same"]

    @property
    def ratio(self) -> float:
        return self.b / self.a


def memory_change(a: float, b: float, device_kind: str | None, rule: Rule) -> MemoryChange:
    """An accelerator's allocator counts exactly. A CPU's stored figure may be a resident set, which wanders."""
    noise = CPU_MEMORY_NOISE if device_kind == "cpu" else 0
    is_change = abs(b - a) > noise and round(max(a, b) / min(a, b) - 1, 9) > rule.memory_rise
    return MemoryChange(a, b, "same" if not is_change else "more" if b > a else "less")


def processes_of(timing: Timing) -> list[Repeat]:
    return [process for process in timing.repeats if process.median] or [Repeat(timing.median, timing.samples)]


def _logs(timing: Timing) -> list[float]:
    return sorted(math.log(process.median) for process in processes_of(timing) if process.median)


def stray_limit(a: Timing, b: Timing) -> float:
    """From the median distance of a process to its side's median, which the strays themselves cannot raise."""
    distances = []
    for logs in map(_logs, (a, b)):
        middle = median(logs)
        # Of an odd number, one process is the median, and its distance of 0 says nothing.
        distances += sorted(abs(value - middle) for value in logs)[len(logs) % 2 :]
    return max(STRAY_DEVIATIONS * median(distances or [0]) / QUARTILE_IN_DEVIATIONS, LEAST_STRAY)


def estimate(timing: Timing, device_kind: str | None, rule: Rule, limit: float) -> Estimate:
    """A disturbance only ever slows a process, and one such process among five would hide most real changes."""
    logs = _logs(timing)
    slowest_kept = median(logs) + limit
    kept = max(sum(value <= slowest_kept for value in logs), FEWEST_KEPT)
    logs, strays = logs[:kept], tuple(map(math.exp, logs[kept:]))
    mean = fmean(logs)
    if len(logs) > 1:
        deviation = math.sqrt(math.fsum((value - mean) ** 2 for value in logs) / (len(logs) - 1))
        return Estimate(mean, max(deviation, LEAST_NOISE), len(logs), strays)
    assumed = CPU_NOISE if device_kind in ("cpu", None) else ACCELERATOR_NOISE
    # A process whose own samples wander shows a machine that is noisier than assumed.
    return Estimate(mean, rule.noise or max(assumed, scatter(timing.samples)), 1)


def paired_estimate(a: Timing, b: Timing) -> Estimate | None:
    """Of B's time over A's, where most of their processes sampled in turn. Each pair of those gives one figure."""
    met = {process.meeting: process for process in a.repeats if process.meeting and process.median}
    pairs = [(met[process.meeting], process) for process in b.repeats if process.meeting in met and process.median]
    changes = [median(changes) for pair in pairs if (changes := list(map(sub, *map(_turns_of, pair[::-1]))))]
    if len(changes) < max(FEWEST_KEPT, len(a.repeats) / 2, len(b.repeats) / 2):
        return None
    return Estimate(fmean(changes), max(stdev(changes), LEAST_NOISE), len(changes))


def _turns_of(process: Repeat) -> list[float]:
    """The median logarithm of each turn's samples."""
    logs = (math.log(max(sample, SHORTEST_SAMPLE)) for sample in process.samples)
    return [median(turn) for length in process.turns if (turn := list(islice(logs, length)))]


def scatter(samples: list[float]) -> float:
    """The relative standard deviation, from the quartiles, so that a stray sample does not count."""
    if len(samples) < 2:
        return 0.0
    lower, _, upper = quantiles(samples, method="inclusive")
    return math.log(upper / lower) / (2 * QUARTILE_IN_DEVIATIONS) if lower > 0 else 0.0


def time_change(a: Estimate, b: Estimate, rule: Rule, pairs: int, gauges: Sequence[float] = ()) -> TimeChange:
    """Welch's interval for B over A, widened by Bonferroni's rule for the number of pairs compared together.

    `gauges` are B over A for fixed work. The interval also takes in what the machine's own change could explain.
    """
    variance = a.variance_of_mean + b.variance_of_mean
    doubt = sum(side.variance_of_mean**2 / (side.processes - 1) for side in (a, b) if side.processes > 1)
    freedom = variance**2 / doubt if doubt else math.inf
    margin = _margin(variance, freedom, rule, pairs)
    return judged(b.mean - a.mean, margin, rule, gauges, may_be_same=min(a.processes, b.processes) > 1)


def paired_change(change: Estimate, rule: Rule, pairs: int) -> TimeChange:
    """Student's interval. Both sides met the same drift, so no gauge counts."""
    margin = _margin(change.variance_of_mean, change.processes - 1, rule, pairs)
    return judged(change.mean, margin, rule, (), may_be_same=True)


def _margin(variance: float, freedom: float, rule: Rule, pairs: int) -> float:
    # scipy.stats has these tests whole, but takes longer to import than a comparison may take.
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, (1 - rule.confidence) / (2 * pairs))) * math.sqrt(variance)


def judged(change: float, margin: float, rule: Rule, gauges: Sequence[float], *, may_be_same: bool) -> TimeChange:
    """`change` and `margin` are on a log scale."""
    least = math.log1p(rule.least_effect)
    drifts = [0, *(rule.drift * math.log(ratio) for ratio in gauges)]
    low, high = change - margin - max(drifts), change + margin - min(drifts)
    verdict: Verdict = "inconclusive"
    if max(low, -high) > DRIFT_SHARE * least and abs(change) >= least:
        verdict = "slower" if change > 0 else "faster"
    elif max(high, -low) <= least and may_be_same:
        verdict = "same"
    # Two processes a side and many pairs give an interval too wide for a float.
    low, high = max(low, change - 100), min(high, change + 100)
    return TimeChange(math.exp(change), math.exp(low), math.exp(high), verdict)
