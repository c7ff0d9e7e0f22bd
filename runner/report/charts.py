"""Charts as inline SVG. leather lays out scales, axes and legends; the page's style sheet colours them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import leather

from runner.units import Unit, clipped

WIDTH, FULL_WIDTH = 600, 1200
ROW_HEIGHT = 28
AXIS_HEIGHT = 30
PLOT_HEIGHT = 290
LINE_HEIGHT = 11
LONGEST_LABEL = 28
# leather leaves this share of the width blank on every side.
MARGIN = 0.05
INK, BOUND_INK = "#2563a8", "#8a3fa0"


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


@dataclass
class Roof:
    name: str
    corners: list[tuple[float, float]]
    is_bound: bool


class _Marks(leather.Shape):
    """leather's own shapes carry no tooltip, link or label, and its bars all start at zero."""

    def __init__(self, position: Callable[[float], float]) -> None:
        self._position = position

    def validate_series(self, series: Any) -> None: ...

    def legend_to_svg(self, series: Any, palette: Any) -> list[Any]:
        return []

    def to_svg(self, width: float, height: float, x_scale: Any, y_scale: Any, series: Any, palette: Any) -> Element:
        group = Element("g", {"class": "marks"})
        labelled: list[tuple[float, float]] = []
        for datum in series.data():
            mark = datum.row[2]
            left = float(x_scale.project(datum.x, 0, width))
            y = float(y_scale.project(datum.y, height, 0)) + (mark.y * 8 if isinstance(datum.y, str) else 0)
            if mark.end is None:
                right, tag, place = left + 2, "circle", {"cx": left, "cy": y, "r": 4}
            else:
                right = max(float(x_scale.project(self._position(mark.end), 0, width)), left + 1.5)
                tag, place = "rect", {"x": left, "y": y - 8, "width": right - left, "height": 16}
            parent = SubElement(group, "a", href=mark.link) if mark.link else group
            shape = SubElement(parent, tag, {name: f"{value:.1f}" for name, value in place.items()})
            shape.set("class", mark.style)
            SubElement(shape, "title").text = mark.tooltip
            if mark.label:
                # A bound's dot stands on the roof, so its label goes under that, and under the labels near it.
                y += LINE_HEIGHT * (mark.end is None and mark.style == "bound")
                while any(abs(left - near) < 130 and abs(y - taken) < LINE_HEIGHT - 1 for near, taken in labelled):
                    y += LINE_HEIGHT
                labelled.append((left, y))
                group.append(_label(mark, left, right, y, width))
        return group


def _label(mark: Mark, left: float, right: float, y: float, width: float) -> Element:
    """To the right of its mark where there is room, else to the left, else inside it."""
    room = 6 * len(mark.label)
    x, style = (right + 5, "") if right + room < width else (left - 6, "end") if left > room else (right - 5, "end in")
    label = Element("text", {"x": f"{x:.1f}", "y": f"{y + 4:.1f}", "class": f"label {style}"})
    label.text = mark.label
    return label


def _svg(chart: Any, width: int, height: int) -> str:
    margin = int(width * MARGIN)
    svg = Element("svg", viewBox=f"{margin} {margin - 8} {width - margin} {height + 12}", role="img")
    svg.append(chart.to_svg_group(width, height + 2 * margin))
    return tostring(svg, encoding="unicode")


def rows(lanes: Sequence[tuple[str, Sequence[Mark]]], unit: Unit, *, wide: bool = False, reach: float = 0) -> str:
    """A labelled row for each lane, top to bottom, on an axis that takes in every mark and `reach`."""
    ends = [end for _, marks in lanes for mark in marks for end in (mark.x, mark.end) if end is not None]
    least, most = min(*ends, reach), max(*ends, reach)
    if least == most:
        least, most = min(least, 0), max(most * 2, 0) or 1
    # leather rounds its ticks to a few decimals, so the axis is laid out in a unit near its length.
    step = 10.0 ** math.floor(math.log10(most - least) - 1)
    chart = leather.Chart()
    chart.add_x_scale(least / step, most / step)
    chart.set_y_scale(leather.Ordinal([str(lane) for lane in reversed(range(len(lanes)))]))
    chart.add_x_axis(tick_formatter=lambda value, *_: unit(float(value) * step))
    chart.add_y_axis(tick_formatter=lambda lane, *_: clipped(lanes[int(lane)][0], LONGEST_LABEL))
    data = [(mark.x / step, str(lane), mark) for lane, (_, marks) in enumerate(lanes) for mark in marks]
    chart.add_series(leather.Series(data), _Marks(lambda value: value / step))
    return _svg(chart, FULL_WIDTH if wide else WIDTH, ROW_HEIGHT * len(lanes) + AXIS_HEIGHT)


def log_plot(roofs: Sequence[Roof], marks: Sequence[Mark], x_name: str, x_unit: Unit, y_unit: Unit) -> str:
    """Lines and dots on two logarithmic axes."""
    lines = [[(math.log10(x), math.log10(y)) for x, y in roof.corners] for roof in roofs]
    dots = [(math.log10(mark.x), math.log10(mark.y), mark) for mark in marks]
    points = [*(corner for line in lines for corner in line), *((x, y) for x, y, _ in dots)]
    x_decades, y_decades = (_decades(values) for values in zip(*points, strict=True))
    chart = leather.Chart()
    chart.add_x_scale(x_decades[0], x_decades[-1])
    chart.add_y_scale(y_decades[0], y_decades[-1])
    chart.add_x_axis(x_decades, lambda power, *_: x_unit(10.0**power), x_name)
    chart.add_y_axis(y_decades, lambda power, *_: y_unit(10.0**power))
    for roof, line in zip(roofs, lines, strict=True):
        ink, dashes = (BOUND_INK, "7 4") if roof.is_bound else (INK, None)
        chart.add_line(line, name=roof.name, stroke_color=ink, stroke_dasharray=dashes)
    chart.add_series(leather.Series(dots), _Marks(math.log10))
    return _svg(chart, WIDTH, PLOT_HEIGHT)


def _decades(powers: Sequence[float]) -> list[int]:
    least = math.floor(min(powers))
    return list(range(least, max(math.ceil(max(powers)), least + 1) + 1))
