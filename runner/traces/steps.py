"""Where a trace's steps begin and end: on the host by its ranges, and on the device by the kernels that they launch."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from runner.errors import InputError
from runner.profiles.spill import Spill, windows
from runner.profiles.split import covered_until, seconds_by_part
from runner.profiles.timeline import OPTIMIZER_STEP, PROFILER_STEP, Mark, Timeline

ONE_STEP = "The trace marks no steps, so all of it is one step. Call the profiler's step(), or give workload.marker."
ROWS_AT_ONCE = 1 << 17


@dataclass(slots=True)
class Span:
    """A stretch of the host's time: a step, or what lies between two. Times are a walk's seconds."""

    start: float
    end: float
    name: str | None = None
    """None between steps."""
    last_kernel: float = -inf
    """When the last of the kernels that it launched ended."""
    first_matmul: float = inf
    flops: int = 0
    unlaunched_flops: int = 0
    """Of the calls that no kernel is known to have come from."""
    has_a_pass: bool = False
    """Whether it ran matrix work outside an optimizer."""


class Steps:
    def __init__(self, timeline: Timeline, marker: str | None) -> None:
        self.marked_by, marks = _marks(timeline, marker)
        self.spans: list[Span] = []
        reached = -inf
        for start, end, name in marks:
            began, ended = (float(time - timeline.origin) / 1e9 for time in (start, end))
            self.spans += [Span(reached, began), Span(began, ended, name)]
            reached = ended
        self.spans.append(Span(reached, inf))
        self._starts = [span.start for span in self.spans]

    def at(self, time: float) -> Span:
        return self.spans[bisect_right(self._starts, time) - 1]

    def on_device(self) -> Iterator[Span]:
        """Each step that ran a kernel. The host runs ahead, so a step lasts till its last kernel ends."""
        reached, held = -inf, None
        for span in self.spans:
            if span.name is not None and span.last_kernel > -inf:
                # Earlier work that is still queued is not this step's.
                start = max(min(max(span.start, reached), span.first_matmul), held.end if held else -inf)
                span.start, span.end = start, max(span.end, span.last_kernel, start)
                # Of several optimizers, the later ones step right after the first.
                if held and self.marked_by == OPTIMIZER_STEP and not span.has_a_pass and held.has_a_pass:
                    held.end, held.flops = span.end, held.flops + span.flops
                    held.unlaunched_flops += span.unlaunched_flops
                else:
                    yield from filter(None, [held])
                    held = span
            reached = max(reached, span.last_kernel)
        yield from filter(None, [held])


def numbers_of(steps: list[Span]) -> Sequence[int]:
    """The profiler's own, which ranks share, or else their places."""
    told = [(step.name or "").removeprefix(PROFILER_STEP) for step in steps]
    is_numbered = all(map(str.isdecimal, told)) and len(set(told)) == len(told)
    return list(map(int, told)) if is_numbered else range(len(steps))


def _marks(timeline: Timeline, marker: str | None) -> tuple[str | None, list[Mark]]:
    first = min(timeline.first_host, timeline.first_kernel)
    for prefix in [marker] if marker else [PROFILER_STEP, OPTIMIZER_STEP]:
        marks: list[Mark] = []
        for mark in sorted(timeline.marks, key=lambda mark: (mark.start, -mark.end)):
            if mark.name.startswith(prefix) and not (marks and mark.end <= marks[-1].end):
                # An optimizer's step ends the step that began where the one before it ended.
                reached = marks[-1].end if marks else first
                start = reached if prefix == OPTIMIZER_STEP else max(mark.start, reached) if marks else mark.start
                marks.append(mark._replace(start=start))
        if marks:
            return prefix, marks
    if marker:
        raise InputError(f"The trace has no range whose name begins with '{marker}'. Check workload.marker.")
    start = timeline.first_host if timeline.hosts.rows else first
    return None, [Mark(start, max(timeline.last_host, timeline.last_kernel) + 1, "")]


class DeviceTime:
    """Every kernel's time and part, kept till the steps' times on the device are known."""

    def __init__(self, spill: Spill) -> None:
        self._spill, self.waiting = spill, array("d")
        """The start, seconds and part of each kernel, one after another. Flush it now and then."""

    def flush(self) -> None:
        start, seconds, part = np.array(self.waiting).reshape(-1, 3).T
        self._spill.add(np.column_stack([start * 1e9, (start + seconds) * 1e9, part]).round().astype(np.int64))
        del self.waiting[:]

    def parts_within(self, steps: list[Span]) -> Counter[str]:
        self.flush()
        starts, ends = np.array([(step.start, step.end) for step in steps]).T
        parts: Counter[str] = Counter()
        running = np.empty((0, 3), np.int64)
        for low, high in windows(self._spill):
            rows = np.vstack([running, self._spill.between(low, high)])
            running = rows[rows[:, 1] > high]
            # The time between steps is cut out.
            began, ended = (covered_until(starts, ends, np.clip(rows[:, side], low, high) / 1e9) for side in (0, 1))
            parts.update(seconds_by_part(began, ended, rows[:, 2]))
        return parts
