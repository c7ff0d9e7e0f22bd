"""What the files of one Ascend profile tell together."""

import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import msgspec

from runner.profiles.ascend.table import read_table
from runner.profiles.ascend.view import read_view
from runner.profiles.timeline import PROFILER_STEP, Facts, Timeline
from runner.profiles.walk import Progress

OUTPUT = "ASCEND_PROFILER_OUTPUT"
KERNELS, TRACE = "kernel_details.csv", "trace_view.json"


class Chip(msgspec.Struct):
    ai_core_num: int
    aic_frequency: float


class DeviceInfo(msgspec.Struct):
    DeviceInfo: list[Chip]


def read_text(tables: list[Path], view: Path | None, timeline: Timeline, progress: Progress, in_detail: bool) -> None:
    """The tables' kernels have shapes, so the view's are taken only where there is no table."""
    parts = len(tables) + bool(view)
    transfers = {}
    if view:
        transfers = read_view(
            view, timeline, lambda share: progress(share / parts), with_kernels=not tables, in_detail=in_detail
        )
    has_steps = any(mark.name.startswith(PROFILER_STEP) for mark in timeline.marks)
    for done, table in enumerate(tables, bool(view)):
        steps = read_table(table, timeline, transfers, lambda share: progress((done + share) / parts))  # noqa: B023
        if not has_steps:
            # The wait for a step's first kernel belongs to some step too.
            timeline.marks += [step._replace(end=after.start) for step, after in pairwise(steps)] + steps[-1:]


def read_beside(output: Path, facts: Facts) -> None:
    """The rank and the chip, from the files around the folder of a profile's output."""
    top = output.parent if output.name in (OUTPUT, "mindstudio_profiler_output") else output
    for info in top.glob("profiler_info_*.json"):
        if rank := re.search(r"_(\d+)\.json", info.name):
            facts.rank = int(rank[1])
    for info in [*top.glob("PROF_*/device_*/info.json.*[0-9]"), *top.glob("device_*/info.json.*[0-9]")][:1]:
        with suppress(msgspec.DecodeError, IndexError):
            chip = msgspec.json.decode(info.read_bytes(), type=DeviceInfo, strict=False).DeviceInfo[0]
            facts.cube_cores = chip.ai_core_num
            if not facts.clocks and chip.aic_frequency > 0:
                facts.clocks[chip.aic_frequency * 1e6] = 1
