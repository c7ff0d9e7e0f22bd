"""The figures and warnings that end a run, the same in the terminal and in the report."""

from collections import Counter
from collections.abc import Iterator
from statistics import geometric_mean

from runner import units
from runner.analysis.facts import short_operator, time_shares
from runner.report.blocks import (
    Cell,
    Figure,
    Figures,
    Notes,
    Table,
    Tone,
    grouped_notes,
    number,
    some,
    text,
    without_blank_columns,
)
from runner.results.fields import Json, field

MOST_CASES_IN_FULL = 3
STOPPED = {"precision": ", converged", "budget": ", time budget spent"}

# By the name that `benchmark.metrics` gives it: the column, where the case holds it, and its unit.
METRICS: dict[str, tuple[str, tuple[str, ...], units.Unit]] = {
    "latency": ("time", ("seconds", "median"), units.seconds),
    "latency_base": ("baseline", ("baseline_seconds", "median"), units.seconds),
    "speedup": ("speed-up", ("speedup",), units.times),
    "tflops": ("FLOP/s", ("flops_per_second",), units.flop_rate),
    "gbps": ("bytes/s", ("bytes_per_second",), units.byte_rate),
    "mfu": ("MFU", ("mfu",), units.percent),
    "tokens_per_second": ("tokens/s", ("tokens_per_second",), units.count),
    "peak_memory": ("peak memory", ("peak_memory",), units.size),
    "energy": ("energy", ("energy",), units.joules),
}


def is_suite(result: Json) -> bool:
    cases = result["cases"]
    return len(cases) > MOST_CASES_IN_FULL or any(field(case, "work", "kind") == "operator" for case in cases)


def device_name(result: Json) -> str:
    name, chips = field(result, "device", "name"), field(result, "device", "count") or 1
    return ("" if chips == 1 else f"{chips} x ") + (name or "an unknown device")


def headline(result: Json) -> list[Figures | Table]:
    if is_suite(result):
        return [suite_table(result)]
    blocks = [block for case in result["cases"] for block in (_measured(result, case), _bound(case))]
    return [block for block in blocks if block and block.figures]


def _figure(label: str, value: float | None, unit: units.Unit, note: str = "", prefix: str = "") -> Iterator[Figure]:
    if value is not None:
        yield Figure(label, prefix + unit(value), note)


def _at_least(case: Json) -> str:
    return "≥ " if case.get("mfu_is_lower_bound") or field(case, "flops", "uncounted") else ""


def _measured(result: Json, case: Json) -> Figures | None:
    seconds = field(case, "seconds", "median")
    counted = [*_figure("model FLOPs", field(case, "flops", "model"), units.flops, "a step", _at_least(case))]
    if case.get("role") == "bound_only":
        return None if case.get("bound") else Figures(f"COUNTED, not measured: {case['name']}", counted, "bound")
    figures = [*(counted if seconds is None else _timed(result, case)), *_compile_time(case)]
    if seconds is None:
        return Figures(f"NOT TIMED: {case['name']}", figures, "muted", describe_work(case))
    if case.get("role") == "stand_in":
        note = f"A small model in place of the real one; its figures say nothing of that one. {describe_work(case)}"
        return Figures(f"STAND-IN, measured on {device_name(result)}: {case['name']}", figures, "stand_in", note)
    return Figures(f"MEASURED on {device_name(result)}: {case['name']}", figures, "plain", describe_work(case))


def _timed(result: Json, case: Json) -> Iterator[Figure]:
    timing, at_least = case["seconds"], _at_least(case)
    repeats = len(timing.get("repeats") or [])
    median_of = f"{repeats} processes" if repeats > 1 else units.plural(len(timing.get("samples") or []), "sample")
    mode = f", {timing['mode']} mode" if timing.get("mode") else ""
    stopped = STOPPED.get(timing.get("stopped"), "")
    yield Figure("step time", units.seconds(timing["median"]), f"median of {median_of}{mode}{stopped}")
    yield from _figure("tokens/s", case.get("tokens_per_second"), units.count)
    yield from _figure("achieved", case.get("flops_per_second"), units.flop_rate, "model FLOPs", at_least)
    peak = field(result, "peak", "flops")
    if case.get("mfu") is not None:
        of_peak = f"of the {field(result, 'peak', 'soc')} peak" + (f", {units.flop_rate(peak)}" if peak else "")
        yield Figure("MFU", at_least + units.percent(case["mfu"]), of_peak)
    elif case.get("flops"):
        yield Figure("MFU", "none", "see the notes" if peak else "no sourced peak for this chip and dtype")
    for label, key, note in (
        ("HFU", "hfu", "counting recomputation"),
        ("MFU as in papers", "mfu_full_square", "counting masked attention too"),
    ):
        if abs((case.get(key) or 0) - (case.get("mfu") or 0)) >= 0.001:
            yield from _figure(label, case.get(key), units.percent, note, at_least)
    ceiling = field(case, "ceiling", "flops")
    matmul = f"a large matmul here reaches {units.flop_rate(ceiling)}" if ceiling else ""
    yield from _figure("of ceiling", case.get("of_ceiling"), units.percent, matmul, at_least)
    if field(case, "work", "step") == "decode":
        yield from _figure("bandwidth use", case.get("bandwidth_use"), units.percent)
    yield from _figure("communication", time_shares(case).get("communication") or None, units.percent, "of the step")
    yield from _figure("speed-up", case.get("speedup"), units.times, "over the eager reference")
    yield from _figure("peak memory", case.get("peak_memory"), units.size)
    yield from _figure("energy", case.get("energy"), units.joules, "a step")


def _compile_time(case: Json) -> Iterator[Figure]:
    facts = case.get("compile") or {}
    if facts.get("compiled"):
        how = [facts.get("strategy"), facts.get("cache") and f"{facts['cache']} cache", "to the first step"]
        yield from _figure("compile time", facts.get("first_step_seconds"), units.seconds, ", ".join(filter(None, how)))
    elif facts:
        yield Figure("compile time", "not compiled")


def _bound(case: Json) -> Figures | None:
    if not (bound := case.get("bound")):
        return None
    largest = [f"{short_operator(entry['name'])} {entry['share']:.0%}" for entry in (bound.get("operators") or [])[:1]]
    limit = ": ".join([f"{bound['limit']}-bound", *largest]) if bound.get("limit") else ""
    figures = [
        *_figure("least step time", bound.get("min_seconds"), units.seconds, "no run can be faster", "≥ "),
        *_figure("highest MFU", bound.get("max_mfu"), units.percent, limit, "≤ "),
        *_figure("model FLOPs", field(case, "flops", "model"), units.flops, "a step", _at_least(case)),
    ]
    if bound.get("fits") is False:
        room = f" in its {units.size(bound['memory_bytes'])}" if bound.get("memory_bytes") else ""
        verdict = f"DOES NOT FIT{room}"
    else:
        verdict = "activations are not counted"
    figures += _figure("memory of one chip", bound.get("least_bytes"), units.size, verdict, "≥ ")
    return Figures(f"BOUND on {bound['soc']}, not measured: {case['name']}", figures, "bound", describe_work(case))


def describe_work(case: Json) -> str:
    work = case.get("work") or {}
    keys = ("step", "dtype", "batch", "seq", "inputs")
    return ", ".join(f"{key} {work[key]}" for key in keys if work.get(key) is not None)


def suite_table(result: Json) -> Table:
    asked = {name for case in result["cases"] for name in case.get("metrics") or []} or METRICS.keys()
    metrics = [name for name in METRICS if name in asked or name == "latency"]
    cases = [case for case in result["cases"] if case["status"] != "skipped"]
    rows = [
        [
            text(case["name"]),
            *(metric_cell(case, name) for name in metrics),
            number(field(case, "bound", "min_seconds"), units.seconds, "bound", "≥ "),
            text(None if case["status"] == "ok" else case["status"], "bad"),
        ]
        for case in cases
    ]
    bound_on = next((case["bound"]["soc"] for case in cases if case.get("bound")), None)
    columns = ["case", *(METRICS[name][0] for name in metrics), f"BOUND on {bound_on}", "status"]
    modes = sorted({mode for case in cases if (mode := field(case, "seconds", "mode"))})
    title = f"MEASURED on {device_name(result)}, {' and '.join(modes)} mode" if modes else "Cases"
    tally = [f"{count} {status}" for status, count in Counter(case["status"] for case in result["cases"]).items()]
    if speedups := [case["speedup"] for case in cases if case.get("speedup")]:
        tally.append(f"geometric mean speed-up {units.times(geometric_mean(speedups))}")
    return without_blank_columns(Table(title, columns, rows, ", ".join(tally)))


def metric_cell(case: Json, name: str) -> Cell:
    _, path, unit = METRICS[name]
    tone: Tone = "stand_in" if case["role"] == "stand_in" else "plain"
    # An operator with no matrix work has no rate of it to speak of.
    return number(field(case, *path) or None, unit, tone, _at_least(case) if name in ("mfu", "tflops") else "")


def warnings(result: Json) -> Notes:
    """Whatever makes the figures less than they seem. Cases that share a message share a line."""
    lines = []
    error = field(result, "error", "message")
    if result["status"] != "ok":
        stage = field(result, "error", "stage")
        where = f" in stage {stage}" if stage else ""
        lines.append(text(f"Status: {result['status']}{where}" + (f": {error}" if error else ""), "bad"))
    lines += [text(f"Teardown left a leak: {leak}", "bad") for leak in field(result, "teardown", "leaks") or []]
    named = len(result["cases"]) > 1
    of_cases = grouped_notes(
        (case["name"] if named else "", text(*warning))
        for case in result["cases"]
        for warning in _case_warnings(case, error or "")
    )
    return Notes(lines + of_cases.lines)


def _case_warnings(case: Json, run_error: str) -> Iterator[tuple[str, Tone]]:
    reason = case.get("reason") or "no reason recorded"
    if case["status"] != "ok" and reason not in run_error:
        yield f"{case['status']}: {reason}", "muted" if case["status"] == "skipped" else "bad"
    # A timed case says this in its own notes.
    if (uncounted := field(case, "flops", "uncounted")) and not case.get("mfu_is_lower_bound"):
        yield f"The FLOPs are a lower bound. Uncounted: {some([entry['op'] for entry in uncounted])}.", "warning"
    if on_cpu := case.get("cpu_fallbacks"):
        yield f"fell back to the CPU, which spoils the time: {some(on_cpu)}", "warning"
    if field(case, "compile", "compiled") is False and case["status"] == "ok" and not case.get("candidate"):
        yield f"not compiled: {field(case, 'compile', 'reason') or 'no reason recorded'}", "warning"
    if unchecked := field(case, "compile", "check", "passed") is None and field(case, "compile", "check", "reason"):
        yield f"compiled code not checked against eager: {unchecked}", "muted"
    if eager := field(case, "compile", "fallbacks"):
        yield f"ran eagerly in part: {some(eager)}", "warning"
    if equivalent := field(case, "seconds", "equivalent"):
        yield f"{field(case, 'seconds', 'mode')} mode here is the {equivalent}", "muted"
    for note in case.get("notes") or []:
        yield note, "warning"
