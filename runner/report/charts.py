"""Where each part of a chart goes. `templates/chart.html` draws it as SVG, and the page's style sheet colours it.

Across, places are in percent of the width; down, they are in pixels. So text keeps its size on any screen.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from runner.units import Unit, clipped

ROW_HEIGHT, PLOT_HEIGHT, SERIES_HEIGHT, LINE_HEIGHT = 28, 280, 210, 12
# In percent: room for a dot at either end, and the width of a letter on a phone.
MARGIN, LETTER = 3, 2.8
MOST_TICKS, LONGEST_LABEL = 6, 26
# Zoomed in any further, noise would look like change.
LEAST_SHARE_IN_VIEW = 0.2


@dataclass
class Mark:
    """A dot; with `end`, a bar along its row."""

    x: float
    tooltip: str
    style: str = "measured"
    end: float | None = None
    y: float = 0
    """In a plot, the height. In a row, how far from the middle, from -1 to 1."""
    label: str = ""
    link: str = ""
    label_y: float = 0

    @property
    def label_side(self) -> str:
        """Of a placed mark: right where there is room, else left, else inside; failing all, the roomiest."""
        end = self.end or self.x
        # A dot's label may reach into the names of the axis.
        room = {"right": 100 - end, "left": self.x if self.end else 100, "inside": end - self.x}
        return max(room, key=lambda side: min(room[side], LETTER * len(self.label)))


@dataclass
class Roof:
    name: str
    corners: list[tuple[float, float]]
    style: str


@dataclass
class Plot:
    lanes: list[str]
    """The labels down the left side, each in the middle of its lane."""
    lane_height: float
    ticks: list[tuple[float, str]]
    marks: list[Mark]
    roofs: list[Roof] = field(default_factory=list)
    x_name: str = ""
    """Only a plot of two quantities has one."""
    names_above: bool = False
    legend: dict[str, str] = field(default_factory=dict)
    """What each style of mark means."""


def rows(
    lanes: Sequence[tuple[str, Sequence[Mark]]], unit: Unit, *, reach: float = 0, names_above: bool = False
) -> Plot:
    """A labelled row for each lane, top to bottom, on an axis that takes in every mark and `reach`.

    Long names go above their rows, where they have the whole width.
    """
    ends = [end for _, marks in lanes for mark in marks for end in (mark.x, mark.end) if end is not None]
    least, most = min(*ends, reach), max(*ends, reach)
    if least == most:
        least, most = min(least, 0), max(most * 2, 0) or 1
    across, placed = _across(least, most), []
    height = ROW_HEIGHT + LINE_HEIGHT * names_above
    for lane, (_, marks) in enumerate(lanes, 1):
        for mark in marks:
            y, end = lane * height - ROW_HEIGHT / 2 + 8 * mark.y, None if mark.end is None else across(mark.end)
            placed.append(replace(mark, x=across(mark.x), end=end, y=y, label_y=y))
    ticks = [(across(value), unit(value)) for value in _round_values(least, most)]
    return Plot([name for name, _ in lanes], height, ticks, placed, names_above=names_above)


def series(
    marks: Sequence[Mark], lines: Sequence[Roof], x_name: str, x_unit: Unit, y_unit: Unit, *, zoom: bool = False
) -> Plot:
    """Dots and lines over whole numbers, such as steps. Without `zoom`, the height starts at zero."""
    points = [*(corner for line in lines for corner in line.corners), *((mark.x, mark.y) for mark in marks)]
    first, last, highest = min(x for x, _ in points), max(x for x, _ in points), max(y for _, y in points) or 1
    lowest = min(*(y for _, y in points), (1 - LEAST_SHARE_IN_VIEW) * highest) if zoom else 0
    step = _round_step(highest - lowest)
    bottom, top = math.floor(lowest / step + 1e-9), math.ceil(highest / step - 1e-9)
    across, lane_height = _across(first, max(last, first + 1)), SERIES_HEIGHT / (top - bottom + 1)

    def place(x: float, y: float) -> tuple[float, float]:
        return across(x), (top - y / step + 0.5) * lane_height

    placed = []
    for mark in marks:
        x, y = place(mark.x, mark.y)
        placed.append(replace(mark, x=x, y=y, label_y=y - LINE_HEIGHT))
    every = max(1, round(_round_step(max(last - first, 1))))
    least, most = min(mark.x for mark in marks), max(mark.x for mark in marks)
    ticks = [(across(x), x_unit(x)) for x in range(math.ceil(least / every) * every, math.floor(most) + 1, every)]
    drawn = [replace(line, corners=[place(*corner) for corner in line.corners]) for line in lines]
    names = [y_unit(level * step) if level else "0" for level in range(top, bottom - 1, -1)]
    return Plot(names, lane_height, ticks, placed, drawn, x_name)


def log_plot(roofs: Sequence[Roof], marks: Sequence[Mark], x_name: str, x_unit: Unit, y_unit: Unit) -> Plot:
    """Lines and dots on two logarithmic axes."""
    points = [*(corner for roof in roofs for corner in roof.corners), *((mark.x, mark.y) for mark in marks)]
    x_decades, y_decades = (_decades(values) for values in zip(*points, strict=True))
    across, lane_height = _across(x_decades[0], x_decades[-1]), PLOT_HEIGHT / len(y_decades)

    def place(x: float, y: float) -> tuple[float, float]:
        return across(math.log10(x)), (y_decades[-1] - math.log10(y) + 0.5) * lane_height

    placed: list[Mark] = []
    for mark in marks:
        x, y = place(mark.x, mark.y)
        # A bound's dot stands on the roof, so its label goes under that, and under the labels near it.
        label_y = y + LINE_HEIGHT * (mark.style == "bound")
        taken = [other.label_y for other in placed if other.label and abs(other.x - x) < 50] if mark.label else []
        while any(abs(label_y - other) < LINE_HEIGHT - 1 for other in taken):
            label_y += LINE_HEIGHT
        placed.append(replace(mark, x=x, y=y, label=clipped(mark.label, LONGEST_LABEL), label_y=label_y))
    ticks = [(across(power), x_unit(10.0**power)) for power in x_decades[:: math.ceil(len(x_decades) / MOST_TICKS)]]
    lines = [replace(roof, corners=[place(*corner) for corner in roof.corners]) for roof in roofs]
    return Plot([y_unit(10.0**power) for power in reversed(y_decades)], lane_height, ticks, placed, lines, x_name)


def _across(least: float, most: float) -> Callable[[float], float]:
    return lambda value: MARGIN + (100 - 2 * MARGIN) * (value - least) / (most - least)


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten."""
    finest = span / (MOST_TICKS - 1)
    power = 10.0 ** math.floor(math.log10(finest))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= finest)


def _round_values(least: float, most: float) -> list[float]:
    step = _round_step(most - least)
    return [index * step for index in range(math.ceil(least / step), math.floor(most / step + 1e-9) + 1)]


def _decades(values: Sequence[float]) -> list[int]:
    least = math.floor(math.log10(min(values)))
    return list(range(least, max(math.ceil(math.log10(max(values))), least + 1) + 1))
