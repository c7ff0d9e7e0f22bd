"""A sweep in the terminal: a live table while it runs, and a summary at the end."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from runner import units
from runner.analysis.measures import BOUND, MFU, STEP_TIME, TOKEN_RATE
from runner.analysis.serving import curves_of
from runner.analysis.sweeps import axes_of, means_along, points_of, predicted_measure, sweep_findings
from runner.devices.lock import WAITING
from runner.pipeline import Part
from runner.report.blocks import Cell, Notes, Table, number, table_of, text
from runner.report.predictions import prediction_cell
from runner.report.serving import batch_tables
from runner.report.terminal import as_grid, print_blocks
from runner.results.reader import Stored
from runner.results.result import Result
from runner.sweep.summary import Row

MOST_LIVE_ROWS = 12
MOST_SUMMARY_ROWS = 40
NOT_FAILURES = ("ok", "skipped", "interrupted")
TITLES = {STEP_TIME: "step (measured here)", TOKEN_RATE: "tokens/s", MFU: "MFU", BOUND: "bound (not measured)"}


class SweepDisplay:
    def __init__(self, points: int) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "so far,", TimeRemainingColumn(), "left")
        self._progress = Progress(*columns, speed_estimate_period=3600)
        self._bar = self._progress.add_task("", total=points)
        self._recent: deque[Row] = deque(maxlen=MOST_LIVE_ROWS)
        self.doing: dict[str, str] = {}
        self._live = Live(console=self._console, get_renderable=self._render, refresh_per_second=2, transient=True)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def begin_at(self, finished: int) -> None:
        self._progress.reset(self._bar, completed=finished)

    def listener(self, folder: str) -> "PointListener":
        self.doing[folder] = "set-up"
        return PointListener(self, folder)

    def finished(self, row: Row) -> None:
        self.doing.pop(row.point.folder, None)
        self._recent.append(row)
        self._progress.advance(self._bar)
        if not self._console.is_terminal:
            bar = self._progress.tasks[0]
            left = f", about {units.seconds(bar.time_remaining)} left" if bar.time_remaining else ""
            self.say(f"[{bar.completed:.0f}/{bar.total}] {row.point.label}: {row.status}{left}")

    def say(self, words: str) -> None:
        self._console.print(words, soft_wrap=True)

    def _render(self) -> Group:
        running = [Text(f"{folder}: {doing}", "cyan") for folder, doing in list(self.doing.items())]
        return Group(as_grid(_points_table(list(self._recent))), *running, self._progress)


@dataclass
class PointListener:
    display: SweepDisplay
    folder: str

    def record(self, part: Part, record: Result) -> None:
        for stage in record.stages:
            if stage.status == "running":
                wait = self.display.doing.get(self.folder, "").partition(",")[1:]
                self.display.doing[self.folder] = "".join([stage.name, *wait])

    def progress(self, text: str) -> None:
        """The stage's name is enough among many points, unless the point is waiting."""
        stage = self.display.doing.get(self.folder, "").partition(",")[0]
        self.display.doing[self.folder] = f"{stage}, {text}" if text == WAITING else stage

    def warning(self, text: str) -> None:
        self.display.say(f"warning: {self.folder}: {text}")


def print_summary(rows: Sequence[Row], stored: Stored, console: Console) -> None:
    lines = [text(f"{finding.message}. {finding.advice}") for finding in sweep_findings(stored)]
    points = _points_table(rows if len(rows) <= MOST_SUMMARY_ROWS else [])
    errors = [
        text(f"{row.status}: {row.point.label}: {error.message}", "muted" if row.status in NOT_FAILURES else "bad")
        for row in rows
        if (error := row.result.error) and row.status != "interrupted"
    ]
    tables = [points, _keys_table(rows, stored), *batch_tables(curves_of(stored))]
    print_blocks([Notes(lines), *tables, Notes([*errors, text(_counted(rows))])], console)


def _points_table(rows: Sequence[Row]) -> Table:
    table = [
        {
            **{key: text(value) for key, value in row.point.swept.items()},
            "status": text(row.status),
            **{TITLES[each]: number(each.mean(row.measured), each.unit) for each in (STEP_TIME, TOKEN_RATE, MFU)},
            "predicted (not measured)": _prediction(row.result),
            TITLES[BOUND]: _bound(row.result),
        }
        for row in rows
    ]
    return table_of("Points", table)


def _prediction(result: Result) -> Cell:
    predictions = [case.prediction for case in result.cases if case.prediction]
    return prediction_cell(predictions[0] if len(predictions) == 1 else None)


def _bound(result: Result) -> Cell:
    bounds = [case.bound for case in result.cases if case.bound and not case.prediction]
    if len(bounds) != 1:
        return text(None)
    too_large = ", does not fit" if bounds[0].fits is False else ""
    return text(f">= {units.seconds(bounds[0].min_seconds)} on {bounds[0].soc}{too_large}", "bound")


def _keys_table(rows: Sequence[Row], stored: Stored) -> Table:
    keys = list(rows[0].point.swept) if rows else []
    titles, predicted = dict(TITLES), predicted_measure(stored)
    if points_of(stored, predicted):
        del titles[BOUND]
        titles[predicted] = f"{predicted.title} (predicted, not measured)"
    points, table = {measure: points_of(stored, measure) for measure in titles}, []
    for key in keys if len(keys) > 1 else ():
        by_value: dict[str, list[Row]] = {}
        for row in rows:
            by_value.setdefault(row.point.swept[key], []).append(row)
        if len(by_value) <= MOST_SUMMARY_ROWS:
            means = {each: means_along(points[each], key, each) for each in titles if key in axes_of(stored, each)}
            for value, group in by_value.items():
                cells = {titles[each]: number(means.get(each, {}).get(value), each.unit) for each in titles}
                table.append({"key": text(f"{key}={value}"), "points": text(_counted(group)), **cells})
    return table_of("By key (geometric means)", table)


def _counted(rows: Iterable[Row]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(row.status for row in rows).items())
