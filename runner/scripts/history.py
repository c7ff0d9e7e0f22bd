"""The stretches of a job's time, summed as the device gets through them. Its size does not grow with the job."""

from collections import Counter, deque
from copy import copy
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

from runner.results.records import Count, JobTime, Step, StepRecord, Timing, Warmup
from runner.results.steps import MOST_STEPS
from runner.results.sums import summed
from runner.scripts.clock import Mark, between, is_reached
from runner.scripts.segments import Kind, Knowledge, Piece, Segment

TIMED, MEASURING, WARMUP = "steps", "measuring", "warmup"
ESTIMATED_WITHIN = 0.01
MOST_WAITING = 500
STEPS_THAT_MAY_COMPILE = 2
"""The second step meets the optimizer's state, and often a second shape."""
STEPS_WITH_A_LEAD = 40
"""Later, the host's clock and the device's may have drifted apart."""
GOLDEN = (5**0.5 - 1) / 2

VARIES = (
    "The work of a step depends on values that only counting sees, so an estimate may miss by {:.1%}. "
    "Such steps have no FLOPs of their own, and the mean is an estimate."
)
ONLY_COUNTED = "The job was too short, so the times are of steps that were slowed by counting. Run more steps."


def is_among(number: int, share: float) -> bool:
    """That share of the steps, evenly and alike on all ranks. A fixed stride could fall in with a job's period."""
    return number * GOLDEN % 1 < share


@dataclass(slots=True)
class Stretch:
    """A step, or the time between two steps."""

    kind: str
    start: Mark
    end: Mark | None = None
    number: int | None = None
    """Of a step, from 1."""
    segments: list[Segment] = field(default_factory=list)
    fetches: list[tuple[Mark, Mark]] | None = field(default_factory=list)
    """None where they were not timed."""
    is_only_counted: bool = False
    """Whether it would have been timed, but for being counted."""
    has_compiled: bool = False


class Read(NamedTuple):
    """A step that the device has got through."""

    number: int
    kind: str
    seconds: float
    wait: float | None
    tokens: int
    padding: int
    pieces: list[Piece]
    is_only_counted: bool


@dataclass
class Sums:
    """Of some steps."""

    steps: int = 0
    seconds: float = 0.0
    flops: float = 0.0
    wait: float = 0.0
    steps_with_wait: int = 0
    tokens: int = 0
    padding: int = 0
    error: float = 0.0
    by_kind: dict[Kind, tuple[int, float]] = field(default_factory=dict)
    """How many segments, and their FLOPs."""
    kept: list[Step] = field(default_factory=list)
    share_kept: float = 1.0

    def add(self, step: Read, flops: list[float], error: float) -> None:
        total = sum(flops)
        self.steps, self.seconds, self.flops = self.steps + 1, self.seconds + step.seconds, self.flops + total
        self.tokens += step.tokens
        if step.wait is not None:
            self.wait, self.steps_with_wait = self.wait + step.wait, self.steps_with_wait + 1
        self.padding, self.error = self.padding + step.padding, max(self.error, error)
        for piece, amount in zip(step.pieces, flops, strict=True):
            if piece.kind:
                times, so_far = self.by_kind.get(piece.kind, (0, 0.0))
                self.by_kind[piece.kind] = times + 1, so_far + amount
        if self._keeps(step.number):
            is_estimated = any(piece.counted is None for piece in step.pieces)
            own = round(total) if error <= ESTIMATED_WITHIN else None
            self.kept.append(Step(step.seconds, own, step.tokens - step.padding or None, is_estimated, step.number))
        while len(self.kept) > MOST_STEPS:
            self.share_kept *= 0.8
            self.kept = [each for each in self.kept if self._keeps(each.number or 0)]

    def _keeps(self, number: int) -> bool:
        return is_among(number, self.share_kept)

    def mean_count(self) -> Count:
        """Each kind's counts are scaled to the FLOPs of its segments."""
        parts = []
        for kind, (times, flops) in self.by_kind.items():
            counted = sum(count.model for count in kind.counts)
            weight = flops / counted if counted else times / max(1, len(kind.counts))
            parts += [(count, weight / self.steps) for count in kind.counts]
        # A weight that one segment reads may be in the cache for the next, so no bytes are sure to be unavoidable.
        return replace(summed(parts), model=round(self.flops / self.steps), unavoidable_bytes=None)

    def copy(self) -> "Sums":
        return replace(self, by_kind=dict(self.by_kind), kept=list(self.kept))


class History:
    def __init__(self, most_timed: int | None) -> None:
        self.knowledge, self.most_timed = Knowledge(), most_timed
        self.timed, self.counted = Sums(), Sums()
        self.seconds: dict[str, float] = Counter()  # type: ignore[assignment]
        self.steps: Counter[str] = Counter()
        self.flops, self.steps_with_flops = 0.0, 0
        """Of all steps, timed or not."""
        self.operators = 0
        """About how many run in a step."""
        self.watched: dict[int, float | None] = {}
        """The FLOPs of the steps whose numbers the caller puts here."""
        self.unread: deque[Stretch] = deque()
        self._waiting: deque[Read] = deque()
        """Steps whose FLOPs a later count may settle."""
        self._recompiles, self._recompiling = 0, 0.0
        self._lead, self._leads = 0.0, list[float]()

    @property
    def usual_lead(self) -> float:
        """The seconds of work that are still queued on the device as a timed step begins."""
        return median(self._leads or [0.0])

    def catch_up(self) -> None:
        has_learnt = False
        while self.unread and (end := self.unread[0].end) and is_reached(end):
            stretch = self.unread.popleft()
            seconds = between(stretch.start, end)
            self.seconds[stretch.kind] += seconds
            if stretch.kind == TIMED and stretch.number and len(self._leads) < STEPS_WITH_A_LEAD:
                self._leads.append(self._lead)
            self._lead = max(0.0, self._lead + seconds - (end[0] - stretch.start[0]))
            if stretch.number is not None:
                self.steps[stretch.kind] += 1
                if stretch.has_compiled and stretch.kind == WARMUP and stretch.number > STEPS_THAT_MAY_COMPILE:
                    self._recompiles, self._recompiling = self._recompiles + 1, self._recompiling + seconds
                has_learnt = has_learnt or any(segment.count for segment in stretch.segments)
                if not self._settle(step := self._read(stretch, stretch.number, seconds), must_be_checked=True):
                    self._waiting.append(step)
        if has_learnt:
            self._waiting = deque(step for step in self._waiting if not self._settle(step, must_be_checked=True))
        while len(self._waiting) > MOST_WAITING:
            self._settle(self._waiting.popleft(), must_be_checked=False)

    def _read(self, stretch: Stretch, number: int, seconds: float) -> Read:
        read = [self.knowledge.read(segment) for segment in stretch.segments]
        pieces = [piece for piece, _, _ in read]
        for piece in pieces if stretch.kind != WARMUP else ():
            self.knowledge.review(piece)
        self.operators = sum(piece.kind.operators for piece in pieces if piece.kind)
        wait = None if stretch.fetches is None else min(seconds, sum(between(*fetch) for fetch in stretch.fetches))
        tokens, padding = sum(each[1] for each in read), sum(each[2] for each in read)
        return Read(number, stretch.kind, seconds, wait, tokens, padding, pieces, stretch.is_only_counted)

    def _settle(self, step: Read, *, must_be_checked: bool) -> bool:
        flops, error = [], 0.0
        for piece in step.pieces:
            if (estimate := piece.estimate()) is None or (must_be_checked and not estimate.is_checked):
                return False
            flops.append(estimate.flops)
            error += estimate.error
        total = sum(flops)
        self.flops, self.steps_with_flops = self.flops + total, self.steps_with_flops + 1
        if step.number in self.watched:
            self.watched[step.number] = total
        sums = self.timed if step.kind == TIMED else self.counted if step.is_only_counted else None
        if sums and sums.steps != self.most_timed:
            sums.add(step, flops, error / total if total else 0.0)
        return True

    def record(self, wall_seconds: float) -> StepRecord:
        """Of the job so far, as if it ended now."""
        ended = copy(self)
        ended.timed, ended.counted = self.timed.copy(), self.counted.copy()
        for step in self._waiting:
            ended._settle(step, must_be_checked=False)
        parts = {kind: seconds for kind, seconds in self.seconds.items() if seconds}
        wall_seconds = max(wall_seconds, sum(parts.values()))
        parts["other"] = wall_seconds - sum(parts.values())
        job = JobTime(wall_seconds, parts, self.steps.total())
        job.recompiles, job.recompile_seconds = self._recompiles, self._recompiling
        if not (sums := ended.timed if ended.timed.steps else ended.counted).steps:
            return StepRecord(job=job)
        count, steps = sums.mean_count(), sorted(sums.kept, key=lambda step: step.number or 0)
        count.notes += [VARIES.format(sums.error)] if sums.error > ESTIMATED_WITHIN else []
        count.notes += [ONLY_COUNTED] if sums is ended.counted else []
        job.flops = round(ended.flops + (job.steps - ended.steps_with_flops) * count.model)
        job.input_wait, job.estimate_error = sums.wait / max(1, sums.steps_with_wait), sums.error
        job.padding = sums.padding / sums.tokens if sums.tokens else None
        samples = [step.seconds for step in steps]
        timing = Timing(median(samples), samples, mean=sums.seconds / sums.steps, count=sums.steps)
        timing.warmup = Warmup(self.steps[WARMUP])
        tokens = round((sums.tokens - sums.padding) / sums.steps) or None
        return StepRecord(tokens=tokens, flops=count, seconds=timing, steps=steps, job=job)
