"""`workload=trace`: what a profiler recorded of a job, on any machine."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from runner.errors import InputError
from runner.pipeline import Case, Facts, Run, Stage
from runner.pipeline.stage import MISSING
from runner.undo import UndoLog
from runner.workloads.recipe import Recipe

if TYPE_CHECKING:
    from runner.workloads.instance import Instance

BAR_WIDTH = 30
SECONDS_BETWEEN_BARS = 0.2
ENDINGS = re.compile(r"(\.pt\.trace)?(\.json)?(\.gz)?$")


class Recording(Recipe):
    def build(self, device: str, undo: UndoLog) -> Instance:
        raise InputError("A trace cannot be run again, so no later stage can work on it. Use pipeline=[workload].")

    def describe(self) -> dict[str, Any]:
        return {"kind": "trace"}


@dataclass
class TraceWorkload(Stage):
    may_compile: ClassVar[bool] = False

    path: str = MISSING
    """A trace of torch.profiler, an Ascend profile, or a folder of those for many ranks."""
    marker: str | None = None
    """The steps are the ranges whose names begin with this. By default, the profiler's or the optimizer's."""

    def warm_up(self) -> None:
        import_module("runner.traces.job")

    def run(self, run: Run, folder: Path) -> Facts:
        from runner.profiles.sources import find_sources
        from runner.traces.chips import chip_of
        from runner.traces.job import read_traces

        if run.settings.dtype.explicit or run.settings.distributed.strategy != "none" or run.part.repeat:
            raise InputError(
                "A trace records its own dtypes, ranks and times. Leave out dtype, distributed and repeats."
            )
        path = Path(self.path).expanduser()
        sources = find_sources(path)
        # A formula that computes on meta makes torch import Dynamo.
        with run.importing("what the formulas need of torch"):
            traced = read_traces(sources, self.marker, progress_bar(run.progress))
        record = traced.record
        clock = record.profile.clock_hz if record.profile else None
        chip = chip_of(traced.device, clock, run.settings.soc, run.settings.presets)
        if chip.note and record.flops:
            record.notes.append(chip.note)
        run.recorded_on, run.chip = chip.device, chip.preset
        run.add_cases([Case(ENDINGS.sub("", path.resolve().name) or "trace", Recording(), record=record)])
        return {"cases": 1, "files": [str(file) for source in sources for file in source.files]}


def progress_bar(show: Callable[[str], None]) -> Callable[[float], None]:
    shown_at = 0.0

    def update(share: float) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= SECONDS_BETWEEN_BARS:
            shown_at = time.monotonic()
            show(f"[{'#' * round(share * BAR_WIDTH):-<{BAR_WIDTH}}] {share:.0%}")

    return update
