"""A sweep in the terminal: a live table while it runs, and a summary at the end."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, Self

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from runner import units
from runner.analysis.sweeps import (
    BOUND,
    MFU,
    STEP_TIME,
    TOKEN_RATE,
    Measure,
    axes_of,
    means_along,
    points_of,
    sweep_findings,
)
from runner.devices.lock import WAITING
from runner.pipeline import Part
from runner.report.blocks import printable
from runner.results.reader import Stored
from runner.sweep.summary import Row

MOST_LIVE_ROWS = 12
MOST_SUMMARY_ROWS = 40
NOT_FAILURES = ("ok", "skipped", "interrupted")
FIGURES = {"seconds": STEP_TIME, "tokens_per_second": TOKEN_RATE, "mfu": MFU}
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
        self.doing.pop(row["folder"], None)
        self._recent.append(row)
        self._progress.advance(self._bar)
        if not self._console.is_terminal:
            bar = self._progress.tasks[0]
            left = f", about {units.seconds(bar.time_remaining)} left" if bar.time_remaining else ""
            self.say(f"[{bar.completed:.0f}/{bar.total}] {label(row)}: {row['status']}{left}")

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def _render(self) -> Group:
        running = [Text(f"{folder}: {doing}", "cyan") for folder, doing in list(self.doing.items())]
        return Group(_points_table(list(self._recent)), *running, self._progress)


@dataclass
class PointListener:
    display: SweepDisplay
    folder: str

    def record(self, part: Part, record: dict[str, Any]) -> None:
        for stage in record["stages"]:
            if stage["status"] == "running":
                wait = self.display.doing.get(self.folder, "").partition(",")[1:]
                self.display.doing[self.folder] = "".join([stage["name"], *wait])

    def progress(self, text: str) -> None:
        """The stage's name is enough among many points, unless the point is waiting."""
        stage = self.display.doing.get(self.folder, "").partition(",")[0]
        self.display.doing[self.folder] = f"{stage}, {text}" if text == WAITING else stage

    def warning(self, text: str) -> None:
        self.display.say(f"warning: {self.folder}: {text}")


def label(row: Row) -> str:
    return " ".join(f"{key}={value}" for key, value in row["swept"].items()) or row["folder"]


def print_summary(rows: Sequence[Row], stored: Stored, console: Console) -> None:
    for finding in sweep_findings(stored):
        console.print(Text(printable(f"{finding.headline}. {finding.advice}")), soft_wrap=True)
    if 0 < len(rows) <= MOST_SUMMARY_ROWS:
        console.print(_points_table(rows))
    if rows and len(rows[0]["swept"]) > 1:
        console.print(_keys_table(rows, stored))
    for row in rows:
        if row["error"] and row["status"] != "interrupted":
            style = "dim" if row["status"] in NOT_FAILURES else "red"
            console.print(Text(f"{row['status']}: {label(row)}: {row['error']['message']}", style), soft_wrap=True)
    console.print(_counted(rows))


def _points_table(rows: Sequence[Row]) -> Table:
    keys = list(rows[0]["swept"]) if rows else []
    figures = FIGURES if any(case["seconds"] for row in rows for case in _measured(row)) else {}
    table = _table(*keys, "status", *(TITLES[measure] for measure in figures.values()), TITLES[BOUND])
    for row in rows:
        cells = [_mean([case[key] for case in _measured(row)], measure) for key, measure in figures.items()]
        table.add_row(*map(Text, (*row["swept"].values(), row["status"], *cells)), Text(_bound(row), "italic"))
    return table


def _measured(row: Row) -> list[Row]:
    return [case for case in row["cases"] if case["role"] == "measured"] if row["status"] == "ok" else []


def _mean(figures: Iterable[float | None], measure: Measure) -> str:
    known = [figure for figure in figures if figure]
    return measure.unit(geometric_mean(known)) if known else units.UNKNOWN


def _bound(row: Row) -> str:
    bounds = [case["bound"] for case in row["cases"] if case["bound"]]
    if len(bounds) != 1:
        return units.UNKNOWN
    too_large = ", does not fit" if bounds[0]["fits"] is False else ""
    return f">= {units.seconds(bounds[0]['min_seconds'])} on {bounds[0]['soc']}{too_large}"


def _keys_table(rows: Sequence[Row], stored: Stored) -> Table:
    points = {measure: found for measure in TITLES if (found := points_of(stored, measure))}
    table = _table("by key (geometric means)", "points", *(TITLES[measure] for measure in points))
    for key in rows[0]["swept"]:
        by_value: dict[str, list[Row]] = {}
        for row in rows:
            by_value.setdefault(row["swept"][key], []).append(row)
        if len(by_value) <= MOST_SUMMARY_ROWS:
            means = {each: means_along(points[each], key, each) for each in points if key in axes_of(stored, each)}
            for value, group in by_value.items():
                cells = (_mean([means.get(measure, {}).get(value)], measure) for measure in points)
                table.add_row(*map(Text, (f"{key}={value}", _counted(group), *cells)))
            table.add_section()
    return table


def _table(*titles: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in titles:
        table.add_column(Text(title), overflow="fold")
    return table


def _counted(rows: Iterable[Row]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(row["status"] for row in rows).items())
