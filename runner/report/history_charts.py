"""The part of a report that follows benchmarks over commits."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import geometric_mean

from runner import units
from runner.analysis.history import History, Version
from runner.analysis.measures import FLOP_RATE, METRICS, MFU, STEP_TIME, TOKEN_RATE
from runner.analysis.significance import TimeChange
from runner.report.blocks import TONE_OF_VERDICT, Block, Cell, Chart, Table, number, table_of, text
from runner.report.charts import Mark, Roof, series
from runner.report.headline import measure_cell
from runner.report.links import Links

MOST_CHARTS = 12
MOST_LABELS = 4


def history_blocks(histories: Sequence[History], links: Links) -> Iterator[Block]:
    shown = histories[:MOST_CHARTS]
    for history in shown:
        yield _chart(history, links, wide=len(shown) == 1)
    yield _changes(histories, links, len(histories) - len(shown))
    for history in shown:
        yield _commits(history, links, folded=len(shown) > 1)


def _chart(history: History, links: Links, *, wide: bool) -> Chart:
    measure, versions, record = history.measure, history.versions, history.versions[0].run.record
    values = [version.figure(measure) or 0 for version in versions]
    plain = "stand_in" if versions[0].case.role == "stand_in" else "measured"
    marks = []
    legend: dict[str, str] = {}
    for place, (version, value) in enumerate(zip(versions, values, strict=True)):
        mark = Mark(place, f"{version.name}: {measure.unit(value)}", plain, y=value, link=links.to_run(version.run))
        if change := version.change:
            mark.style, mark.tooltip = TONE_OF_VERDICT[change.verdict], f"{mark.tooltip}, {history.in_words(change)}"
            mark.label = version.name if len(history.changes) <= MOST_LABELS else ""
            legend[mark.style] = f"{change.verdict} from here"
        marks.append(mark)
    starts = [0, *(place for place, version in enumerate(versions) if version.change), len(versions)]
    levels = []
    for start, end in pairwise(starts):
        level = geometric_mean(values[start:end])
        levels.append(Roof("", [(start - 0.4, level), (end - 0.6, level)], "level"))
    plot = series(
        marks, levels, "commit, the oldest first", lambda place: versions[int(place)].name, measure.unit, zoom=True
    )
    plot.legend = legend
    what = "STAND-IN, measured" if plain == "stand_in" else "Measured"
    note = f"{what} on {record.device.label}. A line is the mean between two changes. Each dot links to its run."
    if any(version.git.dirty for version in versions):
        note += " A + marks uncommitted edits."
    return Chart(f"{history.name}: {measure.title}", plot, note, wide)


def _commit(version: Version, links: Links) -> Cell:
    return text(version.name, link=links.to_run(version.run))


def _verdict(change: TimeChange | None) -> Cell:
    return text(change.verdict, TONE_OF_VERDICT[change.verdict]) if change else text(None)


def _changes(histories: Sequence[History], links: Links, not_drawn: int) -> Table:
    table = [
        {
            "benchmark": text(history.name),
            "before": _commit(old, links),
            "changed at": _commit(new, links),
            "verdict": _verdict(change),
            "by": Cell(history.in_words(change), change.ratio, TONE_OF_VERDICT[change.verdict]),
        }
        for history in histories
        for old, new, change in history.changes
    ]
    note = f"{units.plural(not_drawn, 'more benchmark')} changed less, and have no chart." if not_drawn else ""
    return table_of("Changes", table, note)


def _commits(history: History, links: Links, *, folded: bool) -> Table:
    table = [
        {
            "commit": _commit(version, links),
            "committed": text(version.run.record.committed and version.run.record.committed[:16].replace("T", " ")),
            "processes": number(len(version.timing.repeats), units.count),
            STEP_TIME.title: number(version.seconds, units.seconds),
            **{
                each.title: measure_cell(version.case, each, version.figure(each))
                for each in (TOKEN_RATE, FLOP_RATE, MFU)
            },
            "peak memory": measure_cell(version.case, METRICS["peak_memory"]),
            "change": _verdict(version.change),
        }
        for version in history.versions
    ]
    return table_of(f"Every commit: {history.name}", table, folded=folded)
