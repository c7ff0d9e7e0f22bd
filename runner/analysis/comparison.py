"""A comparison: each later side against the first, case by case."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from runner import units
from runner.analysis.pairing import Side, pair_cases, pair_runs, varying_axes
from runner.analysis.significance import (
    Estimate,
    Judgement,
    MemoryChange,
    Rule,
    estimate,
    judge,
    judge_memory,
    stray_limit,
)
from runner.analysis.sweeps import changed_sources
from runner.results.fields import Json, differences, field
from runner.results.reader import StoredRun

SAME_MACHINE = ("name", "threads", "count")


@dataclass
class Timed:
    side: Side
    run: StoredRun
    case: Json
    estimate: Estimate

    @cached_property
    def profile(self) -> Json:
        position = self.run.result["cases"].index(self.case)
        return self.run.in_full().result["cases"][position].get("profile") or {}

    @property
    def mode(self) -> str | None:
        mode: str | None = field(self.case, "seconds", "mode")
        return mode


@dataclass
class Pair:
    a: Timed
    b: Timed
    point: str
    """Where in the sweeps the pair is; empty for two lone runs."""
    judgement: Judgement
    drift: dict[str, float]
    """B over A for each gauge of the machine that moved by more than the least effect."""
    memory: MemoryChange | None
    """Of the peak, where both sides have one."""

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.point, self.b.case["name"])))

    @property
    def takes_more_memory(self) -> bool:
        return self.memory is not None and self.memory.verdict == "more"

    @cached_property
    def caveats(self) -> list[str]:
        caveats = []
        changed = differences(self.a.case.get("work") or {}, self.b.case.get("work") or {})
        work = [f"{key} {old} -> {new}" for key, old, new in changed]
        old, new = (field(side.case, "flops", "model") for side in (self.a, self.b))
        if None not in (old, new) and old != new:
            work.append(f"model FLOPs {old:,} -> {new:,}")
        if work:
            caveats.append(f"different work: {', '.join(work)}")
        if self.a.mode != self.b.mode:
            caveats.append(f"timed in different modes: {self.a.mode} -> {self.b.mode}, so no verdict")
        if self.drift:
            gauges = ", ".join(f"{name} {units.times(ratio)}" for name, ratio in self.drift.items())
            caveats.append(f"the machine itself changed: fixed work took {gauges} the time")
        if self.a.run.files is self.b.run.files and (edited := changed_sources([self.a.run, self.b.run])):
            caveats.append(f"changed during the sweep: {', '.join(*edited.values())}")
        if self.b.case["role"] == "stand_in":
            caveats.append("a stand-in on both sides, not the full-size model")
        for side in (self.a, self.b):
            if strays := side.estimate.strays:
                times = ", ".join(units.times(seconds / side.estimate.seconds) for seconds in strays)
                caveats.append(
                    f"{units.plural(len(strays), 'stray process')} left out on {side.side.name}: {times} the rest"
                )
            if side.run.result["status"] != "ok":
                caveats.append(f"the run on {side.side.name} ended as {side.run.result['status']}")
        return caveats


@dataclass
class Unpaired:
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
        return Counter(pair.judgement.verdict for pair in self.pairs)

    @property
    def advice(self) -> str | None:
        """How to settle what is still open."""
        unsettled = [pair for pair in self.pairs if pair.judgement.verdict == "inconclusive"]
        if not unsettled:
            return None
        if any(pair.a.mode != pair.b.mode for pair in unsettled):
            return "Run both sides with the same benchmark.mode."
        fewest = min(side.estimate.processes for pair in unsettled for side in (pair.a, pair.b))
        if fewest == 1:
            return "One process cannot show the noise between processes. Run both sides again with repeats=5."
        repeats = max(5, 4 * fewest)
        if any(pair.drift for pair in unsettled):
            return f"The machine's speed changed. Run both sides back to back on a quiet one, with repeats={repeats}."
        return f"Run both sides again with repeats={repeats}, which at least halves the interval, on a quiet machine."

    def by_change(self) -> list[Pair]:
        """Established changes first, the largest first."""

        def rank(pair: Pair) -> tuple[bool, float]:
            ratio = pair.judgement.ratio
            has_changed = pair.judgement.verdict in ("faster", "slower") or pair.takes_more_memory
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
                    if case_a and case_b and _has_time(case_a) and _has_time(case_b):
                        limit = stray_limit(case_a["seconds"], case_b["seconds"])
                        a, b = _timed(first, run_a, case_a, rule, limit), _timed(side, run_b, case_b, rule, limit)
                        timed.append((a, b, point))
                    else:
                        comparison.unpaired += _unpaired((first, run_a, case_a), (side, run_b, case_b), point)
            elif lone := run_a or run_b:
                here, there = (first, side) if run_a else (side, first)
                is_lost = run_a is not None and any(map(_has_time, lone.result["cases"]))
                reason = f"no such run on {there.name}"
                comparison.unpaired.append(Unpaired(here.name, lone.label, None, reason, is_lost))
    for a, b, point in timed:
        gauges = _gauge_ratios(a, b) if rule.drift else {}
        judgement = judge(a.estimate, b.estimate, rule, len(timed), list(gauges.values()))
        if a.mode != b.mode:
            judgement = Judgement(judgement.ratio, judgement.low, judgement.high, "inconclusive")
        drift = {name: ratio for name, ratio in gauges.items() if max(ratio, 1 / ratio) > 1 + rule.least_effect}
        comparison.pairs.append(Pair(a, b, point, judgement, drift, _memory(a, b, rule)))
    return comparison


def _memory(a: Timed, b: Timed, rule: Rule) -> MemoryChange | None:
    old, new = (side.case.get("peak_memory") for side in (a, b))
    return judge_memory(old, new, field(b.run.result, "device", "kind"), rule) if old and new else None


def _gauge_ratios(a: Timed, b: Timed) -> dict[str, float]:
    """Another chip, or other threads or ranks, is a change that was meant, and no drift."""
    if any(field(a.run.result, "device", key) != field(b.run.result, "device", key) for key in SAME_MACHINE):
        return {}
    old, new = (field(side.case, "seconds", "gauge") or {} for side in (a, b))
    return {name: new[name] / old[name] for name in old if name in new}


def _has_time(case: Json | None) -> bool:
    return bool(case and case["status"] == "ok" and field(case, "seconds", "median"))


def _timed(side: Side, run: StoredRun, case: Json, rule: Rule, limit: float) -> Timed:
    return Timed(side, run, case, estimate(case["seconds"], field(run.result, "device", "kind"), rule, limit))


Place = tuple[Side, StoredRun, Json | None]


def _unpaired(a: Place, b: Place, point: str) -> Iterator[Unpaired]:
    (_, _, case_a), (side_b, run_b, case_b) = a, b
    was_timed = _has_time(case_a)
    if case_a and was_timed and (case_b or run_b.result["status"] != "ok"):
        reason = f"no longer runs; {_why_untimed(run_b, case_b)}"
        yield Unpaired(side_b.name, point, case_a["name"], reason, is_regression=True)
        return
    for (side, run, case), (other, _, partner) in ((a, b), (b, a)):
        if case and not partner:
            yield Unpaired(side.name, point, case["name"], f"no such {case['role']} case on {other.name}", was_timed)
        elif case and not _has_time(case):
            yield Unpaired(side.name, point, case["name"], _why_untimed(run, case))


def _why_untimed(run: StoredRun, case: Json | None) -> str:
    if case and case["status"] != "ok":
        return f"{case['status']}: {case.get('reason')}"
    if case and case["role"] == "bound_only":
        return "a bound, not a measurement"
    if run.result["status"] != "ok":
        return f"the run ended as {run.result['status']}: {field(run.result, 'error', 'message') or 'no message'}"
    return "not timed"
