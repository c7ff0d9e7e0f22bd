"""kernel_details.csv, and msprof's op_summary, which has the same columns under other names."""

import csv
import os
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from runner.errors import InputError
from runner.profiles.ascend.labels import NOTHING, kernel_label, kernel_name
from runner.profiles.events import Transfer
from runner.profiles.json_events import cut_short, last_bytes, require_readable_size
from runner.profiles.spill import ROWS_A_WINDOW
from runner.profiles.timeline import PROFILER_STEP, KernelRow, Mark, Timeline
from runner.profiles.walk import Progress

HEADER = re.compile(r"duration ?\(us\)", re.IGNORECASE)
MOST_LINES_BEFORE_THE_HEADER = 20
NEEDED = ("name", "start time(us)", "duration(us)")
OF_A_LABEL = (
    *("type", "accelerator core", "input shapes", "input data types", "input formats"),
    *("output shapes", "output formats", "hf32 eligible"),
)
OP_SUMMARY_NAMES = {
    "op name": "name",
    "op type": "type",
    "task type": "accelerator core",
    "task start time(us)": "start time(us)",
    "task duration(us)": "duration(us)",
}
AS_WRITTEN = "Give the file as the profiler wrote it, not as a spreadsheet saved it."


def nanoseconds(microseconds: str | float) -> int:
    """Times count from 1970, which leaves a float no digits for fractions of a microsecond."""
    return int(Decimal(str(microseconds)) * 1000)


def read_table(path: Path, timeline: Timeline, transfers: Mapping[int, Transfer], progress: Progress) -> list[Mark]:
    """`transfers` are by a kernel's start. It gives the span of each step that the rows name."""

    @lru_cache(maxsize=1 << 14)
    def number_of(name: str, cells: tuple[str, ...], transfer: Transfer | None) -> int:
        label = kernel_label(name, *cells, transfer=transfer)
        timeline.facts.has_kernel_shapes |= label.task is not None
        return timeline.number_of(label)

    kernels: list[KernelRow] = []
    steps: dict[str, tuple[int, int]] = {}
    for line, (name, began, took, step, device, *cells) in _rows(path, progress):
        # A task that never ran has N/A for its times.
        if began in NOTHING or took in NOTHING:
            continue
        try:
            start, length = nanoseconds(began), nanoseconds(took)
        except (InvalidOperation, ValueError, OverflowError):
            raise InputError(f"{path}, line {line}: '{began}' or '{took}' is not a number. {AS_WRITTEN}") from None
        if "e" in began.lower() or length < 0:
            raise InputError(f"{path}, line {line}: the times '{began}' and '{took}' are not valid. {AS_WRITTEN}")
        label = number_of(kernel_name(name), tuple(cells), transfers.get(start))
        kernels.append((start, start, start + length, label, int(device) if device.isdecimal() else 0))
        if step not in NOTHING:
            first, last = steps.get(step, (start, start))
            steps[step] = min(first, start), max(last, start + length)
        if len(kernels) == ROWS_A_WINDOW:
            timeline.add_kernels(kernels)
            kernels.clear()
    timeline.add_kernels(kernels)
    return sorted(Mark(*span, PROFILER_STEP + step) for step, span in steps.items())


def _rows(path: Path, progress: Progress) -> Iterator[tuple[int, list[str]]]:
    require_readable_size(path, size := path.stat().st_size)
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        top = enumerate(islice(file, MOST_LINES_BEFORE_THE_HEADER))
        skipped, header = next(((number, line) for number, line in top if HEADER.search(line)), (0, ""))
        rows = csv.reader(chain([header], file), delimiter=max(",;\t", key=header.count), skipinitialspace=True)
        try:
            names = [OP_SUMMARY_NAMES.get(name := cell.strip().lower(), name) for cell in next(rows, [])]
            if missing := [name for name in NEEDED if name not in names]:
                raise InputError(
                    f"{path} has no column '{missing[0]}', so it is not a kernel_details.csv or op_summary."
                )
            places = [
                names.index(name) if name in names else -1 for name in (*NEEDED, "step id", "device_id", *OF_A_LABEL)
            ]
            ends_whole = last_bytes(path).endswith((b"\n", b"\r"))
            for row in filter(any, rows):
                if len(row) <= max(places) or (len(row) < len(names) and not ends_whole):
                    raise cut_short(path)
                row.append("")
                yield skipped + rows.line_num, [row[place].strip() for place in places]
                if not rows.line_num % ROWS_A_WINDOW:
                    progress(os.lseek(file.fileno(), 0, os.SEEK_CUR) / size)
        except csv.Error as error:
            raise InputError(f"{path}, line {skipped + rows.line_num}: {error}. {AS_WRITTEN}") from error
