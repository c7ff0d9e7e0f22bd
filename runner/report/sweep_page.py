"""The report of a sweep: what mattered, a heat map over its axes, and every point. Loose runs get their history."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice

from runner import units
from runner.analysis import sweeps
from runner.analysis.findings import SHOWN
from runner.analysis.history import SHORT_HASH, histories, history_findings
from runner.analysis.measures import BOUND, METRICS, MFU, OF_INFERENCE, PREDICTED, Measure
from runner.analysis.serving import curves_of
from runner.analysis.sweeps import Point, are_comparable
from runner.report.blocks import Cell, Findings, Page, Table, Tone, number, table_of, text
from runner.report.headline import headline, measure_cell
from runner.report.history_charts import history_blocks
from runner.report.links import Links
from runner.report.predictions import ABOUT, prediction_columns
from runner.report.serving import serving_blocks
from runner.results.manifests import PointSummary
from runner.results.mappings import label_of
from runner.results.provenance import OURS
from runner.results.reader import Stored
from runner.results.records import is_operator
from runner.results.result import CaseResult, Result

MOST_HEAT_MAPS = 8
MOST_ROWS = 5000
TONE_OF_ROLE: dict[str, Tone] = {"measured": "plain", "stand_in": "stand_in", "bound_only": "bound"}


def sweep_page(stored: Stored, links: Links) -> Page:
    statuses: Counter[str] = Counter(run.record.status for run in stored.runs)
    statuses.update(point.status for point in stored.points_without_result)
    devices = sorted({run.record.device.label for run in stored.runs if run.record.device.name})
    title = f"{units.plural(statuses.total(), 'point')} over {', '.join(stored.axes) or 'no swept key'}"
    page = Page(title, " · ".join([*(f"{count:,} {status}" for status, count in statuses.items()), *devices]))
    if over_commits := histories(stored):
        page.title = f"{units.plural(statuses.total(), 'run')} of {len(stored.commits):,} commits"
        page.add("", Findings(list(islice(history_findings(over_commits), SHOWN))))
        page.add("History", *history_blocks(over_commits, links))
    else:
        page.add("", Findings(sweeps.sweep_findings(stored)))
        if best := sweeps.best_point(stored):
            page.add("The best point", *headline(best[0].record))
    page.add("Throughput against latency", *serving_blocks(curves_of(stored), links))
    measures = (sweeps.ranking_measure(stored), MFU, sweeps.predicted_measure(stored), BOUND)
    page.add("Heat maps", *(table for measure in measures for table in _heat_maps(stored, measure, links)))
    tables = [replace(table, folded=bool(over_commits)) for table in _points_tables(stored, links)]
    page.add("Points", *tables, _without_figures(stored))
    return page


def _heat_maps(stored: Stored, measure: Measure, links: Links) -> Iterator[Table]:
    if not (points := sweeps.points_of(stored, measure)):
        return
    axes = sweeps.axes_of(stored, measure)
    planes = list(combinations(axes, 2)) or [(axis, "") for axis in axes]
    devices = " and ".join(sorted({run.record.device.label for run, _ in points}))
    kind = "BOUND, not measured" if measure is BOUND else f"MEASURED on {devices}"
    kind = "PREDICTED, not measured" if measure in PREDICTED else kind
    tables = (_heat_map(points, measure, plane, links) for plane in planes[:MOST_HEAT_MAPS])
    for position, table in enumerate(filter(None, tables)):
        table.title, table.folded = f"{kind}: {table.title}", position > 0
        yield table


def _heat_map(points: list[Point], measure: Measure, plane: tuple[str, str], links: Links) -> Table | None:
    """None where a cell would have to choose between unlike work."""
    # A long table reads better than a wide one.
    down, across = sorted(plane, key=lambda axis: -len({run.swept.get(axis) for run, _ in points}))
    in_cell: dict[tuple[str, str], list[Point]] = defaultdict(list)
    for run, value in points:
        in_cell[run.swept.get(down, ""), run.swept.get(across, "")].append((run, value))
    is_ranked = are_comparable(points, measure)
    if not is_ranked and not all(are_comparable(rivals, measure) for rivals in in_cell.values()):
        return None
    best = {place: sweeps.best_of(rivals, measure) for place, rivals in in_cell.items()}
    least, most = (extreme(value for _, value in best.values()) for extreme in (min, max))

    def cell(place: tuple[str, str]) -> Cell:
        if place not in best:
            return text(None)
        run, value = best[place]
        if measure in (BOUND, *PREDICTED) and sweeps.does_not_fit(run):
            return text("does not fit", "bound", links.to_run(run))
        sign = "≥ " if measure is BOUND else ABOUT if measure in PREDICTED else ""
        shown = number(value, measure.unit, "bound" if sign else "plain", sign)
        shown.link = links.to_run(run)
        if is_ranked:
            shade = (value - least) / (most - least) if most > least else 0.5
            shown.heat = shade if measure.higher_is_better else 1 - shade
        return shown

    lines, columns = (list(dict.fromkeys(values)) for values in zip(*best, strict=True))
    table = [[text(line), *(cell((line, column)) for column in columns)] for line in lines]
    note = "A stronger colour is better." if is_ranked else "The cells do different work, so they are not ranked."
    if len(best) < len(points):
        note += " Each cell is the best point over the other axes."
    if any(is_operator(run.record.cases[0].work) for run, _ in points):
        note += " A suite's figure is the geometric mean over its cases."
    headings = [f"{across}={column}" if across else measure.title for column in columns]
    return Table(f"{measure.title} by {' and '.join(filter(None, plane))}", [down, *headings], table, note)


def _points_tables(stored: Stored, links: Links) -> list[Table]:
    """Bounds have a table of their own. Behind all the measured columns, they would be out of sight."""
    axes, bounds, predicted, measured = stored.axes, [], [], []
    devices = {run.record.device.label for run in stored.runs if any(case.step_seconds for case in run.record.cases)}
    marked = {run: f"by {run.record.versions.get(OURS)}" for run in sweeps.of_earlier_versions(stored)}
    several_commits = len(stored.commits) > 1
    if stored.sweep or not several_commits:
        marked |= dict.fromkeys(sweeps.changed_sources(stored.runs), "changed")
    for run in stored.runs:
        link = links.to_run(run)
        values = {axis: text(run.swept.get(axis)) for axis in axes}
        if several_commits:
            values["commit"] = text(run.record.git and run.record.git.commit[:SHORT_HASH])
        for case in run.record.cases:
            tone = TONE_OF_ROLE[case.role]
            status = marked.get(run) or (case.status if run.record.status == "ok" else run.record.status)
            row = values | {
                "case": text(case.name, tone, link),
                "status": text(status, "plain" if status == "ok" else "bad"),
            }
            if case.prediction:
                predicted.append(row | prediction_columns(case.prediction))
            if case.bound:
                bound = {
                    "bound on": text(case.bound.soc, "bound"),
                    BOUND.title: measure_cell(case, BOUND),
                    "highest MFU": number(case.bound.max_mfu, units.percent, "bound", "≤ "),
                    "memory": text("does not fit" if case.does_not_fit else None, "bound"),
                }
                bounds.append(row | bound)
            if not (case.bound and case.role == "bound_only"):
                figures = {
                    "role": text(_role(case), tone),
                    "measured on": text(run.record.device.label if case.step_seconds and len(devices) > 1 else None),
                    **{measure.title: measure_cell(case, measure) for measure in METRICS.values()},
                    **{measure.title: measure_cell(case, measure) for measure in OF_INFERENCE if case.decoding},
                    "compile time": number(case.compile.first_step_seconds if case.compile else None, units.seconds),
                }
                measured.append(row | figures)
    note = f"Measured on {' and '.join(sorted(devices))}." if devices else ""
    tables = [
        table_of("Every point", measured, note),
        table_of("PREDICTION of every point, not measured", predicted),
        table_of("BOUND of every point, not measured", bounds, folded=bool(predicted)),
    ]
    return [table.cut(MOST_ROWS) for table in tables]


def _role(case: CaseResult) -> str | None:
    return "not timed" if not case.step_seconds else "stand-in" if case.role == "stand_in" else None


def _without_figures(stored: Stored) -> Table:
    ended: list[tuple[str, Result | PointSummary]] = [
        (run.label, run.record) for run in stored.runs if run.record.status != "ok"
    ]
    ended += [(label_of(point.swept), point) for point in stored.points_without_result]
    table = [[text(label), text(each.status), text(each.error and each.error.message)] for label, each in ended]
    return Table("Points that did not finish", ["point", "status", "why"], table)
