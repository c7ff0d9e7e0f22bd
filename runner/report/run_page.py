"""The report of one run."""

from collections import Counter
from collections.abc import Iterator

from runner import units
from runner.analysis.facts import applied_settings, flops_by_module
from runner.analysis.findings import run_findings
from runner.analysis.significance import scatter
from runner.report.blocks import Block, Chart, Findings, Page, Table, Tone, number, text, without_blank_columns
from runner.report.charts import Mark, rows
from runner.report.compile_section import compile_blocks
from runner.report.distributions import MOST_LANES, distributions
from runner.report.headline import device_name, headline, is_suite, warnings
from runner.report.roofline import bandwidth_roofline, bound_roofline, measured_roofline
from runner.report.waterfall import waterfall_chart
from runner.results.fields import Json, field, flattened
from runner.results.reader import StoredRun

MOST_BARS = 10


def run_page(run: StoredRun, beside_files: bool) -> Page:
    result = run.result
    names = list(dict.fromkeys(case["name"] for case in result["cases"]))
    subject = units.plural(len(result["cases"]), "case") if is_suite(result) else " and ".join(names) or "A run"
    overrides = (override for override in result.get("overrides") or [] if not override.startswith("hydra."))
    about = [result.get("started"), " ".join(overrides), f"status {result['status']}"]
    page = Page(f"{subject}, run on {device_name(result)}", " · ".join(filter(None, about)))
    page.add("", Findings(run_findings(run)), *headline(result), warnings(result))
    if is_suite(result):
        page.add("The suite", *_suite(result))
    for case in [] if is_suite(result) else result["cases"]:
        kind = {"stand_in": "Stand-in", "bound_only": "Bound, not measured"}.get(case["role"], "Measured")
        page.add(
            f"{kind if case.get('seconds') or case.get('bound') else 'Counted'}: {case['name']}", *_case(result, case)
        )
    page.add("Compiling", *compile_blocks(run, beside_files))
    page.add(
        "Set-up", _settings(result), *_derived_settings(result), _swaps(result), _stages(result), _provenance(result)
    )
    return page


def _suite(result: Json) -> Iterator[Block | None]:
    timed = [case for case in result["cases"] if field(case, "seconds", "median")]
    yield measured_roofline(result, timed)
    yield bandwidth_roofline(result, timed)
    timed.sort(key=lambda case: -scatter(case["seconds"].get("samples") or []))
    noisiest = [(case["name"], case["seconds"]) for case in timed[: MOST_LANES // 2]]
    yield distributions("Samples of the noisiest cases, over their medians", noisiest, relative=True)
    skipped = [
        [text(case["name"]), text(case.get("reason"))] for case in result["cases"] if case["status"] == "skipped"
    ]
    yield Table("Skipped cases", ["case", "why"], skipped, folded=True)


def _case(result: Json, case: Json) -> Iterator[Block | None]:
    yield waterfall_chart(case)
    yield measured_roofline(result, [case])
    if field(case, "seconds", "median"):
        baseline = case.get("baseline_seconds")
        timings = [("candidate", case["seconds"]), ("baseline", baseline)] if baseline else [("", case["seconds"])]
        yield distributions("Samples", timings)
    modules = flops_by_module(case)
    yield _modules_chart(modules)
    measured_there = case.get("seconds") and field(result, "soc", "present")
    if case.get("bound") and not measured_there:
        yield bound_roofline(result, case)
    yield _timed_table(case, "operators")
    yield _timed_table(case, "kernels")
    yield _counted_table(case)
    by_module = [[text(name), number(flops, units.flops)] for name, flops in modules]
    yield Table("FLOPs by module", ["module", "model FLOPs"], by_module, folded=True)


def _modules_chart(modules: list[tuple[str, float]]) -> Chart | None:
    if not modules:
        return None
    total, rest = sum(flops for _, flops in modules), modules[MOST_BARS:]
    shown = modules[:MOST_BARS] + ([(f"{len(rest):,} others", sum(flops for _, flops in rest))] if rest else [])
    lanes = [
        (
            name[max(0, name.rfind("*")) :],
            [Mark(0, f"{name}: {units.flops(flops)}", "muted", flops / total, label=units.flops(flops))],
        )
        for name, flops in shown
    ]
    note = "Counted, forward and backward. A * stands for every copy of a repeated block."
    return Chart("FLOPs by module", rows(lanes, lambda share: f"{share * 100:g}%"), note)


def _timed_table(case: Json, by: str) -> Table:
    step = sum((field(case, "profile", "split") or {}).values())
    table = [
        [
            text(units.clipped(entry["name"], 160)),
            text(entry.get("kind")),
            number(entry.get("calls"), units.count),
            number(entry["seconds"], units.seconds),
            number(entry["seconds"] / step if step else None, units.percent),
            number(
                entry["flops"] / entry["seconds"] if entry.get("flops") and entry["seconds"] else None, units.flop_rate
            ),
        ]
        for entry in field(case, "profile", by) or []
    ]
    columns = [by.removesuffix("s"), "kind", "calls", "time", "of the step", "achieved"]
    return without_blank_columns(Table(f"Time by {columns[0]}", columns, table, "One profiled step.", by == "kernels"))


def _counted_table(case: Json) -> Table:
    counts = sorted((field(case, "flops", "by_operator") or {}).items(), key=lambda item: -(item[1].get("flops") or 0))
    measures = (("calls", units.count), ("flops", units.flops), ("bytes", units.size))
    table = [[text(name), *(number(count.get(key), unit) for key, unit in measures)] for name, count in counts]
    return Table("FLOPs by operator", ["operator", "calls", "FLOPs", "bytes moved"], table, folded=True)


def _settings(result: Json) -> Table:
    table = []
    for setting in sorted(applied_settings(result), key=lambda setting: not setting.get("took_effect")):
        took_effect = {"true": "yes", "false": "no"}.get(units.as_typed(setting.get("took_effect")))
        tone: Tone = "muted" if took_effect == "no" else "plain"
        values = (
            setting["key"],
            units.as_typed(setting.get("old")),
            units.as_typed(setting.get("new")),
            setting.get("why"),
        )
        table.append([text(value, tone) for value in (*values, took_effect, setting.get("note"))])
    return without_blank_columns(
        Table("Settings applied", ["setting", "was", "set to", "why", "took effect", "note"], table)
    )


def _derived_settings(result: Json) -> Iterator[Table]:
    for stage in result["stages"]:
        if isinstance(settings := field(stage, "facts", "derived", "settings"), dict):
            title = f"Settings derived for {field(stage, 'facts', 'derived', 'soc')}, which is not here: not applied"
            table = [[text(key, "bound"), text(units.as_typed(value), "bound")] for key, value in settings.items()]
            yield Table(title, ["setting", "value"], table, folded=True)


def _swaps(result: Json) -> Table:
    keys = ("target", "op", "by", "ran")
    swaps = (swap for case in result["cases"] for swap in case.get("swaps") or [])
    distinct = Counter(tuple(units.as_typed(swap.get(key)) for key in keys) for swap in swaps)
    return Table("Custom ops swapped in", list(keys), [[text(value) for value in swap] for swap in distinct])


def _stages(result: Json) -> Table:
    table = [
        [text(stage["name"]), text(stage["status"]), number(stage["seconds"], units.seconds), text(stage["folder"])]
        for stage in result["stages"]
    ]
    return Table("Stages", ["stage", "status", "time", "folder"], table, folded=result["status"] == "ok")


def _provenance(result: Json) -> Table:
    recorded = {key: result.get(key) or {} for key in ("device", "peak", "versions", "git", "environment", "config")}
    table = [[text(key), text(units.as_typed(value))] for key, value in flattened(recorded)]
    return Table("Device, versions and config", ["key", "value"], table, folded=True)
