"""The time that matrix work in several formats takes at a chip's dense peaks."""

from dataclasses import dataclass
from typing import Any

NEGLIGIBLE_SHARE = 1e-3


@dataclass(frozen=True)
class Ideal:
    seconds: float
    flops: int
    sources: dict[str, dict[str, Any]]
    """The preset's figure for each format that has one."""

    @property
    def peak(self) -> float:
        """The chip's peak for this very mix."""
        return self.flops / self.seconds


def unsourced(by_dtype: dict[str, int], soc: dict[str, Any]) -> list[str]:
    """The formats that hold a real share of the work and have no sourced peak."""
    least = NEGLIGIBLE_SHARE * sum(by_dtype.values())
    return [name for name, flops in by_dtype.items() if flops > least and name not in soc["peak"]]


def at_peak(by_dtype: dict[str, int] | None, soc: dict[str, Any] | None) -> Ideal | None:
    """None where there is no work, or no sourced peak for it."""
    if not by_dtype or not soc or not any(by_dtype.values()) or unsourced(by_dtype, soc):
        return None
    sources = {name: soc["peak"][name] for name in by_dtype if name in soc["peak"]}
    # A sliver in another format, such as rotary angles in fp32, goes at the fastest peak: that can only lower an MFU.
    fastest = max(figure["value"] for figure in sources.values())
    seconds = sum(flops / (sources[name]["value"] if name in sources else fastest) for name, flops in by_dtype.items())
    return Ideal(seconds, sum(by_dtype.values()), sources)
