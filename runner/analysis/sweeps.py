"""What a sweep shows. Points are set against each other only where they ran the same code on like work."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from runner import units
from runner.analysis.findings import SHOWN, run_findings
from runner.report.blocks import Finding, some
from runner.results.fields import Json, field
from runner.results.provenance import changed_files
from runner.results.reader import Stored, StoredRun

# What may differ between two runs of one model.
SHAPE_OF_A_STEP = ("batch", "seq", "arguments")
LEAST_EFFECT_NAMED = 1.005

Point = tuple[StoredRun, float]


@dataclass(frozen=True)
class Measure:
    title: str
    path: tuple[str, ...]
    unit: units.Unit
    higher_is_better: bool

    @property
    def is_bound(self) -> bool:
        return self.path[0] == "bound"

    def of(self, case: Json) -> float | None:
        return field(case, *self.path) or None

    def best(self, points: Iterable[Point]) -> Point:
        return (max if self.higher_is_better else min)(points, key=lambda point: point[1])


TOKEN_RATE = Measure("tokens/s", ("tokens_per_second",), units.count, higher_is_better=True)
FLOP_RATE = Measure("FLOP/s", ("flops_per_second",), units.flop_rate, higher_is_better=True)
STEP_TIME = Measure("step time", ("seconds", "median"), units.seconds, higher_is_better=False)
MFU = Measure("MFU", ("mfu",), units.percent, higher_is_better=True)
BOUND = Measure("least step time", ("bound", "min_seconds"), units.seconds, higher_is_better=False)


def real_cases(result: Json) -> list[Json]:
    """A stand-in says nothing of the model that the point is labelled with."""
    return [case for case in result["cases"] if case["status"] == "ok" and case["role"] != "stand_in"]


def changed_sources(runs: Iterable[StoredRun]) -> dict[StoredRun, list[str]]:
    """The runs that loaded another version of a file than the first run to load it, with those files."""
    first: dict[str, str | None] = {}
    changed = {}
    for run in sorted(runs, key=lambda run: run.result.get("started") or ""):
        sources = run.result.get("sources") or {}
        if files := changed_files(first, sources):
            changed[run] = files
        else:
            first |= sources
    return changed


def ranking_measure(stored: Stored) -> Measure:
    """The first that every timed case has. Time alone would favour less work."""
    timed = [case for run in stored.runs for case in real_cases(run.result) if STEP_TIME.of(case)]
    return next(measure for measure in (TOKEN_RATE, FLOP_RATE, STEP_TIME) if all(map(measure.of, timed)))


def points_of(stored: Stored, measure: Measure) -> list[Point]:
    """One figure a run: for a suite, the geometric mean over its cases. A run that failed has none."""
    points, changed = [], changed_sources(stored.runs)
    for run in stored.runs:
        values = [value for case in real_cases(run.result) if (value := measure.of(case))]
        if values and run.result["status"] == "ok" and run not in changed:
            points.append((run, values[0] if len(values) == 1 else geometric_mean(values)))
    return points


def axes_of(stored: Stored, measure: Measure) -> list[str]:
    """`soc` moves only the bound. A time shown under a preset's name would pass for one measured on that chip."""
    return [axis for axis in stored.axes if measure.is_bound or axis.partition(".")[0] != "soc"]


def does_not_fit(run: StoredRun) -> bool:
    return any(field(case, "bound", "fits") is False for case in real_cases(run.result))


def are_comparable(points: Iterable[Point], measure: Measure) -> bool:
    return measure is MFU or is_like_work([run.result for run, _ in points], at_any_size=measure is TOKEN_RATE)


def is_like_work(results: Sequence[Json], *, at_any_size: bool) -> bool:
    """The same amount of work or, for a rate, one model at several sizes of its input."""
    suites = [real_cases(result) for result in results]
    if len(set(map(len, suites))) > 1:
        return False
    twins = zip(*suites, strict=True)
    return all(_is_same_amount(cases) or (at_any_size and _is_one_model(cases)) for cases in twins)


def _is_same_amount(cases: Sequence[Json]) -> bool:
    if all(map(_flops, cases)):
        return len({(_work(case, only=("step",)), _flops(case), case.get("tokens")) for case in cases}) == 1
    # Uncounted, the arguments of a function are taken to choose how it runs, unless they change its tensors.
    sizes = {(_work(case, without=("dtype", "arguments")), _parameters(case), case.get("tokens")) for case in cases}
    return len(sizes) == 1 and _follows(cases, lambda case: field(case, "size", "input_bytes"), ("dtype",))


def _is_one_model(cases: Sequence[Json]) -> bool:
    models = {(_work(case, without=("dtype", *SHAPE_OF_A_STEP)), _parameters(case)) for case in cases}
    return len(models) == 1 and _follows(list(filter(_flops, cases)), _flops, SHAPE_OF_A_STEP)


def _follows(cases: Sequence[Json], figure: Callable[[Json], Hashable], keys: Sequence[str]) -> bool:
    """Whether cases that agree on these keys of their work agree on the figure too."""
    known = {(_work(case, only=keys), figure(case)) for case in cases}
    return len(known) == len({work for work, _ in known})


def _work(case: Json, *, only: Sequence[str] = (), without: Sequence[str] = ()) -> str:
    work = case.get("work") or {}
    return json.dumps({key: work.get(key) for key in only or work if key not in without}, sort_keys=True)


def _flops(case: Json) -> Hashable:
    flops: Hashable = field(case, "flops", "model")
    return flops


def _parameters(case: Json) -> Hashable:
    parameters: Hashable = field(case, "size", "parameters")
    return parameters


def means_along(points: Sequence[Point], axis: str, measure: Measure) -> dict[str, float]:
    """For each value of the axis, the geometric mean over the same values of the other axes. Empty for unlike work."""
    lines: dict[str, dict[str, Point]] = defaultdict(dict)
    for run, value in points:
        if axis in run.swept:
            lines[run.label_on([key for key in run.swept if key != axis])][run.swept[axis]] = run, value
    longest = max(lines.values(), key=len, default={})
    whole = [line for line in lines.values() if line.keys() == longest.keys()]
    if len(longest) < 2 or not all(are_comparable(line.values(), measure) for line in whole):
        return {}
    return {choice: geometric_mean(line[choice][1] for line in whole) for choice in longest}


def best_point(stored: Stored) -> Point | None:
    measure = ranking_measure(stored)
    points = points_of(stored, measure)
    return measure.best(points) if points and are_comparable(points, measure) else None


def sweep_findings(stored: Stored) -> list[Finding]:
    measure = ranking_measure(stored)
    points = points_of(stored, measure)
    return [*_doubts(stored), *(_of_measured(stored, points, measure) if points else _of_bounds(stored))][:SHOWN]


def _doubts(stored: Stored) -> Iterator[Finding]:
    def how_many(runs: Sequence[StoredRun]) -> str:
        return f"{units.plural(len(runs), 'point')} of {len(stored.runs):,}"

    if changed := changed_sources(stored.runs):
        files = list(dict.fromkeys(file for files in changed.values() for file in files))
        advice = f"{some(files)} changed during the sweep. Not ranked: {some([run.label for run in changed])}."
        yield Finding(f"{how_many(list(changed))} ran other code or another model", advice, 1)
    if broken := [run for run in stored.runs if run.result["status"] not in ("ok", "skipped")]:
        cause = field(broken[0].result, "error", "message") or broken[0].result["status"]
        yield Finding(f"{how_many(broken)} did not finish", units.clipped(f"{broken[0].label}: {cause}", 300), 1)


def _of_measured(stored: Stored, points: list[Point], measure: Measure) -> Iterator[Finding]:
    best, axes = best_point(stored), axes_of(stored, measure)
    if best and axes:
        advice = f"{measure.title}: {measure.unit(best[1])}. Small gaps between points may be noise."
        yield Finding(f"{best[0].label_on(axes)} is the best point", advice, 1)
    elif axes:
        advice = "Their speeds are not ranked."
        if by_mfu := points_of(stored, MFU):
            run, mfu = MFU.best(by_mfu)
            advice += f" The highest MFU is {units.percent(mfu)}, at {run.label_on(axes)}."
        yield Finding("The points do unlike work", advice, 1)
    yield from _largest_effect(points, axes, measure)
    for finding in run_findings(best[0].in_full()) if best else ():
        yield Finding(finding.headline, f"At the best point. {finding.advice}", 1)


def _of_bounds(stored: Stored) -> Iterator[Finding]:
    bounds = points_of(stored, BOUND)
    has_stand_in = any(case["role"] == "stand_in" for run in stored.runs for case in run.result["cases"])
    untimed = (
        "Only a small stand-in was timed, and it says nothing of the model." if has_stand_in else "Nothing was timed."
    )
    possible = [point for point in bounds if not does_not_fit(point[0])]
    if possible and are_comparable(possible, BOUND):
        run, least = BOUND.best(possible)
        yield Finding(f"Bound: {run.label} has the lowest, {units.seconds(least)} a step", untimed, 1)
    if too_large := [run.label for run, _ in bounds if does_not_fit(run)]:
        headline = f"Bound: the model does not fit at {units.plural(len(too_large), 'point')} of {len(stored.runs):,}"
        yield Finding(headline, f"{some(too_large)}.", 1)
    yield from _largest_effect(possible, stored.axes, BOUND)
    if has_stand_in:
        yield Finding("The full-size model was not measured", "Run the sweep on an accelerator.", 1)


def _largest_effect(points: list[Point], axes: list[str], measure: Measure) -> Iterator[Finding]:
    means = {axis: along for axis in axes if (along := means_along(points, axis, measure))}
    spreads = {axis: max(along.values()) / min(along.values()) for axis, along in means.items()}
    if max(spreads.values(), default=1) < LEAST_EFFECT_NAMED:
        return
    axis = max(spreads, key=spreads.__getitem__)
    worse, *_, better = sorted(means[axis], key=means[axis].__getitem__, reverse=not measure.higher_is_better)
    advice = f"{better} against {worse}, in {measure.title}, over like points."
    advice += " It is not measured." if measure.is_bound else f" Test it with compare --axis {axis}."
    headline = f"{axis} matters{' most' * (len(spreads) > 1)}: {units.times(spreads[axis])}"
    yield Finding("Bound: " * measure.is_bound + headline, advice, 1)
