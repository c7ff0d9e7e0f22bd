"""A comparison: each later side against the first, case by case."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from runner import units
from runner.analysis.measures import STEP_TIME, Measure
from runner.analysis.pairing import Side, pair_cases, pair_runs, varying_axes
from runner.analysis.significance import (
    Estimate,
    MemoryChange,
    Rule,
    TimeChange,
    estimate,
    memory_change,
    paired_change,
    paired_estimate,
    stray_limit,
    time_change,
)
from runner.analysis.sweeps import changed_sources
from runner.analysis.throughput import amount_of, fair_measure, in_words
from runner.results.mappings import differences
from runner.results.provenance import OURS
from runner.results.reader import StoredRun
from runner.results.records import Profile, Timing
from runner.results.result import CaseResult


@dataclass
class Timed:
    side: Side
    run: StoredRun
    case: CaseResult
    timing: Timing
    estimate: Estimate

    @cached_property
    def profile(self) -> Profile:
        return self.run.in_full().record.cases[self.run.record.cases.index(self.case)].profile or Profile()


@dataclass
class Pair:
    a: Timed
    b: Timed
    point: str
    """Where in the sweeps the pair is; empty for two lone runs."""
    time: TimeChange
    """Of one step, whatever its work. The gate goes by this."""
    measure: Measure | None
    """What the verdict goes by: the step time, or a rate where the amounts of work differ. None if no rate is known."""
    change: TimeChange
    """Of the time for equal work. It holds the verdict."""
    drift: dict[str, float]
    """B over A for each gauge of the machine that moved by more than the least effect."""
    memory: MemoryChange | None
    """Of the peak memory, where both sides have one."""
    paired: int = 0
    """How many pairs of processes sampled in turn, if the ratio and its interval come from those."""

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.point, self.b.case.name)))

    @property
    def interval(self) -> str:
        low, high = self.change.low, self.change.high
        return f"{units.ratio(low)} to {units.ratio(high)}" if high < 1000 * low else "too wide to tell"

    @property
    def rate(self) -> Measure | None:
        return None if self.measure is STEP_TIME else self.measure

    @property
    def in_words(self) -> str:
        return in_words(self.change.ratio, self.measure or STEP_TIME)

    @property
    def takes_more_memory(self) -> bool:
        return self.memory is not None and self.memory.verdict == "more"

    @cached_property
    def caveats(self) -> list[str]:
        caveats = []
        changed = list(differences(self.a.case.work, self.b.case.work))
        work = [f"{key} {old} -> {new}" for key, old, new in changed]
        old, new = self.a.case.model_flops, self.b.case.model_flops
        if None not in (old, new) and old != new:
            work.append(f"model FLOPs {old:,} -> {new:,}")
        if not changed and self.measure is not STEP_TIME and self.a.case.tokens != self.b.case.tokens:
            work.append(f"tokens {self.a.case.tokens} -> {self.b.case.tokens}")
        if work:
            caveats.append(f"different work: {', '.join(work)}")
        if not self.measure:
            caveats.append("the amounts of work differ and no rate is known, so a shorter step may not be faster code")
        if self.a.timing.mode != self.b.timing.mode:
            caveats.append(f"timed in different modes: {self.a.timing.mode} -> {self.b.timing.mode}, so no verdict")
        if self.drift:
            gauges = ", ".join(f"{name} {units.times(ratio)}" for name, ratio in self.drift.items())
            caveats.append(f"the machine itself changed: fixed work took {gauges} the time")
        if self.a.run.files is self.b.run.files and (edited := changed_sources([self.a.run, self.b.run])):
            caveats.append(f"changed during the sweep: {', '.join(*edited.values())}")
        if self.b.case.role == "stand_in":
            caveats.append("a stand-in on both sides, not the full-size model")
        for side in (self.a, self.b):
            if strays := side.estimate.strays:
                times = ", ".join(units.times(seconds / side.estimate.seconds) for seconds in strays)
                caveats.append(
                    f"{units.plural(len(strays), 'stray process')} left out on {side.side.name}: {times} the rest"
                )
            if side.run.record.status != "ok":
                caveats.append(f"the run on {side.side.name} ended as {side.run.record.status}")
        return caveats


@dataclass
class Unpaired:
    run: StoredRun
    side: str
    point: str
    case: str | None
    reason: str
    is_regression: bool = False
    """It was timed on the first side, and is not on a later one."""


@dataclass
class Comparison:
    sides: list[Side]
    rule: Rule
    runs: list[tuple[StoredRun, StoredRun, Side]]
    pairs: list[Pair]
    unpaired: list[Unpaired]

    @property
    def tally(self) -> Counter[str]:
        return Counter(pair.change.verdict for pair in self.pairs)

    @property
    def advice(self) -> str | None:
        """How to settle what is still open."""
        unsettled = [pair for pair in self.pairs if pair.change.verdict == "inconclusive"]
        if not unsettled:
            return None
        if any(pair.a.timing.mode != pair.b.timing.mode for pair in unsettled):
            return "Run both sides with the same benchmark.mode."
        if not all(pair.measure for pair in unsettled):
            return "Run both sides with the flops stage, so that their throughput can be compared."
        fewest = min(side.estimate.processes for pair in unsettled for side in (pair.a, pair.b))
        if fewest == 1:
            return "One process cannot show the noise between processes. Run both sides again with repeats=5."
        repeats = max(5, 4 * fewest)
        if any(pair.drift for pair in unsettled):
            return f"The machine's speed changed. Run both sides back to back on a quiet one, with repeats={repeats}."
        return f"Run both sides again with repeats={repeats}, which at least halves the interval, on a quiet machine."

    def name_of(self, pair: Pair) -> str:
        return f"{pair.b.side.name} {pair.name}" if len(self.sides) > 2 else pair.name

    def by_change(self) -> list[Pair]:
        """Established changes first, the largest first."""

        def rank(pair: Pair) -> tuple[bool, float]:
            ratio = pair.change.ratio
            has_changed = pair.change.verdict in ("faster", "slower") or pair.takes_more_memory
            return has_changed, max(ratio, 1 / ratio)

        return sorted(self.pairs, key=rank, reverse=True)


def compare(sides: list[Side], rule: Rule) -> Comparison:
    first, axes = sides[0], varying_axes(sides)
    comparison = Comparison(sides, rule, [], [], [])
    timed: list[tuple[Timed, Timed, str]] = []
    for side in sides[1:]:
        for run_a, run_b in pair_runs(first, side, axes):
            if run_a and run_b:
                comparison.runs.append((run_a, run_b, side))
                point = run_b.label_on(axes) or run_a.label_on(axes)
                for case_a, case_b in pair_cases(run_a, run_b):
                    if case_a and case_b and (old := _timing(case_a)) and (new := _timing(case_b)):
                        limit = stray_limit(old, new)
                        a = Timed(first, run_a, case_a, old, estimate(old, run_a.record.device.kind, rule, limit))
                        b = Timed(side, run_b, case_b, new, estimate(new, run_b.record.device.kind, rule, limit))
                        timed.append((a, b, point))
                    else:
                        comparison.unpaired += _unpaired((first, run_a, case_a), (side, run_b, case_b), point)
            elif lone := run_a or run_b:
                here, there = (first, side) if run_a else (side, first)
                is_lost = run_a is not None and any(map(_timing, lone.record.cases))
                reason = f"no such run on {there.name}"
                comparison.unpaired.append(Unpaired(lone, here.name, lone.label, None, reason, is_lost))
    comparison.pairs = [_judge(a, b, point, rule, len(timed)) for a, b, point in timed]
    return comparison


def _judge(a: Timed, b: Timed, point: str, rule: Rule, pairs: int) -> Pair:
    paired = paired_estimate(a.timing, b.timing)
    gauges = _gauge_ratios(a, b) if rule.drift and not paired else {}
    if paired:
        a, b = (replace(side, estimate=replace(side.estimate, strays=())) for side in (a, b))

    def change_by(measure: Measure | None) -> TimeChange:
        old, new = (amount_of(side.case, measure) for side in (a, b))
        if paired:
            change = paired_change(paired.per(new / old), rule, pairs)
        else:
            change = time_change(a.estimate.per(old), b.estimate.per(new), rule, pairs, list(gauges.values()))
        is_unfair = a.timing.mode != b.timing.mode or (not measure and change.verdict != "slower")
        return replace(change, verdict="inconclusive") if is_unfair else change

    counted_alike = a.run.record.versions.get(OURS) == b.run.record.versions.get(OURS)
    measure, time = fair_measure(a.case, b.case, counted_alike=counted_alike), change_by(STEP_TIME)
    change = time if measure is STEP_TIME else change_by(measure)
    drift = {name: ratio for name, ratio in gauges.items() if max(ratio, 1 / ratio) > 1 + rule.least_effect}
    return Pair(a, b, point, time, measure, change, drift, _memory(a, b, rule), paired.processes if paired else 0)


def _memory(a: Timed, b: Timed, rule: Rule) -> MemoryChange | None:
    old, new = a.case.peak_memory, b.case.peak_memory
    return memory_change(old, new, b.run.record.device.kind, rule) if old and new else None


def _gauge_ratios(a: Timed, b: Timed) -> dict[str, float]:
    """Another chip, or other threads or ranks, is a change that was meant, and no drift."""
    if len({(each.name, each.threads, each.count) for each in (a.run.record.device, b.run.record.device)}) > 1:
        return {}
    old, new = a.timing.gauge or {}, b.timing.gauge or {}
    return {name: new[name] / old[name] for name in old if name in new}


def _timing(case: CaseResult | None) -> Timing | None:
    return case.seconds if case and case.status == "ok" and case.step_seconds else None


Place = tuple[Side, StoredRun, CaseResult | None]


def _unpaired(a: Place, b: Place, point: str) -> Iterator[Unpaired]:
    (_, _, case_a), (side_b, run_b, case_b) = a, b
    was_timed = bool(_timing(case_a))
    if case_a and was_timed and (case_b or run_b.record.status != "ok"):
        reason = f"no longer runs; {_why_untimed(run_b, case_b)}"
        yield Unpaired(run_b, side_b.name, point, case_a.name, reason, is_regression=True)
        return
    for (side, run, case), (other, _, partner) in ((a, b), (b, a)):
        if case and not partner:
            yield Unpaired(run, side.name, point, case.name, f"no such {case.role} case on {other.name}", was_timed)
        elif case and not _timing(case):
            yield Unpaired(run, side.name, point, case.name, _why_untimed(run, case))


def _why_untimed(run: StoredRun, case: CaseResult | None) -> str:
    if case and case.status != "ok":
        return f"{case.status}: {case.reason}"
    if case and case.role == "bound_only":
        return "a bound, not a measurement"
    if run.record.status != "ok":
        error = run.record.error
        return f"the run ended as {run.record.status}: {error.message if error else 'no message'}"
    return "not timed"
