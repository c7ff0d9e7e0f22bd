"""Time callables on a device: warm up, sample, and say how it was done."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import median

from runner.devices.base import Device
from runner.results.records import Timing
from runner.timing import modes
from runner.timing.modes import Step
from runner.timing.recompiles import forbid_compiling, forbid_giving_up
from runner.timing.sampling import Sampler, median_interval
from runner.timing.turns import Take

HOST_EQUIVALENTS = {
    "kernel": "wall time of a call after a cache flush: a CPU runs its kernels inside the call",
    "wrapper": "wall time of a call: a CPU launches nothing, and returns when the work is done",
}
ONE_REPLAY = "wall time of one replay, its launch included: the step writes to its inputs, which are restored between"


class Timer:
    """`mode` is kernel, operator, wrapper or graph. In kernel mode it holds a buffer, so keep it for many cases."""

    def __init__(self, device: Device, mode: str = "operator") -> None:
        self.device, self.mode = device, mode
        self._by_clock = partial(modes.wrapper_timer if mode == "wrapper" else modes.operator_timer, device)
        self._timer = modes.KernelTimers(device) if mode == "kernel" else self._by_clock

    def time(
        self, *steps: Step, sampler: Sampler | None = None, restores: Sequence[Step] = (), calls_made: int = 0
    ) -> list[Timing]:
        """The steps are called in turn. Each of `restores` runs before its step, off the clock."""
        device, mode = self.device, self.mode
        sampler = sampler or Sampler(device.model_budget)
        started = sampler.now()
        with forbid_giving_up():
            take = self._take(steps, restores, in_lockstep=sampler.agree is not None)
            # The profiler is slow to start, so an accelerator's kernels are warmed up by the clock.
            is_profiled = mode == "kernel" and device.is_accelerator
            warming = modes.restoring(self._by_clock, steps, restores) if is_profiled else take
            warmup = sampler.warm_up(warming, calls_made)
        with forbid_compiling():
            series, stopped = sampler.sample(take, len(steps))
        how = Timing(mode=mode, stopped=stopped, warmup=warmup, spent=sampler.now() - started)
        if sampler.turns:
            how.meeting, how.turns = sampler.turns.meeting, sampler.turns.lengths
        if mode == "graph" and restores:
            how.equivalent = ONE_REPLAY
        elif not device.is_accelerator:
            how.equivalent = HOST_EQUIVALENTS.get(mode)
        return [replace(how, median=median(each), samples=each, interval=median_interval(each)) for each in series]

    def _take(self, steps: Sequence[Step], restores: Sequence[Step], *, in_lockstep: bool) -> Take:
        if self.mode != "graph":
            return modes.restoring(self._timer, steps, restores)
        if not restores:
            return modes.graph_timer(self.device, steps, in_lockstep=in_lockstep)
        replays = []
        for step, restore in zip(steps, restores, strict=True):
            restore()
            replays.append(self.device.capture_graph(step))
        return modes.restoring(self._timer, replays, restores)
