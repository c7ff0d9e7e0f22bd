"""The time that matrix work in several formats takes at a chip's dense peaks."""

import math
from dataclasses import dataclass, replace

from runner.results.presets import Figure, Preset

NEGLIGIBLE_SHARE = 1e-3


@dataclass(frozen=True)
class Ideal:
    seconds: float
    flops: int
    figures: dict[str, Figure]
    """The preset's figure for each format that has one."""

    @property
    def peak(self) -> float:
        """The chip's peak for this very mix."""
        return self.flops / self.seconds

    @property
    def source(self) -> str:
        return "; ".join(dict.fromkeys(figure.source for figure in self.figures.values()))


def unsourced(by_dtype: dict[str, int], preset: Preset) -> list[str]:
    """The formats that hold a real share of the work and have no sourced peak."""
    least = NEGLIGIBLE_SHARE * sum(by_dtype.values())
    return [name for name, flops in by_dtype.items() if flops > least and name not in preset.peak]


def at_peak(by_dtype: dict[str, int] | None, preset: Preset) -> Ideal | None:
    """None where there is no work, or no sourced peak for it."""
    if not by_dtype or not any(by_dtype.values()) or unsourced(by_dtype, preset):
        return None
    figures = {name: preset.peak[name] for name in by_dtype if name in preset.peak}
    # A sliver in another format, such as rotary angles in fp32, goes at the fastest peak: that can only lower an MFU.
    fastest = max(figure.value for figure in figures.values())
    seconds = sum(flops / (figures[name].value if name in figures else fastest) for name, flops in by_dtype.items())
    return Ideal(seconds, sum(by_dtype.values()), figures)


def at_clock(soc: Preset, hertz: float | None, reporter: str) -> Preset:
    """The preset with those peaks that follow from its clock worked out again for the chip's own."""
    cubes, listed = soc.cores.get("cube"), soc.clock
    if not (hertz and cubes and listed) or hertz == listed.value:
        return soc
    source = f"the {hertz / 1e6:.0f} MHz that {reporter} reports"
    peak = dict(soc.peak)
    for dtype, figure in soc.peak.items():
        per_cycle = figure.value / (cubes.value * listed.value)
        # A cube does a power of two of operations a cycle. Any other figure is a nominal one.
        if math.log2(per_cycle).is_integer():
            peak[dtype] = Figure(per_cycle * cubes.value * hertz, f"{figure.source}, scaled to {source}")
    return replace(soc, clock=Figure(hertz, source), peak=peak)
