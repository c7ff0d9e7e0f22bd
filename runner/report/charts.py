"""Where each part of a chart goes. `templates/chart.html` draws it as SVG, and the page's style sheet colours it.

Across, places are in percent of the width; down, they are in pixels. So text keeps its size on any screen.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from runner.units import Unit

ROW_HEIGHT, PLOT_HEIGHT, LINE_HEIGHT = 28, 280, 12
# In percent: room for a dot at either end, and the width of a letter on a phone.
MARGIN, LETTER = 3, 2.8
MOST_TICKS = 6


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
        """Of a placed mark: right where there is room, else left, else inside."""
        room = LETTER * len(self.label)
        return "right" if (self.end or self.x) + room < 100 else "left" if self.x > room or not self.end else "inside"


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


def rows(lanes: Sequence[tuple[str, Sequence[Mark]]], unit: Unit, *, reach: float = 0) -> Plot:
    """A labelled row for each lane, top to bottom, on an axis that takes in every mark and `reach`."""
    ends = [end for _, marks in lanes for mark in marks for end in (mark.x, mark.end) if end is not None]
    least, most = min(*ends, reach), max(*ends, reach)
    if least == most:
        least, most = min(least, 0), max(most * 2, 0) or 1
    across, placed = _across(least, most), []
    for lane, (_, marks) in enumerate(lanes):
        for mark in marks:
            y, end = (lane + 0.5) * ROW_HEIGHT + 8 * mark.y, None if mark.end is None else across(mark.end)
            placed.append(replace(mark, x=across(mark.x), end=end, y=y, label_y=y))
    ticks = [(across(value), unit(value)) for value in _round_values(least, most)]
    return Plot([name for name, _ in lanes], ROW_HEIGHT, ticks, placed)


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
        placed.append(replace(mark, x=x, y=y, label_y=label_y))
    ticks = [(across(power), x_unit(10.0**power)) for power in x_decades[:: math.ceil(len(x_decades) / MOST_TICKS)]]
    lines = [replace(roof, corners=[place(*corner) for corner in roof.corners]) for roof in roofs]
    return Plot([y_unit(10.0**power) for power in reversed(y_decades)], lane_height, ticks, placed, lines, x_name)


def _across(least: float, most: float) -> Callable[[float], float]:
    return lambda value: MARGIN + (100 - 2 * MARGIN) * (value - least) / (most - least)


def _round_values(least: float, most: float) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten."""
    finest = (most - least) / (MOST_TICKS - 1)
    power = 10.0 ** math.floor(math.log10(finest))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= finest)
    return [index * step for index in range(math.ceil(least / step), math.floor(most / step + 1e-9) + 1)]


def _decades(values: Sequence[float]) -> list[int]:
    least = math.floor(math.log10(min(values)))
    return list(range(least, max(math.ceil(math.log10(max(values))), least + 1) + 1))
