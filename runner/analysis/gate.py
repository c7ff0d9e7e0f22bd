"""What `--fail-on-regression` fails on: a regression, or the lack of evidence that there is none."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist, median

from runner import units
from runner.analysis.comparison import Comparison, Pair, Timed
from runner.analysis.significance import CPU_MEMORY_NOISE, QUARTILE_IN_DEVIATIONS, Rule

HIGHEST_UNCLEARED_RATIO = 1.2
FEWEST_PAIRS_TO_SHOW_NOISE = 4
# On normal data it tells as much as a standard deviation of this share of the values.
EFFICIENCY_OF_MEDIAN_DEVIATION = 0.37


@dataclass
class Failure:
    side: str
    point: str
    case: str | None
    reason: str

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.point, self.case))) or self.side


def gate_failures(comparison: Comparison) -> list[Failure]:
    limit = ratio_limit(comparison)
    failures = [
        Failure(pair.b.side.name, pair.point, pair.b.case.name, reason)
        for pair in comparison.by_change()
        if (reason := why_it_fails(pair, limit))
    ]
    lost = (entry for entry in comparison.unpaired if entry.is_regression)
    failures += [Failure(entry.side, entry.point, entry.case, entry.reason) for entry in lost]
    for run_a, run_b, side in comparison.runs:
        status = run_b.record.status
        # A case that fails on both sides fails both runs, and is no regression.
        is_alike = status == run_a.record.status == "failed"
        if status != "ok" and not is_alike and any(case.step_seconds for case in run_b.record.cases):
            message = run_b.record.error.message if run_b.record.error else "it has not finished"
            failures.append(Failure(side.name, run_b.label, None, f"the run ended as {status}: {message}"))
    return failures


def why_it_fails(pair: Pair, limit: float) -> str:
    return "; ".join([*_of_the_time(pair, limit), *_of_the_work(pair), *_of_the_memory(pair)])


def ratio_limit(comparison: Comparison) -> float:
    """The ratio above which an inconclusive pair fails.

    Among many unchanged pairs some pass 1.2 by chance. So the limit rises to what their own scatter explains, but
    allows for no more scatter than a lone pair could have and still pass.
    """
    from scipy.special import stdtrit

    rule, changes = comparison.rule, [math.log(pair.time.ratio) for pair in comparison.pairs]
    limit = math.log(HIGHEST_UNCLEARED_RATIO)
    if len(changes) >= FEWEST_PAIRS_TO_SHOW_NOISE and (middle := median(changes)) < limit:
        share = 1 - (1 - rule.confidence) / (2 * len(changes))
        deviation = median(abs(change - middle) for change in changes) / QUARTILE_IN_DEVIATIONS
        explained = max(middle, 0) + float(stdtrit(EFFICIENCY_OF_MEDIAN_DEVIATION * len(changes), share)) * deviation
        most = limit * NormalDist().inv_cdf(share) / NormalDist().inv_cdf(max(rule.confidence, Rule.confidence))
        limit = max(limit, min(explained, most))
    return max(math.exp(limit), 1 + rule.least_effect)


def _of_the_time(pair: Pair, limit: float) -> Iterator[str]:
    ratio, verdict = pair.time.ratio, pair.time.verdict
    if pair.a.timing.mode != pair.b.timing.mode:
        yield f"timed in {pair.b.timing.mode} mode against {pair.a.timing.mode} mode: use one benchmark.mode"
    elif pair.change.verdict == "slower":
        yield f"slower: {pair.in_words}"
    elif verdict == "slower":
        yield f"the step takes {units.times(ratio)} the time, for different work: if intended, record a new baseline"
    elif round(ratio, 9) > round(limit, 9):
        cause = "the machine's speed changed" if pair.drift else "the runs are too noisy to rule out a regression"
        yield f"{units.times(ratio)} the time, which is over {units.times(limit)}, and {cause}"


def _of_the_work(pair: Pair) -> Iterator[str]:
    """A smaller step is quicker, however much slower the code has become."""
    old, new = ({**side.case.work, "tokens": side.case.tokens} for side in (pair.a, pair.b))
    shrunk = [key for key in ("batch", "seq", "tokens") if _has_fallen(old.get(key), new.get(key))]
    for key in (["step"] if old.get("step") != new.get("step") else shrunk)[:1]:
        yield f"the work differs from the baseline's: {key} {old.get(key)} -> {new.get(key)}"


def _has_fallen(old: object, new: object) -> bool:
    return isinstance(old, int | float) and isinstance(new, int | float) and new < old


def _of_the_memory(pair: Pair) -> Iterator[str]:
    if pair.memory and pair.takes_more_memory:
        yield f"peak memory rose from {units.size(pair.memory.a)} to {units.size(pair.memory.b)}"
    elif pair.a.case.peak_memory and not _was_memory_measured(pair.b):
        yield "peak memory was measured before and is not now: add peak_memory to benchmark.metrics"
    elif _was_memory_measured(pair.a) and not pair.memory and (now := pair.b.case.peak_memory or 0) > CPU_MEMORY_NOISE:
        yield f"peak memory rose from too little to measure to {units.size(now)}"


def _was_memory_measured(side: Timed) -> bool:
    """A peak that is too small for a CPU to see is null."""
    return bool(side.case.peak_memory) or "peak_memory" in (side.case.metrics or [])
