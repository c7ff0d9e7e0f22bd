"""The four ways to time a call. Each reaches the chip only through the device protocol."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from time import perf_counter

import torch

from runner.devices.base import Device
from runner.errors import RunError
from runner.profiles.events import Kernel
from runner.profiles.recording import record_kernels
from runner.timing.sampling import Agree
from runner.timing.turns import Take

Step = Callable[[], object]

ROW_ELEMENTS = 4096
PROFILER_ATTEMPTS = 4
GRAPH_SAMPLE_SECONDS = 1e-3
MOST_CALLS_IN_A_GRAPH = 100


def _nothing() -> None:
    return None


def wall_timer(steps: Sequence[Step], before: Step, after: Step) -> Take:
    """`before` runs off the clock, `after` on it."""

    def take(count: int) -> list[list[float]]:
        series: list[list[float]] = [[] for _ in steps]
        for _ in range(count):
            for step, samples in zip(steps, series, strict=True):
                before()
                started = perf_counter()
                step()
                after()
                samples.append(perf_counter() - started)
        return series

    return take


def operator_timer(device: Device, steps: Sequence[Step]) -> Take:
    return wall_timer(steps, device.synchronize, device.synchronize)


def wrapper_timer(device: Device, steps: Sequence[Step]) -> Take:
    # Each call starts on an empty queue: a full one would make the host wait for the device.
    return wall_timer(steps, device.synchronize, _nothing)


def restoring(timer: Callable[[Sequence[Step]], Take], steps: Sequence[Step], restores: Sequence[Step]) -> Take:
    """Each restore is timed as a step of its own, before the step that it serves, and its time is thrown away."""
    if not restores:
        return timer(steps)
    take = timer([call for pair in zip(restores, steps, strict=True) for call in pair])
    return lambda count: take(count)[1::2]


def graph_timer(device: Device, steps: Sequence[Step], *, in_lockstep: bool) -> Take:
    """A sample is the mean over about a millisecond of replays, so that launching and waiting vanish in it."""
    replays, calls = zip(*(_fill_a_sample(device, step, in_lockstep) for step in steps), strict=True)
    take = operator_timer(device, replays)
    return lambda count: [[s / n for s in samples] for samples, n in zip(take(count), calls, strict=True)]


def _fill_a_sample(device: Device, step: Step, in_lockstep: bool) -> tuple[Step, int]:
    def times_to_fill(work: Step) -> int:
        return 1 if in_lockstep else math.ceil(GRAPH_SAMPLE_SECONDS / min(operator_timer(device, [work])(3)[0]))

    replay = device.capture_graph(step)
    calls = min(times_to_fill(replay), MOST_CALLS_IN_A_GRAPH)
    if calls > 1:
        replay = device.capture_graph(partial(_repeat, step, calls))
    replays = times_to_fill(replay)
    return partial(_repeat, replay, replays), calls * replays


def _repeat(step: Step, times: int) -> None:
    for _ in range(times):
        step()


def keep_busy(device: Device, step: Step, seconds: float, agree: Agree = bool) -> int:
    """Gives the number of calls."""
    until, calls = perf_counter() + seconds, 0
    while not agree(perf_counter() >= until):
        step()
        calls += 1
    device.synchronize()
    return calls


class Flush:
    """Empties the last-level cache by reading twice its size.

    Writing would leave dirty lines, and the timed kernel would pay to write them back.
    """

    def __init__(self, device: Device, rows: torch.Tensor, reduce: Callable[..., object]) -> None:
        self._device = device
        self._read = partial(reduce, rows, 1, out=rows.new_empty(len(rows)))

    def run(self) -> None:
        self._read()
        # A small kernel is a few percent slower when queued behind another, which would depend on the host's speed.
        self._device.synchronize()

    @cached_property
    def kernel_names(self) -> list[str]:
        self.run()
        for _ in range(PROFILER_ATTEMPTS):
            if kernels := record_kernels(self._device, self.run):
                return [kernel.name for kernel in kernels]
        raise RunError("The profiler gives no kernel records on this device. Use benchmark.mode=graph or operator.")


class KernelTimers:
    """Holds the buffer that the cases of a run share."""

    def __init__(self, device: Device) -> None:
        self._device = device
        count = math.ceil(2 * device.cache_bytes / (ROW_ELEMENTS * torch.int32.itemsize))
        rows = torch.ones(count, ROW_ELEMENTS, dtype=torch.int32, device=device.torch_device)
        # The flush also marks where a call ends among the records. The second is for a case that runs the first.
        self._flushes = [Flush(device, rows, torch.amax), Flush(device, rows, torch.amin)]

    def __call__(self, steps: Sequence[Step]) -> Take:
        if not self._device.is_accelerator:
            return wall_timer(steps, self._flushes[0].run, _nothing)
        return partial(self._take, steps)

    def _take(self, steps: Sequence[Step], count: int) -> list[list[float]]:
        for attempt in range(PROFILER_ATTEMPTS):
            flush = self._flushes[attempt % 2]
            marker = flush.kernel_names
            kernels = record_kernels(self._device, partial(_between, flush.run, [*steps] * count))
            seconds = seconds_between(marker, kernels)
            if len(seconds) == count * len(steps):
                return [seconds[position :: len(steps)] for position in range(len(steps))]
        raise RunError(
            f"The profiler's records show {len(seconds)} calls where {count * len(steps)} were made. "
            "Another profiler may be attached. Use benchmark.mode=graph or operator."
        )


def _between(flush: Step, steps: Sequence[Step]) -> None:
    flush()
    for step in steps:
        step()
        flush()


def seconds_between(marker: list[str], kernels: Sequence[Kernel]) -> list[float]:
    """The summed time of the kernels between each two runs of the marker's kernels."""
    names = [kernel.name for kernel in kernels]
    sums: list[float] = []
    position = 0
    while position < len(kernels):
        if names[position : position + len(marker)] == marker:
            sums.append(0.0)
            position += len(marker)
            continue
        if sums:
            sums[-1] += kernels[position].seconds
        position += 1
    return sums[:-1]
