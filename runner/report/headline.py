"""The figures and warnings that end a run, the same in the terminal and in the report."""

from collections import Counter
from collections.abc import Iterator, Mapping

from runner import units
from runner.analysis.facts import input_share, short_operator, time_shares, why_not_compiled
from runner.analysis.measures import BOUND, FLOP_RATE, METRICS, MFU, SPEEDUP, Measure
from runner.analysis.rooflines import is_memory_bound
from runner.report.blocks import Cell, Figure, Figures, Notes, Table, Tone, grouped_notes, number, table_of, text
from runner.report.inference import latency_figures, path_figures
from runner.report.predictions import prediction_cell, prediction_figures
from runner.results.records import DECODER, Compilation, Timing
from runner.results.result import Bound, CaseResult, Error, Result
from runner.units import some

STOPPED = {"precision": ", converged", "budget": ", time budget spent"}
MOST_CAUSES_SHOWN = 3
LEAST_SKEW_SHOWN = 0.03
SPENT_ON = {
    "matmul": "matmuls",
    "attention": "attention",
    "other": "other kernels",
    "format_conversion": "format conversions",
    "idle": "idle",
}
"""Shown for a trace, which may have no other figure."""


def headline(result: Result) -> list[Figures | Table]:
    if result.is_suite:
        return [_suite_table(result)]
    # The real model's prediction comes before its stand-in's times.
    cases = sorted(result.cases, key=lambda case: not (case.prediction and case.role == "bound_only"))
    blocks = [each for case in cases for each in (_measured(result, case), _not_measured(case))]
    return [block for block in blocks if block and block.figures]


def _not_measured(case: CaseResult) -> Figures | None:
    if not case.prediction:
        return _bound(case, case.bound) if case.bound else None
    return prediction_figures(case, case.prediction, describe_work(case.work))


def _figure(label: str, value: float | None, unit: units.Unit, note: str = "", prefix: str = "") -> Iterator[Figure]:
    if value is not None:
        yield Figure(label, prefix + unit(value), note)


def _bound_sign(case: CaseResult) -> str:
    is_low, is_high = case.mfu_is_lower_bound or case.uncounted, case.flops and case.flops.is_upper_bound
    return "≈ " if is_low and is_high else "≥ " if is_low else "≤ " if is_high else ""


def _counted(case: CaseResult) -> list[Figure]:
    return [*_figure("model FLOPs", case.model_flops, units.flops, "a step", _bound_sign(case))]


def _measured(result: Result, case: CaseResult) -> Figures | None:
    work = describe_work(case.work)
    if case.prediction and not (case.seconds or case.compile):
        return None
    if case.role == "bound_only":
        return None if case.bound else Figures(f"COUNTED, not measured: {case.name}", _counted(case), "bound")
    if not case.seconds or case.seconds.median is None:
        return Figures(f"NOT TIMED: {case.name}", [*_counted(case), *_compile_time(case.compile)], "muted", work)
    figures = [*_timed(result, case, case.seconds), *_compile_time(case.compile)]
    if case.role == "stand_in":
        note = f"A small model in place of the real one; its figures do not apply to the real one. {work}"
        return Figures(f"STAND-IN, measured on {result.device.label}: {case.name}", figures, "stand_in", note)
    alone = ", WITHOUT COMMUNICATION" if case.is_one_rank else ""
    return Figures(f"MEASURED on {result.device.label}{alone}: {case.name}", figures, "plain", work)


def _timed(result: Result, case: CaseResult, timing: Timing) -> Iterator[Figure]:
    sign, repeats, peak = _bound_sign(case), len(timing.repeats), result.peak
    median_of = f"{repeats} processes" if repeats > 1 else units.plural(len(timing.samples), "sample")
    how = (f", {timing.mode} mode" if timing.mode else "") + STOPPED.get(timing.stopped or "", "")
    if is_memory_bound(case):
        yield from _figure("bandwidth use", case.bandwidth_use, units.percent, "the step is memory-bound")
    # The rates of a job are of its mean step.
    if (mean := timing.mean) and timing.median and abs(mean / timing.median - 1) > LEAST_SKEW_SHOWN:
        how += f"; the rates use the mean, {units.seconds(mean)}"
    yield from _figure("step time", timing.median, units.seconds, f"median of {median_of}{how}")
    yield from latency_figures(case)
    yield from _figure("tokens/s", case.tokens_per_second, units.count)
    if is_memory_bound(case):
        yield from _figure("memory traffic", case.bytes_per_second, units.byte_rate, "what the step must move")
    yield from _figure("achieved", case.flops_per_second, units.flop_rate, "model FLOPs", sign)
    if case.mfu is not None:
        of_peak = f"of the {peak.soc} peak, {units.flop_rate(peak.flops)}" if peak else ""
        eager = "of EAGER code" if case.compile and why_not_compiled(case) and not case.compile.graphs else ""
        yield Figure("MFU", sign + units.percent(case.mfu), ", ".join(filter(None, (eager, of_peak))))
    elif case.flops:
        is_known = result.presets.detected or result.device.kind == "cpu"
        why = "no published peak for this chip and dtype" if is_known else "the chip is unknown, or has no preset"
        yield Figure("MFU", "none", "see the notes" if peak else why)
    yield from _of_a_job(case, sign)
    for label, value, note in (
        ("HFU", case.hfu, "counting recomputation"),
        ("MFU as in papers", case.mfu_full_square, "counting masked attention too"),
    ):
        if abs((value or 0) - (case.mfu or 0)) >= 0.001:
            yield from _figure(label, value, units.percent, note, sign)
    for name, theirs in case.mfu_by_framework.items():
        note = f"by its own count, of {units.flop_rate(theirs.peak_flops)}"
        yield from _figure(f"MFU as in {name}", theirs.mfu, units.percent, note, sign)
    ceiling = case.ceiling and case.ceiling.flops
    matmul = f"a large matmul here reaches {units.flop_rate(ceiling)}" if ceiling else ""
    yield from _figure("of ceiling", case.of_ceiling, units.percent, matmul, sign)
    if case.work.get("step") == "decode" and not is_memory_bound(case):
        yield from _figure("bandwidth use", case.bandwidth_use, units.percent)
    communication = None if case.is_one_rank else time_shares(case).get("communication")
    yield from _figure("communication", communication or None, units.percent, "of the step")
    for kind, title in SPENT_ON.items() if case.work.get("kind") == "trace" else ():
        yield from _figure(title, time_shares(case).get(kind) or None, units.percent, "of the step")
    if slow := case.straggler:
        yield Figure("straggler", f"rank {slow.rank}", f"the others wait {units.seconds(slow.seconds)} a step")
    yield from _figure("speed-up", case.speedup, units.times, "over the eager reference")
    yield from _figure("peak memory", case.peak_memory, units.size)
    yield from _figure("energy", case.energy, units.joules, "a step")
    yield from path_figures(case)


def _of_a_job(case: CaseResult, sign: str) -> Iterator[Figure]:
    if not (job := case.job):
        return
    whole = f"{units.plural(job.steps, 'step')} in {units.seconds(job.seconds)}"
    yield from _figure("MFU over the wall time", case.wall_mfu, units.percent, whole, sign)
    if job.padding:
        real = f"; without them the MFU is {units.percent(case.mfu * (1 - job.padding))}" if case.mfu else ""
        yield Figure("padding", units.percent(job.padding), f"of the tokens{real}")
    yield from _figure("input wait", input_share(case) or None, units.percent, "of the step")
    shares = {name.replace("_", "-"): seconds / job.seconds for name, seconds in job.parts.items() if job.seconds}
    largest = [
        f"{name} {share:.0%}" for name, share in sorted(shares.items(), key=lambda each: -each[1]) if share >= 0.01
    ]
    yield Figure("wall time", units.seconds(job.seconds), ", ".join(largest))


def _compile_time(record: Compilation | None) -> Iterator[Figure]:
    if record and record.strategy == DECODER:
        yield from _figure("set-up time", record.first_step_seconds, units.seconds, "of the decoder, to the first step")
    elif record and record.compiled:
        how = [record.strategy, record.cache and f"{record.cache} cache", "to the first step"]
        yield from _figure("compile time", record.first_step_seconds, units.seconds, ", ".join(filter(None, how)))
    elif record:
        yield Figure("compile time", "not compiled" if record.compiled is False else "not proved to be compiled")


def _bound(case: CaseResult, bound: Bound) -> Figures:
    largest = [f"{short_operator(entry.name)} {entry.share:.0%}" for entry in bound.operators[:1]]
    limit = ": ".join([f"{bound.limit}-bound", *largest]) if bound.limit else ""
    room = f" in its {units.size(bound.memory_bytes)}" if bound.memory_bytes else ""
    verdict = f"DOES NOT FIT{room}" if case.does_not_fit else "activations are not counted"
    figures = [
        *_figure("least step time", bound.min_seconds, units.seconds, "no run can be faster", "≥ "),
        *_figure("highest MFU", bound.max_mfu, units.percent, limit, "≤ "),
        *_counted(case),
        *_figure("memory of one chip", bound.least_bytes, units.size, verdict, "≥ "),
    ]
    return Figures(f"BOUND on {bound.soc}, not measured: {case.name}", figures, "bound", describe_work(case.work))


def describe_work(work: Mapping[str, object]) -> str:
    keys = ("step", "dtype", "batch", "seq", "new_tokens", "inputs", "accumulation", "clip_norm", "lora_rank", "share")
    forms = {"step": "{} step", "dtype": "{}"}
    return ", ".join(forms.get(key, f"{key} {{}}").format(work[key]) for key in keys if work.get(key) is not None)


def _suite_table(result: Result) -> Table:
    asked = {name for case in result.cases for name in case.metrics or []} or METRICS.keys()
    measures = [measure for name, measure in METRICS.items() if name in asked or name == "latency"]
    cases = [case for case in result.cases if case.status != "skipped"]
    bound_on = next((case.bound.soc for case in cases if case.bound), None)
    rows = [
        {
            "case": text(case.name),
            **{measure.title: measure_cell(case, measure) for measure in measures},
            "PREDICTED": prediction_cell(case.prediction),
            f"BOUND on {bound_on}": measure_cell(case, BOUND),
            "status": text(None if case.status == "ok" else case.status, "bad"),
        }
        for case in cases
    ]
    modes = sorted({case.seconds.mode for case in cases if case.seconds and case.seconds.mode})
    title = f"MEASURED on {result.device.label}, {' and '.join(modes)} mode" if modes else "Cases"
    tally = [f"{count} {status}" for status, count in Counter(case.status for case in result.cases).items()]
    if speedup := SPEEDUP.mean(cases):
        tally.append(f"geometric mean speed-up {units.times(speedup)}")
    return table_of(title, rows, ", ".join(tally))


def measure_cell(case: CaseResult, measure: Measure, pooled: float | None = None) -> Cell:
    """`pooled` is the figure over several runs of the case."""
    # An operator with no matrix work has no rate of it to speak of.
    value = pooled or measure.of(case) or None
    if measure is BOUND:
        return number(value, measure.unit, "bound", "≥ ")
    tone: Tone = "stand_in" if case.role == "stand_in" else "plain"
    return number(value, measure.unit, tone, _bound_sign(case) if measure in (MFU, FLOP_RATE) else "")


def warnings(result: Result) -> Notes:
    """Whatever makes the figures less than they seem. Cases that share a message share a line."""
    lines, error = [], result.error or Error("")
    if result.status != "ok":
        where = f" in stage {error.stage}" if error.stage else ""
        lines.append(text(f"Status: {result.status}{where}" + (f": {error.message}" if error.message else ""), "bad"))
    lines += [text(f"Teardown left a leak: {leak}", "bad") for leak in result.teardown.leaks]
    lines += [text(line, "warning") for line in _left_out(result.unavailable)]
    of_cases = grouped_notes(
        (case.name if len(result.cases) > 1 else "", text(*warning))
        for case in result.cases
        for warning in _case_warnings(case, error.message)
    )
    return Notes(lines + of_cases.lines)


def _left_out(unavailable: Mapping[str, str]) -> list[str]:
    """An older torch lacks the same few things in every run."""
    if len(unavailable) > MOST_CAUSES_SHOWN:
        return [f"Left out with these versions: {'; '.join(unavailable)}. `unavailable` in result.json says why."]
    return [f"Left out: {feature}, because {cause}." for feature, cause in unavailable.items()]


def _case_warnings(case: CaseResult, run_error: str) -> Iterator[tuple[str, Tone]]:
    reason, compiled = case.reason or "no reason recorded", case.compile or Compilation()
    if case.status != "ok" and reason not in run_error:
        yield f"{case.status}: {reason}", "muted" if case.status == "skipped" else "bad"
    # A timed case says this in its own notes.
    if case.uncounted and not case.mfu_is_lower_bound:
        yield f"The FLOPs are a lower bound. Uncounted: {some(case.uncounted)}.", "warning"
    if case.decoding and case.decoding.reason:
        yield f"not the fastest path: {case.decoding.reason}", "muted"
    if case.cpu_fallbacks:
        yield f"fell back to the CPU, which makes the time too long: {some(case.cpu_fallbacks)}", "warning"
    if why := why_not_compiled(case):
        yield f"not compiled: {why}", "warning"
    if compiled.check and compiled.check.passed is None and compiled.check.reason:
        yield f"compiled code not checked against eager: {compiled.check.reason}", "muted"
    if compiled.fallbacks:
        yield f"ran eagerly in part: {some(compiled.fallbacks)}", "warning"
    if case.seconds and case.seconds.equivalent:
        yield f"{case.seconds.mode} mode here is the {case.seconds.equivalent}", "muted"
    for note in (*case.notes, *(case.prediction.notes if case.prediction else ())):
        yield note, "warning"
