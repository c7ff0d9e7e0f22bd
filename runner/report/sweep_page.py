"""The report of a sweep: what mattered, a heat map over its axes, and every point."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations
from urllib.parse import quote

from runner import units
from runner.analysis.sweeps import (
    BOUND,
    MFU,
    Measure,
    Point,
    are_comparable,
    axes_of,
    best_point,
    changed_sources,
    does_not_fit,
    points_of,
    ranking_measure,
    sweep_findings,
)
from runner.report.blocks import Cell, Findings, Page, Table, Tone, number, text, without_blank_columns
from runner.report.headline import METRICS, device_name, headline, metric_cell
from runner.results.fields import field
from runner.results.reader import Stored, StoredRun

MOST_HEAT_MAPS = 8
MOST_ROWS = 5000
TONE_OF_ROLE: dict[str, Tone] = {"measured": "plain", "stand_in": "stand_in", "bound_only": "bound"}


def sweep_page(stored: Stored, beside_files: bool) -> Page:
    statuses = Counter(run.result["status"] for run in stored.runs)
    statuses.update(point["status"] for point in stored.points_without_result)
    devices = sorted({device_name(run.result) for run in stored.runs if field(run.result, "device", "name")})
    title = f"{units.plural(statuses.total(), 'point')} over {', '.join(stored.axes) or 'no swept key'}"
    page = Page(title, " · ".join([*(f"{count:,} {status}" for status, count in statuses.items()), *devices]))
    page.add("", Findings(sweep_findings(stored)))
    if best := best_point(stored):
        page.add("The best point", *headline(best[0].result))
    maps = [table for each in (ranking_measure(stored), MFU, BOUND) for table in _heat_maps(stored, each, beside_files)]
    page.add("Heat maps", *maps)
    page.add("Points", _points_table(stored, beside_files).cut(MOST_ROWS), _without_figures(stored))
    return page


def _link(run: StoredRun, beside_files: bool) -> str | None:
    return f"./{quote(run.folder)}report.html" if beside_files and run.has("report.html") else None


def _heat_maps(stored: Stored, measure: Measure, beside_files: bool) -> Iterator[Table]:
    if not (points := points_of(stored, measure)):
        return
    axes = axes_of(stored, measure)
    planes = list(combinations(axes, 2)) or [(axis, "") for axis in axes]
    devices = " and ".join(sorted({device_name(run.result) for run, _ in points}))
    kind = "BOUND, not measured" if measure.is_bound else f"MEASURED on {devices}"
    tables = (_heat_map(points, measure, plane, beside_files) for plane in planes[:MOST_HEAT_MAPS])
    for position, table in enumerate(filter(None, tables)):
        table.title, table.folded = f"{kind}: {table.title}", position > 0
        yield table


def _heat_map(points: list[Point], measure: Measure, plane: tuple[str, str], beside_files: bool) -> Table | None:
    """None where a cell would have to choose between unlike work."""
    # A long table reads better than a wide one.
    down, across = sorted(plane, key=lambda axis: -len({run.swept.get(axis) for run, _ in points}))
    in_cell: dict[tuple[str, str], list[Point]] = defaultdict(list)
    for run, value in points:
        in_cell[run.swept.get(down, ""), run.swept.get(across, "")].append((run, value))
    is_ranked = are_comparable(points, measure)
    if not is_ranked and not all(are_comparable(rivals, measure) for rivals in in_cell.values()):
        return None
    best = {place: measure.best(rivals) for place, rivals in in_cell.items()}
    least, most = (extreme(value for _, value in best.values()) for extreme in (min, max))

    def cell(place: tuple[str, str]) -> Cell:
        if place not in best:
            return text(None)
        run, value = best[place]
        if measure.is_bound and does_not_fit(run):
            return text("does not fit", "bound", _link(run, beside_files))
        shown = number(value, measure.unit, "bound", "≥ ") if measure.is_bound else number(value, measure.unit)
        shown.link = _link(run, beside_files)
        if is_ranked:
            shade = (value - least) / (most - least) if most > least else 0.5
            shown.heat = shade if measure.higher_is_better else 1 - shade
        return shown

    lines, columns = (list(dict.fromkeys(values)) for values in zip(*best, strict=True))
    table = [[text(line), *(cell((line, column)) for column in columns)] for line in lines]
    note = "Darker is better." if is_ranked else "The cells do unlike work, so they are not ranked."
    if len(best) < len(points):
        note += " Each cell is the best point over the other axes."
    if any(field(run.result["cases"][0], "work", "kind") == "operator" for run, _ in points):
        note += " A suite's figure is the geometric mean over its cases."
    headings = [f"{across}={column}" if across else measure.title for column in columns]
    return Table(f"{measure.title} by {' and '.join(filter(None, plane))}", [down, *headings], table, note)


def _points_table(stored: Stored, beside_files: bool) -> Table:
    axes, table, changed = stored.axes, [], changed_sources(stored.runs)
    for run in stored.runs:
        link = _link(run, beside_files)
        for case in run.result["cases"]:
            tone = TONE_OF_ROLE[case["role"]]
            status = case["status"] if run.result["status"] == "ok" else run.result["status"]
            status = "changed" if run in changed else status
            table.append(
                [
                    *(text(run.swept.get(axis)) for axis in axes),
                    text(case["name"], tone, link),
                    text(case["role"].replace("_", " "), tone),
                    text(device_name(run.result) if case.get("seconds") else None),
                    text(status, "plain" if status == "ok" else "bad"),
                    *(metric_cell(case, name) for name in METRICS),
                    number(field(case, "compile", "first_step_seconds"), units.seconds),
                    text(field(case, "bound", "soc"), "bound"),
                    number(BOUND.of(case), units.seconds, "bound", "≥ "),
                    text("does not fit" if field(case, "bound", "fits") is False else None, "bound"),
                ]
            )
    metrics = (column for column, _, _ in METRICS.values())
    columns = [*axes, "case", "role", "measured on", "status", *metrics, "compile time", "bound on", "BOUND", "memory"]
    return without_blank_columns(Table("Every point", columns, table))


def _without_figures(stored: Stored) -> Table:
    ended = [(run.label, run.result) for run in stored.runs if run.result["status"] != "ok"]
    ended += [
        (" ".join(f"{k}={v}" for k, v in point["swept"].items()), point) for point in stored.points_without_result
    ]
    table = [
        [text(label), text(record["status"]), text(field(record, "error", "message") or record.get("error"))]
        for label, record in ended
    ]
    return Table("Points that did not finish", ["point", "status", "why"], table)
