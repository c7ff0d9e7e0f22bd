"""The time of a step: the host ahead of the device, collectives beside compute, and a pipeline's bubble."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from math import inf
from typing import NamedTuple

from runner.predict.chip import Chip
from runner.predict.job import Job
from runner.predict.kernels import Attention, Collective, Kernel, MemoryBound
from runner.predict.segments import Segment
from runner.predict.sharded import Sharded, update_kernels
from runner.predict.stages import Stage
from runner.predict.traced import Traced

CONTENTION = 0.1
"""The seconds that compute loses for each second of a collective beside it, which takes cores and bandwidth."""


def kind_of(kernel: Kernel | Collective) -> str:
    """As a profile's `split` names it."""
    if isinstance(kernel, Collective):
        return "communication"
    return "other" if isinstance(kernel, MemoryBound) else "attention" if isinstance(kernel, Attention) else "matmul"


class Split(dict[str, float]):
    """Seconds by kind."""

    def __missing__(self, kind: str) -> float:
        return 0.0

    def add(self, other: Mapping[str, float], times: float = 1) -> None:
        for kind, seconds in other.items():
            self[kind] += seconds * times

    def total(self) -> float:
        return sum(self.values())


class Priced(NamedTuple):
    """A segment. Each pair says how long after the host's and the device's start that one of them ends, at least."""

    host_ends: tuple[float, float]
    device_ends: tuple[float, float]
    split: Split
    accumulating: float
    """For adding its gradients to earlier ones."""


@dataclass
class Time:
    seconds: float = 0.0
    split: Split = field(default_factory=Split)
    """It sums to `seconds`."""

    def add(self, other: "Time", times: float = 1) -> None:
        self.seconds += other.seconds * times
        self.split.add(other.split, times)


class Prices:
    """Of one trace on one chip. They serve every layout that shares the trace."""

    def __init__(self, chip: Chip, job: Job) -> None:
        self.chip, self._job = chip, job
        self.kernel, self.collective = cache(chip.seconds), cache(chip.collective_seconds)
        self.segment, self._host = cache(self._segment), cache(chip.host_seconds)
        self.busy = cache(self._busy)

    def _busy(self, traced: Traced) -> float:
        return sum(self.segment(place.segment).split.total() for place in traced.places)

    def host(self, name: str, launches: bool = True) -> float:
        return self._host(name, "graph" if self._job.graphed else "eager", launches=launches)

    def moving(self, size: int, operator: str) -> float:
        return self.kernel(MemoryBound("concat", size, size // 4, operator)) if size else 0.0

    def _segment(self, segment: Segment) -> Priced:
        split, is_graphed = Split(), self._job.graphed
        is_region = self._job.compiled and not is_graphed and any(call.host == "compiled" for call in segment.calls)
        costs = [(self._host("region", "compiled"), 0.0, False)] * is_region
        for call in segment.calls:
            device = 0.0
            for kernel in call.kernels:
                device += (
                    seconds := self.collective(kernel) if isinstance(kernel, Collective) else self.kernel(kernel)
                )
                split[kind_of(kernel)] += seconds
            if call.name and (call.host or device):
                host = self._host(call.name, "graph" if is_graphed else call.host or "compiled", launches=device > 0)
                costs.append((host, device, call.waits and not is_graphed))
        wait = self.host("synchronize")
        from_host, from_device = _run(costs, 0, -inf, wait), _run(costs, -inf, 0, wait)
        adds = [MemoryBound("pointwise", 3 * size, size // 2, "add") for size in segment.gradients]
        ends = zip(from_host, from_device, strict=True)
        return Priced(next(ends), next(ends), split, sum(map(self.kernel, adds)))


def _run(costs: list[tuple[float, float, bool]], host: float, device: float, wait: float) -> tuple[float, float]:
    for calling, running, waits in costs:
        host += calling
        if running:
            device = max(device, host) + running
        if waits:
            host = max(host, device) + wait
    return host, device


class Timeline:
    """The clocks of one rank: its host, its compute stream, and the stream of FSDP2's or DDP's collectives."""

    def __init__(self, prices: Prices, job: Job) -> None:
        self._prices, self._job = prices, job
        self.host = self.device = self.link = 0.0
        self._split = Split()

    def taken(self, since: float) -> Time:
        """Until now. What no kernel or wait explains is time in which the device waits for the host."""
        seconds, split, self._split = self.device - since, self._split, Split()
        split["idle"] = max(0.0, seconds - split.total())
        return Time(seconds, split)

    def compute(self, seconds: float, kind: str = "other") -> None:
        if seconds:
            self.device = max(self.device, self.host) + seconds
            self._split[kind] += seconds

    def _send(self, collectives: list[Collective], after: float) -> float:
        """Gives the time at which they end."""
        if not (seconds := sum(map(self._prices.collective, collectives))):
            return after
        self.link = max(self.link, after, self.host) + seconds
        self.compute(CONTENTION * seconds, "communication")
        return self.link

    def wait_until(self, moment: float) -> None:
        self.compute(max(0.0, moment - max(self.device, self.host)), "communication")

    def _gather(self, unit: Sharded, after: float) -> float:
        return self._send(unit.gathers, after)

    def _unshard(self, unit: Sharded, arrival: float) -> None:
        self.wait_until(arrival)
        self.compute(self._prices.moving(2 * unit.gathered, "split_with_sizes_copy"))

    def _reduce(self, unit: Sharded, *, is_last: bool) -> None:
        if unit.reduced:
            self.compute(self._prices.moving(unit.reduced + (unit.made or unit.reduced), "_chunk_cat"))
            self._send([*unit.scatters, *unit.all_reduces * is_last], self.device)

    def micro_batch(self, stage: Stage, *, is_first: bool, is_last: bool) -> Time:
        prices, job, began = self._prices, self._job, self.device
        reduces = is_last or not (job.keeps_gathered or job.ddp)

        def gathers(segment: Segment) -> bool:
            return not job.keeps_gathered or (is_first and segment.phase == "forward")

        if stage.root.gathered and (is_first or not job.keeps_gathered):
            self._unshard(stage.root, self._gather(stage.root, self.device))
        upcoming = [unit for segment, unit, opens, _ in stage.turns if unit and opens and gathers(segment)][::-1]
        arrival, fsdp = self._gather(upcoming[-1], self.device) if upcoming else 0.0, prices.host("fsdp")
        for segment, unit, opens, closes in stage.turns:
            if unit and opens:
                self.host += fsdp * (unit.gathered > 0)
                if gathers(segment):
                    self._unshard(upcoming.pop(), arrival)
                    arrival = self._gather(upcoming[-1], self.device) if upcoming else 0.0
            priced = prices.segment(segment)
            self.host, self.device = (
                max(self.host + priced.host_ends[0], self.device + priced.host_ends[1]),
                max(self.host + priced.device_ends[0], self.device + priced.device_ends[1]),
            )
            self._split.add(priced.split)
            if not is_first and not (reduces and (unit or stage.root).made):
                self.compute(priced.accumulating)
            if unit and closes and reduces and segment.phase == "backward":
                self._reduce(unit, is_last=is_last)
        if reduces:
            self._reduce(stage.root, is_last=is_last)
            self.wait_until(self.link)
        self.device = max(self.device, self.host)
        return self.taken(began)

    def update(self, stage: Stage, traced: Traced) -> Time:
        began = self.device
        kernels = update_kernels(stage.counted, traced)
        self.host += stage.total("trained") * self._prices.host("optimizer_weight", launches=False)
        for kernel, count in kernels.items():
            self.host += count * self._prices.host(kernel.operator)
            self.compute(count * self._prices.kernel(kernel))
        return self.taken(began)


def step_time(stages: list[tuple[Stage, int]], traced: Traced, job: Job, prices: Prices, micro_batches: int) -> Time:
    """The busiest stage sets the pace, and waits while the others fill and drain the pipeline."""
    timed = [(*_stage_time(stage, traced, job, prices, micro_batches), count) for stage, count in stages]
    step, usual, _ = max(timed, key=lambda each: each[0].seconds)
    if (depth := job.layout.pipeline) > 1:
        others = sum(seconds * count for _, seconds, count in timed) - usual
        send = prices.collective(Collective("send", traced.boundary_bytes, 2, job.layout.ranks // depth))
        # While the pipeline fills and drains, nothing hides the sends.
        hops = (1 + traced.needs_gradients) * (depth - 1)
        for kind, seconds in (("pipeline_bubble", others / job.virtual_stages), ("communication", hops * send)):
            step.add(Time(seconds, Split({kind: seconds})))
    return step


def _stage_time(stage: Stage, traced: Traced, job: Job, prices: Prices, micro_batches: int) -> tuple[Time, float]:
    """Its step, and the seconds of a usual micro-batch."""
    timeline = Timeline(prices, job)
    timeline.host = prices.chip.host_seconds("region", "graph") if job.graphed else prices.chip.start_seconds
    step = timeline.micro_batch(stage, is_first=True, is_last=micro_batches == 1)
    usual = step.seconds
    if micro_batches > 2:
        step.add(middle := timeline.micro_batch(stage, is_first=False, is_last=False), micro_batches - 2)
        usual = middle.seconds
    if micro_batches > 1:
        step.add(timeline.micro_batch(stage, is_first=False, is_last=True))
    if traced.adds_optimizer:
        step.add(timeline.update(stage, traced))
    return step, usual
