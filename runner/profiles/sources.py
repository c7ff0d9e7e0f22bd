"""Which recordings a path holds, and the one way to read any of them."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import InvalidOperation
from pathlib import Path
from typing import Literal

from msgspec import ValidationError

from runner.errors import InputError
from runner.profiles import kineto
from runner.profiles.ascend.database import read_database
from runner.profiles.ascend.folder import KERNELS, OUTPUT, TRACE, read_beside, read_text
from runner.profiles.ascend.table import HEADER
from runner.profiles.attribution import Attribution
from runner.profiles.events import Kernel
from runner.profiles.json_events import EVENTS_BEGIN, blocks_of, require_an_end, require_readable_size
from runner.profiles.timeline import Timeline
from runner.profiles.walk import Progress, walk

Form = Literal["torch", "ascend_text", "ascend_database"]

MOST_LEVELS = 5
TOP_OF_A_TABLE = 1 << 14
ASCEND_EVENT = re.compile(rb'"ts"\s*:\s*"|torch_to_npu|Ascend Hardware')
WHAT_IS_READ = (
    "Give a trace of torch.profiler (.json or .json.gz), an Ascend profile (a folder *_ascend_pt, its database, "
    "kernel_details.csv or op_summary), or a folder of those."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """The recording of one process."""

    path: Path
    """Its file, or the folder of its files."""
    form: Form
    tables: tuple[Path, ...] = ()
    view: Path | None = None

    @property
    def files(self) -> list[Path]:
        return [*self.tables, *filter(None, [self.view])] or [self.path]


@contextmanager
def read_source(
    source: Source, progress: Progress = lambda share: None, marker: str | None = None, in_detail: bool = False
) -> Iterator[Timeline]:
    """`in_detail` keeps the calls of modules and the runtime's waits, where they were recorded."""
    with Timeline(marker) as timeline:
        try:
            if source.form == "torch":
                kineto.read(source.path, timeline, progress, in_detail)
            else:
                timeline.facts.kind = "npu"
                if source.form == "ascend_text":
                    read_text(list(source.tables), source.view, timeline, progress, in_detail)
                else:
                    read_database(source.path, timeline, progress, in_detail)
                read_beside(source.files[0].parent, timeline.facts)
        except (OverflowError, InvalidOperation, ValidationError) as error:
            raise InputError(f"{source.path} is damaged: an event has an invalid time or shape.") from error
        yield timeline


@dataclass
class Recorded:
    """A live recording, which is small enough to hold."""

    kernels: list[Kernel] = field(default_factory=list)
    """In order of start."""
    clock_hz: float | None = None
    """The highest that the chip reported."""
    attribution: Attribution | None = None
    """Where one is given, it sees the whole recording."""
    wants_memory: bool = False

    def read(self, source: Source, kind: str) -> None:
        try:
            with read_source(source, in_detail=self.attribution is not None) as timeline:
                if timeline.facts.kind == kind:
                    items = self.attribution.walk(timeline) if self.attribution else walk(timeline)
                    self.kernels += [item for item in items if isinstance(item, Kernel)]
                self.kernels.sort(key=lambda kernel: kernel.start)
                self.clock_hz = max(timeline.facts.clocks, default=None)
        except InputError as error:  # Older profilers write a range's name into JSON as it is, quotes and all.
            log.warning("The profile is left out. %s", error)


def find_sources(path: Path) -> list[Source]:
    """It reads only the top and the end of each file."""
    if not path.exists():
        raise InputError(f"{path} does not exist. {WHAT_IS_READ}")
    sources = list(_in_folder(path, MOST_LEVELS)) if path.is_dir() else [source_in(path) or _refuse(path)]
    if not sources:
        raise InputError(f"{path} holds no trace. {WHAT_IS_READ}")
    for file in (file for source in sources for file in source.files):
        require_readable_size(file, file.stat().st_size)
    for file in filter(None, (source.path if source.form == "torch" else source.view for source in sources)):
        require_an_end(file)
    return sources


def source_in(file: Path) -> Source | None:
    """By its content, whatever its name."""
    if not file.is_file():
        return None
    with blocks_of(file) as blocks:
        top = next(blocks, (b"", 0))[0]
    if top.startswith(b"SQLite format 3"):
        return Source(file, "ascend_database")
    if begin := EVENTS_BEGIN.match(top):
        if begin[1] is None and ASCEND_EVENT.search(top):
            return Source(file, "ascend_text", view=file)
        return Source(file, "torch") if begin[1] or b'"ph"' in top else None
    if HEADER.search(top[:TOP_OF_A_TABLE].decode(errors="replace")):
        return Source(file, "ascend_text", (file,))
    return None


def _refuse(file: Path) -> Source:
    fault = "is empty" if file.is_file() and not file.stat().st_size else "is not a trace"
    way_out = "Unpack it first. " if {".zip", ".tar", ".tgz"} & set(file.suffixes) else ""
    raise InputError(f"{file} {fault}. {way_out}{WHAT_IS_READ}")


def _in_folder(folder: Path, levels: int) -> Iterator[Source]:
    if (folder / OUTPUT).is_dir():
        folder = folder / OUTPUT
    if profile := _ascend_profile(folder):
        yield profile
        return
    found = False
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path, name = Path(entry.path), entry.name
        if name.startswith("."):
            continue
        if entry.is_dir() and levels > 1:
            for source in _in_folder(path, levels - 1):
                found = True
                yield source
        elif name.lower().endswith((".json", ".gz")):
            # What the profiler's own handler named must be a trace. Any other file may be anything.
            trace = source_in(path) or (_refuse(path) if ".pt.trace." in name else None)
            if trace and trace.form == "torch":
                yield trace
    if not found and (folder.name.endswith("_ascend_pt") or folder.name == OUTPUT):
        raise InputError(
            f"{folder} holds no kernel_details.csv and no database. "
            "Run torch_npu.profiler.profiler.analyse() on the profile, where CANN is installed."
        )


def _ascend_profile(folder: Path) -> Source | None:
    view = folder / TRACE if (folder / TRACE).is_file() else None
    tables: tuple[Path, ...] = (folder / KERNELS,) if (folder / KERNELS).is_file() else ()
    # msprof exports again under a later time, and cuts one export into slices.
    summaries = sorted(folder.glob("op_summary*.csv"))
    tables = tables or tuple(each for each in summaries if each.stem[-14:] == summaries[-1].stem[-14:])
    if tables:
        return Source(folder, "ascend_text", tables, view)
    if database := next(iter(sorted(folder.glob("ascend_pytorch_profiler*.db"))), None):
        return Source(database, "ascend_database")
    return Source(folder, "ascend_text", view=view) if view else None
