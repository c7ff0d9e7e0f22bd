"""An Ascend chip's rated clock, which torch_npu does not tell and the driver's `npu-smi` does."""

import math
import re
import subprocess
from dataclasses import replace

from runner.results.presets import Figure, Preset

SECONDS_TO_ANSWER = 10
# The columns of `npu-smi info -m` begin: NPU ID, Chip ID, Chip Logic ID.
MAPPING_ROW = re.compile(r"^\s*(\d+)\s+(\d+)\s+(\d+)\s", re.MULTILINE)
RATED_CLOCK = re.compile(r"Aicore Freq\(MHZ\)\s*:\s*([1-9]\d*)", re.IGNORECASE)


def rated_clock(logical_id: int) -> float | None:
    """Hertz. None without npu-smi, as in many containers."""
    for card, chip, logical in MAPPING_ROW.findall(_ask("-m")):
        if int(logical) == logical_id:
            clocks = RATED_CLOCK.findall(_ask("-t", "common", "-i", card))
            return int(clocks[int(chip)]) * 1e6 if int(chip) < len(clocks) else None
    return None


def at_clock(soc: Preset, hertz: float | None) -> Preset:
    """The preset with those peaks that follow from its clock worked out again for the chip's own."""
    cubes, listed = soc.cores.get("cube"), soc.clock
    if not (hertz and cubes and listed) or hertz == listed.value:
        return soc
    source = f"the {hertz / 1e6:.0f} MHz that npu-smi reports"
    peak = dict(soc.peak)
    for dtype, figure in soc.peak.items():
        per_cycle = figure.value / (cubes.value * listed.value)
        # A cube does a power of two of operations a cycle. Any other figure is a nominal one.
        if math.log2(per_cycle).is_integer():
            peak[dtype] = Figure(per_cycle * cubes.value * hertz, f"{figure.source}, scaled to {source}")
    return replace(soc, clock=Figure(hertz, source), peak=peak)


def _ask(*arguments: str) -> str:
    try:
        command = ["npu-smi", "info", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_TO_ANSWER).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
