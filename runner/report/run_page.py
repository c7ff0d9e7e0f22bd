"""The report of one run."""

from collections import Counter
from collections.abc import Iterator

from runner import units
from runner.analysis.facts import applied_settings
from runner.analysis.findings import top_findings
from runner.analysis.significance import scatter
from runner.report.blocks import Block, Chart, Findings, Page, Table, Tone, number, table_of, text
from runner.report.compile_section import compile_blocks
from runner.report.distributions import MOST_LANES, distributions
from runner.report.headline import headline, warnings
from runner.report.links import Links
from runner.report.memory_charts import memory_blocks
from runner.report.module_charts import flops_blocks, line_blocks, shares_chart, time_blocks
from runner.report.predictions import prediction_charts
from runner.report.rank_charts import rank_charts
from runner.report.rank_tables import collectives_table, ranks_table
from runner.report.roofline import bandwidth_roofline, bound_roofline, measured_roofline
from runner.report.step_charts import steps_chart, wall_time_chart
from runner.report.waterfall import waterfall
from runner.results.mappings import flattened, lookup
from runner.results.reader import StoredRun
from runner.results.records import Count, KernelTime, MemoryPicture, OperatorTime, Profile
from runner.results.result import CaseResult, Result
from runner.results.store import as_json

LEAST_IDLE_DRAWN = 0.02


def run_page(run: StoredRun, links: Links) -> Page:
    result = run.record
    names = list(dict.fromkeys(case.name for case in result.cases))
    subject = units.plural(len(result.cases), "case") if result.is_suite else " and ".join(names) or "A run"
    overrides = (override for override in result.overrides if not override.startswith("hydra."))
    about = [result.started, " ".join(overrides), result.command, f"status {result.status}"]
    page = Page(f"{subject}, run on {result.device.label}", " · ".join(filter(None, about)))
    page.add("", Findings(top_findings(result)), *headline(result), warnings(result))
    if result.is_suite:
        page.add("The suite", *_suite(result))
    for case in [] if result.is_suite else sorted(result.cases, key=lambda case: not case.prediction):
        page.add(f"{_kind(case)}: {case.name}", *sorted(_case(result, case), key=_is_table))
    page.add("Compiling", *compile_blocks(run, links))
    page.add("Set-up", _settings(result), *_derived(result), _swaps(result), _stages(result), _provenance(result))
    return page


def _is_table(block: Block | None) -> bool:
    """Charts come first, so that they pair off side by side."""
    return isinstance(block, Table)


def _kind(case: CaseResult) -> str:
    if case.step_seconds:
        return "Stand-in" if case.role == "stand_in" else "Measured"
    if case.prediction:
        return "Predicted, not measured"
    return "Bound, not measured" if case.bound else "Counted, not measured"


def _suite(result: Result) -> Iterator[Block | None]:
    timed = [case for case in result.cases if case.step_seconds]
    yield measured_roofline(result, timed)
    yield bandwidth_roofline(result, timed)
    timings = [(case.name, case.seconds) for case in timed if case.seconds]
    noisiest = sorted(timings, key=lambda entry: -scatter(entry[1].samples))[: MOST_LANES // 2]
    yield distributions("Samples of the noisiest cases, over their medians", noisiest, relative=True)
    skipped = [{"case": text(case.name), "why": text(case.reason)} for case in result.cases if case.status == "skipped"]
    yield table_of("Skipped cases", skipped, folded=True)


def _case(result: Result, case: CaseResult) -> Iterator[Block | None]:
    profile = case.profile or Profile()
    yield steps_chart(case)
    yield waterfall(case)
    yield from time_blocks(profile)
    yield from line_blocks(profile)
    yield from rank_charts(case)
    yield wall_time_chart(case)
    yield _idle_chart(profile)
    yield measured_roofline(result, [case])
    if (timing := case.seconds) and timing.median and not case.steps:
        baseline = case.baseline_seconds
        yield distributions("Samples", [("candidate", timing), ("baseline", baseline)] if baseline else [("", timing)])
    yield from memory_blocks(case.memory or MemoryPicture())
    yield from prediction_charts(case.prediction)
    yield from flops_blocks(case)
    if case.bound and not (case.seconds and result.soc.present):
        yield bound_roofline(result, case)
    yield ranks_table(case)
    yield collectives_table(case)
    yield _shapes_table(profile)
    yield _timed_table("operator", profile.operators, profile)
    yield _timed_table("kernel", profile.kernels, profile)
    yield _counted_table(case.flops or Count())


def _idle_chart(profile: Profile) -> Chart | None:
    step = sum(profile.split.values())
    if not step or sum(profile.idle.values()) < LEAST_IDLE_DRAWN * step:
        return None
    parts = [(name.replace("_", " "), seconds) for name, seconds in Counter(profile.idle).most_common()]
    note = "What the host did meanwhile, as shares of one profiled step."
    return shares_chart("Idle time of the device", parts, step, units.seconds, "loss", note)


def _timed_table(what: str, entries: list[OperatorTime] | list[KernelTime], profile: Profile) -> Table:
    step, table = sum(profile.split.values()), []
    for entry in entries:
        kind, flops = (entry.kind, None) if isinstance(entry, KernelTime) else (None, entry.flops)
        row = {
            what: text(units.clipped(entry.name, 160)),
            "kind": text(kind),
            "calls": number(entry.calls, units.count),
            "time": number(entry.seconds, units.seconds),
            "of the step": number(entry.seconds / step if step else None, units.percent),
            "achieved": number(flops / entry.seconds if flops and entry.seconds else None, units.flop_rate),
        }
        table.append(row)
    return table_of(f"Time by {what}", table, "One profiled step.", folded=what == "kernel" or bool(profile.shapes))


def _shapes_table(profile: Profile) -> Table:
    table = [
        {
            "operator": text(units.clipped(each.operator, 160)),
            "shapes": text(each.shapes or None),
            "module": text(each.where),
            "calls": number(each.calls, units.count),
            "time": number(each.seconds, units.seconds),
            "bound by": text(each.limit),
            "lost": number(each.lost_seconds, units.seconds),
        }
        for each in sorted(profile.shapes, key=lambda each: -(each.lost_seconds or 0))
    ]
    note = "Lost is the time beyond what the operator's own roofline needs." * any(
        each.limit for each in profile.shapes
    )
    return table_of("Time by operator and shape", table, note)


def _counted_table(count: Count) -> Table:
    table = [
        {
            "operator": text(name),
            "calls": number(each.calls, units.count),
            "FLOPs": number(each.flops, units.flops),
            "bytes moved": number(each.bytes if count.bytes else None, units.size),
        }
        for name, each in sorted(count.by_operator.items(), key=lambda item: -item[1].flops)
    ]
    return table_of("FLOPs by operator", table, folded=True)


def _settings(result: Result) -> Table:
    table = []
    for each in sorted(applied_settings(result), key=lambda setting: not setting.took_effect):
        tone: Tone = "muted" if each.took_effect is False else "plain"
        took_effect = {True: "yes", False: "no", None: None}[each.took_effect]
        values = {"setting": each.key, "was": units.as_typed(each.old), "set to": units.as_typed(each.new)}
        reasons = {"why": each.why, "took effect": took_effect, "note": each.note}
        table.append({column: text(value, tone) for column, value in (values | reasons).items()})
    return table_of("Settings applied", table)


def _derived(result: Result) -> Iterator[Table]:
    for stage in result.stages:
        if isinstance(settings := lookup(stage.facts, "derived.settings"), dict):
            title = f"Settings derived for {lookup(stage.facts, 'derived.soc')}, which is not here: not applied"
            table = [[text(key, "bound"), text(units.as_typed(value), "bound")] for key, value in settings.items()]
            yield Table(title, ["setting", "value"], table, folded=True)


def _swaps(result: Result) -> Table:
    swaps = dict.fromkeys((swap.target, swap.op, swap.by, swap.ran) for case in result.cases for swap in case.swaps)
    table = [[text(units.as_typed(value)) for value in swap] for swap in swaps]
    return Table("Custom ops swapped in", ["target", "op", "by", "ran"], table)


def _stages(result: Result) -> Table:
    table = [
        [text(stage.name), text(stage.status), number(stage.seconds, units.seconds), text(stage.folder)]
        for stage in result.stages
    ]
    return Table("Stages", ["stage", "status", "time", "folder"], table, folded=result.status == "ok")


def _provenance(result: Result) -> Table:
    recorded: dict[str, object] = {
        "device": result.device.properties(),
        "peak": result.peak or {},
        "versions": result.versions,
    }
    recorded |= {"git": result.git or {}, "environment": result.environment, "config": result.config}
    table = [[text(key), text(units.as_typed(value))] for key, value in flattened(as_json(recorded))]
    return Table("Device, versions and config", ["key", "value"], table, folded=True)
