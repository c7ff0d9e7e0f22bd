"""An Ascend chip's rated clock, which torch_npu does not tell and the driver's `npu-smi` does."""

import re
import subprocess
from collections.abc import Iterator

SECONDS_TO_ANSWER = 10
# The number columns of `npu-smi info -m`. Which of them there are depends on the generation.
COLUMN = re.compile(r"(NPU|Slot|Chip Logic|Chip Phy|Chip)[ -]ID")
RATED_CLOCK = re.compile(r"Aicore Freq\(MHZ\) *: *(\d*)", re.IGNORECASE)


def rated_clock(logical_id: int) -> float | None:
    """Hertz. None without npu-smi, as in many containers."""
    for position, chip in enumerate(_chips(_ask("-m"))):
        # A 950 lists no logical number, so its place in the list stands in.
        if chip.get("Chip Logic", position) == logical_id:
            clocks = dict(enumerate(RATED_CLOCK.findall(_ask("-t", "common", "-i", str(chip["NPU"])))))
            return int(clocks.get(chip.get("Chip", 0)) or 0) * 1e6 or None
    return None


def _chips(mapping: str) -> Iterator[dict[str, int]]:
    """Each AI chip's numbers, by column. A card's controller has a dash in some."""
    columns = COLUMN.findall(mapping)
    for line in mapping.splitlines() if "NPU" in columns else ():
        cells = line.split()[: len(columns)]
        if len(cells) == len(columns) and all(map(str.isdecimal, cells)):
            yield dict(zip(columns, map(int, cells), strict=True))


def _ask(*arguments: str) -> str:
    try:
        command = ["npu-smi", "info", *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=SECONDS_TO_ANSWER
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
