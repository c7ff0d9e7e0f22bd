"""One pass over the recording of one process."""

from contextlib import closing
from dataclasses import dataclass
from math import inf

from runner import units
from runner.errors import InputError
from runner.profiles.attribution import Attribution
from runner.profiles.breakdown import Breakdown
from runner.profiles.events import HostEvent, Kernel
from runner.profiles.sources import Source, read_source
from runner.profiles.spill import Spill
from runner.profiles.split import PART_NUMBERS
from runner.profiles.timeline import Facts, Timeline
from runner.profiles.walk import Progress, walk
from runner.results.records import Step
from runner.traces.calls import MATRIX_KINDS, Call, Calls
from runner.traces.steps import ROWS_AT_ONCE, DeviceTime, Steps, numbers_of
from runner.traces.sums import Sums

SHARE_OF_PARSING = 0.6
MATRIX_PARTS = {PART_NUMBERS[kind] for kind in MATRIX_KINDS}
LONGEST_NAME = 80
THINNED = "Events were removed from the trace, so its FLOPs are too low and its idle time is too high."
UNTOLD_FORMAT = "The profile names no dtype for some work, so it is taken to be bf16."


class NoStepError(InputError):
    """A profiler that stops as a cycle of its schedule begins writes such a recording."""


@dataclass
class Process:
    source: Source
    facts: Facts
    devices: list[int]
    marked_by: str | None
    """What the names of the ranges that mark its steps begin with."""
    steps: list[Step]
    breakdown: Breakdown
    attribution: Attribution
    sums: Sums
    notes: dict[str, None]
    has_operators: bool


def read_process(source: Source, marker: str | None, progress: Progress) -> Process:
    with (
        read_source(source, lambda share: progress(share * SHARE_OF_PARSING), marker, in_detail=True) as timeline,
        closing(Spill(3)) as spill,
    ):
        if not timeline.has_kernels and (timeline.facts.kind != "cpu" or not timeline.hosts.rows):
            raise NoStepError(f"{source.path} holds no kernel. Record again, with the device among the activities.")
        reader = Reader(timeline, Steps(timeline, marker), DeviceTime(spill))
        with reader.attribution.memory.reading(timeline):
            reader.read(lambda share: progress(SHARE_OF_PARSING + share * (1 - SHARE_OF_PARSING)))
        return reader.process(source)


class Reader:
    def __init__(self, timeline: Timeline, steps: Steps, time: DeviceTime) -> None:
        self.timeline, self.steps, self.time = timeline, steps, time
        self.breakdown, self.calls = Breakdown(), Calls(timeline.facts, self._count)
        self.attribution = Attribution(timeline.facts.kind)
        self.sums, self.unlaunched = Sums(), Sums()
        self.unlinked = Sums()
        """What is uncounted unless a call with no kernel stands for it."""
        self.notes: dict[str, None] = {}

    def read(self, progress: Progress) -> None:
        see, calls, waiting, span = self.calls.event, self.calls, self.time.waiting, self.steps.at(-inf)
        outside, attribution = Breakdown(), self.attribution
        for item in walk(self.timeline, progress):
            if type(item) is HostEvent:
                see(item)
                attribution.event(item)
                continue
            assert type(item) is Kernel
            if not span.start <= item.launched < span.end:
                span = self.steps.at(item.launched)
            is_in_step = span.name is not None
            attribution.kernel(item, is_in_step)
            part = (self.breakdown if is_in_step else outside).add(item)
            waiting.extend((item.start, item.seconds, part))
            if len(waiting) >= 3 * ROWS_AT_ONCE:
                self.time.flush()
            span.last_kernel = max(span.last_kernel, item.start + item.seconds)
            if is_matrix := part in MATRIX_PARTS:
                span.first_matmul = min(span.first_matmul, item.start)
                span.has_a_pass |= not item.launcher or item.launcher.phase != "optimizer"
            if (name := calls.kernel(item, is_matrix)) and is_in_step:
                (self.sums if item.launcher else self.unlinked).uncounted[units.clipped(name, LONGEST_NAME)] += 1
        calls.close()

    def _count(self, call: Call) -> None:
        if (span := self.steps.at(call.start)).name is None or not call.work.flops:
            return
        if not call.dtype:
            self.notes[UNTOLD_FORMAT] = None
        flops = call.work.flops if call.phase != "recompute" else 0
        if call.launched:
            self.sums.add(call, call.dtype or "bf16")
            span.flops += flops
        else:
            self.unlaunched.add(call, call.dtype or "bf16")
            span.unlaunched_flops += flops

    def process(self, source: Source) -> Process:
        spans, facts = [span for span in self.steps.on_device() if span.end > span.start], self.timeline.facts
        if not spans:
            raise NoStepError(f"No step of {source.path} ran a kernel. Record again, around at least one whole step.")
        self.breakdown.parts = self.time.parts_within(spans)
        # A call with no kernel ran on the host or was only captured, unless the profiler lost the launch.
        all_ran = self.calls.lost_launches and bool(self.unlaunched.amounts) and not facts.has_kernel_shapes
        self.sums.update(self.unlaunched if all_ran else self.unlinked)
        if facts.lacks_events:
            self.notes[THINNED] = None
            self.sums.uncounted["(missing events)"] = len(spans)
        self.sums.assumptions |= dict.fromkeys(self.calls.assumptions)
        steps = [
            Step(span.end - span.start, span.flops + span.unlaunched_flops * all_ran, number=number)
            for span, number in zip(spans, numbers_of(spans), strict=True)
        ]
        devices, has_operators = self.timeline.devices, self.timeline.hosts.rows > 0
        return Process(
            source,
            facts,
            devices,
            self.steps.marked_by,
            steps,
            self.breakdown,
            self.attribution,
            self.sums,
            self.notes,
            has_operators,
        )
