"""What a sweep shows. Points are set against each other only where they ran the same code on like work."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import geometric_mean

from runner import units
from runner.analysis.findings import SHOWN, top_findings
from runner.analysis.latency import measured_latency, most_latency, predicted_latency
from runner.analysis.measures import BOUND, FLOP_RATE, MFU, PREDICTED, PREDICTED_RATE, STEP_TIME, TOKEN_RATE, Measure
from runner.analysis.throughput import SHAPE_OF_A_STEP
from runner.results.provenance import OURS, changed_files
from runner.results.reader import Stored, StoredRun
from runner.results.result import CaseResult, Finding, Result
from runner.units import some

LEAST_EFFECT_NAMED = 1.005

Point = tuple[StoredRun, float]


def best_of(points: Iterable[Point], measure: Measure) -> Point:
    return (max if measure.higher_is_better else min)(points, key=lambda point: point[1])


def real_cases(result: Result) -> list[CaseResult]:
    """A stand-in says nothing of the model that the point is labelled with."""
    return [case for case in result.cases if case.status == "ok" and case.role != "stand_in"]


def changed_sources(runs: Iterable[StoredRun]) -> dict[StoredRun, list[str]]:
    """The runs that loaded another version of a file than the first run to load it, with those files."""
    first: dict[str, str | None] = {}
    changed = {}
    for run in sorted(runs, key=lambda run: run.record.started or ""):
        if files := changed_files(first, run.record.sources):
            changed[run] = files
        else:
            first |= run.record.sources
    return changed


def of_earlier_versions(stored: Stored) -> list[StoredRun]:
    """The points of a resumed sweep that another version of mfu-runner measured than its latest point."""
    if not stored.sweep or not stored.runs:
        return []
    latest = max(stored.runs, key=lambda run: run.record.started or "").record.versions.get(OURS)
    return [run for run in stored.runs if run.record.versions.get(OURS) != latest]


def ranking_measure(stored: Stored) -> Measure:
    """The first that every timed case has. Time alone would favour less work."""
    timed = [case for run in stored.runs for case in real_cases(run.record) if STEP_TIME.of(case)]
    return next(measure for measure in (TOKEN_RATE, FLOP_RATE, STEP_TIME) if all(map(measure.of, timed)))


def points_of(stored: Stored, measure: Measure) -> list[Point]:
    """One figure a run: for a suite, the geometric mean over its cases. A run that failed has none."""
    unlike = {*changed_sources(stored.runs), *of_earlier_versions(stored)}
    runs = (run for run in stored.runs if run.record.status == "ok" and run not in unlike)
    return [(run, value) for run in runs if (value := measure.mean(real_cases(run.record)))]


def axes_of(stored: Stored, measure: Measure) -> list[str]:
    """`soc` moves no measurement. One shown under a preset's name would pass for one made on that chip."""
    return [axis for axis in stored.axes if measure in (BOUND, *PREDICTED) or axis.partition(".")[0] != "soc"]


def predicted_measure(stored: Stored) -> Measure:
    predicted = [case for run in stored.runs for case in real_cases(run.record) if case.prediction]
    return next((measure for measure in PREDICTED if all(map(measure.of, predicted))), PREDICTED[-1])


def does_not_fit(run: StoredRun) -> bool:
    cases = real_cases(run.record)
    return any(case.prediction.fits is False if case.prediction else case.does_not_fit for case in cases)


def is_too_slow(run: StoredRun, measure: Measure) -> bool:
    """Whether a token takes longer than the sweep allows: as predicted, for a measure of predictions."""
    latency_of = predicted_latency if measure in PREDICTED else measured_latency
    most = most_latency(run.record)
    return bool(most and any((latency_of(case) or 0) > most for case in real_cases(run.record)))


def are_comparable(points: Iterable[Point], measure: Measure) -> bool:
    at_any_size = measure in (TOKEN_RATE, PREDICTED_RATE)
    return measure is MFU or is_like_work([run.record for run, _ in points], at_any_size=at_any_size)


def is_like_work(results: Sequence[Result], *, at_any_size: bool) -> bool:
    """The same amount of work or, for a rate, one model at several sizes of its input."""
    suites = [real_cases(result) for result in results]
    if len(set(map(len, suites))) > 1:
        return False
    twins = zip(*suites, strict=True)
    return all(_is_same_amount(cases) or (at_any_size and _is_one_model(cases)) for cases in twins)


def _is_same_amount(cases: Sequence[CaseResult]) -> bool:
    if all(map(_flops, cases)):
        return len({(_work(case, only=("step",)), _flops(case), case.tokens) for case in cases}) == 1
    # Uncounted, the arguments of a function are taken to choose how it runs, unless they change its tensors.
    sizes = {(_work(case, without=("dtype", "arguments")), _parameters(case), case.tokens) for case in cases}
    return len(sizes) == 1 and _follows(cases, lambda case: case.size and case.size.input_bytes, ("dtype",))


def _is_one_model(cases: Sequence[CaseResult]) -> bool:
    models = {(_work(case, without=("dtype", *SHAPE_OF_A_STEP)), _parameters(case)) for case in cases}
    return len(models) == 1 and _follows(list(filter(_flops, cases)), _flops, SHAPE_OF_A_STEP)


def _follows(cases: Sequence[CaseResult], figure: Callable[[CaseResult], Hashable], keys: Sequence[str]) -> bool:
    """Whether cases that agree on these keys of their work agree on the figure too."""
    known = {(_work(case, only=keys), figure(case)) for case in cases}
    return len(known) == len({work for work, _ in known})


def _work(case: CaseResult, *, only: Sequence[str] = (), without: Sequence[str] = ()) -> str:
    return json.dumps({key: case.work.get(key) for key in only or case.work if key not in without}, sort_keys=True)


def _flops(case: CaseResult) -> Hashable:
    return case.model_flops


def _parameters(case: CaseResult) -> Hashable:
    return case.size and case.size.parameters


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
    points = [point for point in points if not is_too_slow(point[0], measure)] or points
    return best_of(points, measure) if points and are_comparable(points, measure) else None


def sweep_findings(stored: Stored) -> list[Finding]:
    measure = ranking_measure(stored)
    points = points_of(stored, measure)
    predicted = predicted_measure(stored)
    if points:
        found = [*_of_measured(stored, points, measure), *_of_chips(points_of(stored, predicted), predicted)]
    else:
        found = list(_of_unmeasured(stored, predicted if points_of(stored, predicted) else BOUND))
    return [*_doubts(stored), *found][:SHOWN]


def _doubts(stored: Stored) -> Iterator[Finding]:
    def how_many(runs: Sequence[StoredRun]) -> str:
        return f"{units.plural(len(runs), 'point')} of {len(stored.runs):,}"

    if changed := changed_sources(stored.runs):
        files = list(dict.fromkeys(file for files in changed.values() for file in files))
        advice = f"{some(files)} changed during the sweep. Not ranked: {some([run.label for run in changed])}."
        yield Finding("changed_source", f"{how_many(list(changed))} ran different code or a different model", advice)
    if earlier := of_earlier_versions(stored):
        message = f"{how_many(earlier)} came from mfu-runner {earlier[0].record.versions.get(OURS)}"
        advice = f"Not ranked: {some([run.label for run in earlier])}. `resume --remeasure` runs them again."
        yield Finding("other_version", message, advice)
    if broken := [run for run in stored.runs if run.record.status not in ("ok", "skipped")]:
        cause = error.message if (error := broken[0].record.error) else broken[0].record.status
        yield Finding(
            "unfinished", f"{how_many(broken)} did not finish", units.clipped(f"{broken[0].label}: {cause}", 300)
        )


def _of_measured(stored: Stored, points: list[Point], measure: Measure) -> Iterator[Finding]:
    best, axes = best_point(stored), axes_of(stored, measure)
    if best and axes:
        advice = f"{measure.title}: {measure.unit(best[1])}. Small gaps between points may be noise."
        yield Finding("best_point", f"{best[0].label_on(axes)} is the best point", advice)
    elif axes:
        advice = "Their speeds are not ranked."
        if by_mfu := points_of(stored, MFU):
            run, mfu = best_of(by_mfu, MFU)
            advice += f" The highest MFU is {units.percent(mfu)}, at {run.label_on(axes)}."
        yield Finding("unlike_work", "The points do different work", advice)
    yield from _largest_effect(points, axes, measure)
    for finding in top_findings(best[0].in_full().record) if best else ():
        yield replace(finding, advice=f"At the best point. {finding.advice}")


def _of_chips(points: list[Point], measure: Measure) -> Iterator[Finding]:
    """Each chip at its best point that fits."""
    possible = [point for point in points if not does_not_fit(point[0])]
    best: dict[str | None, float] = {}
    for run, value in sorted(possible, key=lambda point: point[1], reverse=measure.higher_is_better):
        best.setdefault(run.record.soc.name, value)
    if measure is not BOUND and len(best) > 1 and are_comparable(possible, measure):
        ranking = ", ".join(f"{name} ~{measure.unit(value)}" for name, value in best.items())
        message = f"Predicted: the {next(iter(best))} is the fastest chip"
        yield Finding("best_chip", message, f"In {measure.title}: {ranking}. It is not measured.")


def _of_unmeasured(stored: Stored, measure: Measure) -> Iterator[Finding]:
    """By their predictions or, with none, by their bounds."""
    bounds, kind = points_of(stored, measure), _kind(measure)
    has_stand_in = any(run.record.has_stand_in for run in stored.runs)
    untimed = (
        "Only a small stand-in was timed, and its speed is not the real model's."
        if has_stand_in
        else "Nothing was timed."
    )
    possible = [point for point in bounds if not does_not_fit(point[0])]
    if possible and are_comparable(possible, measure):
        run, best = best_of([each for each in possible if not is_too_slow(each[0], measure)] or possible, measure)
        if measure is BOUND:
            yield Finding("best_bound", f"Bound: {run.label} has the lowest, {units.seconds(best)} a step", untimed)
        else:
            advice = f"{measure.title}: ~{measure.unit(best)}. {untimed}"
            yield Finding("best_prediction", f"Predicted: {run.label} is the best point", advice)
    yield from _of_chips(bounds, measure)
    if too_large := [run.label for run, _ in bounds if does_not_fit(run)]:
        message = f"{kind}the model does not fit at {units.plural(len(too_large), 'point')} of {len(stored.runs):,}"
        yield Finding("does_not_fit", message, f"{some(too_large)}.")
    yield from _largest_effect(possible, stored.axes, measure)
    if has_stand_in:
        yield Finding("stand_in", "The full-size model was not measured", "Run the sweep on an accelerator.")


def _kind(measure: Measure) -> str:
    return "Bound: " if measure is BOUND else "Predicted: " if measure in PREDICTED else ""


def _largest_effect(points: list[Point], axes: list[str], measure: Measure) -> Iterator[Finding]:
    means = {axis: along for axis in axes if (along := means_along(points, axis, measure))}
    spreads = {axis: max(along.values()) / min(along.values()) for axis, along in means.items()}
    if max(spreads.values(), default=1) < LEAST_EFFECT_NAMED:
        return
    axis = max(spreads, key=spreads.__getitem__)
    worse, *_, better = sorted(means[axis], key=means[axis].__getitem__, reverse=not measure.higher_is_better)
    advice = f"{better} against {worse}, in {measure.title}, with the other settings equal."
    advice += " It is not measured." if _kind(measure) else f" Test it with compare --axis {axis}."
    message = f"{axis} matters{' most' * (len(spreads) > 1)}: {units.times(spreads[axis])}"
    yield Finding("largest_effect", _kind(measure) + message, advice)
