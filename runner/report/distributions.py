"""Every process's samples on one axis, so that the scatter within and between processes shows."""

import math
from collections.abc import Sequence

from runner import units
from runner.analysis.significance import processes_of
from runner.report.blocks import Chart
from runner.report.charts import Mark, rows
from runner.results.records import Repeat, Timing

MOST_DOTS = 60
MOST_LANES = 24
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def distributions(title: str, timings: Sequence[tuple[str, Timing]], *, relative: bool = False) -> Chart | None:
    """`relative` draws each timing against its own median, for cases of unlike lengths."""
    lanes = []
    for name, timing in timings:
        processes = (
            [Repeat(timing.median, timing.samples)]
            if relative
            else processes_of(timing)[: MOST_LANES // len(timings) or 1]
        )
        for position, process in enumerate(processes, 1):
            label = f"{name} process {position}".strip() if len(processes) > 1 or not name else name
            if process.median:
                lanes.append((label, _dots(process.samples, process.median, process.median if relative else 1)))
    if not lanes:
        return None
    note = f"The bar is the median. Over {MOST_DOTS} samples are drawn as {MOST_DOTS} quantiles, without the extremes."
    return Chart(title, rows(lanes, "{:g}x".format if relative else units.exact_seconds, reach=lanes[0][1][0].x), note)


def _dots(samples: list[float], median: float, scale: float) -> list[Mark]:
    samples = sorted(samples)
    if len(samples) > MOST_DOTS:
        samples = [samples[int((dot + 0.5) * len(samples) / MOST_DOTS)] for dot in range(MOST_DOTS)]
    # Steps of the golden ratio spread neighbours evenly over the row's height.
    dots = [
        Mark(sample / scale, units.seconds(sample), "measured faint", y=2 * (position * GOLDEN_RATIO % 1) - 1)
        for position, sample in enumerate(samples)
    ]
    return [*dots, Mark(median / scale, f"median {units.seconds(median)}", "median", end=median / scale)]
