"""The profile of a job: one or two of its steps, at the same numbers on every rank."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

from runner.devices.base import Device
from runner.garbage import collections_paused
from runner.results.records import MemoryPicture, Profile, StepRecord
from runner.torch_private import taps

if TYPE_CHECKING:
    from runner.profiles.attribution import Attribution
    from runner.profiles.owners import ModuleMap

AFTER_WARMUP = (5, 7, 40, 100)
"""The later ones stand in for any that a compilation or an evaluation falls into."""
MOST_OPERATORS = 300_000
MOST_OPERATORS_TO_REPEAT = 30_000
MOST_BOOST = 0.1
"""The chip rests while the profiler starts. Its kernels then beat those of a usual step by up to this share."""


def usual_idle(usual: float, busy: float, profiled_idle: float, lead: float) -> float:
    """What the usual step leaves beside the profiled kernels, unless the queued work would have covered the gaps."""
    if not lead:
        return usual - busy
    return min(usual - busy, max(profiled_idle - lead, usual - (1 + MOST_BOOST) * busy, 0))


class Profiled(NamedTuple):
    number: int
    seconds: float
    profile: Profile
    attribution: "Attribution"
    modules: "ModuleMap"


class Profiling:
    def __init__(self, folder: Path, is_wanted: bool) -> None:
        self.folder, self.is_wanted = folder, is_wanted
        self.is_starting = False
        self.attempts = 0
        self._open: tuple[ExitStack, Any, Device, int, float] | None = None
        self._best: Profiled | None = None
        self.called_modules: Callable[[], list[Any]] = list
        self.optimizers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.memory: MemoryPicture | None = None
        self._modules: Any = None
        self._state: Any = None
        self._taken, self._wanted = 0, 1
        self.has_graphs = False
        """Whether the job has captured a device graph, with which detaching the profiler is not safe."""

    @property
    def is_on(self) -> bool:
        return self._open is not None

    def is_due(self, after_warmup: int, operators: int) -> bool:
        if not self.is_wanted or after_warmup not in AFTER_WARMUP:
            return False
        self.attempts += 1
        return operators <= MOST_OPERATORS and not taps.is_profiling()

    @collections_paused()
    def start(self, device: Device, number: int, ranks: int, operators: int) -> None:
        """A CPU's times are noisy, and a rank may wait for another whose profiler is slow to start. They get two."""
        from runner.profiles.marks import map_of, marking_in_a_job, paths_of
        from runner.profiles.recording import recording
        from runner.scripts.memory import JobState

        self._wanted = 2 if (ranks > 1 or not device.is_accelerator) and operators <= MOST_OPERATORS_TO_REPEAT else 1
        self.folder.mkdir(parents=True, exist_ok=True)
        self._modules = map_of(paths := paths_of(self.called_modules()))
        stack, self.is_starting = ExitStack(), True
        try:
            recorded = stack.enter_context(recording(device, self._draft, with_memory=True))
            self._state = JobState(device, paths, self.optimizers.values())
            stack.enter_context(self._state.watched(recorded))
            stack.enter_context(marking_in_a_job(paths, self._modules.stacks))
        except BaseException:
            stack.close()
            raise
        finally:
            self.is_starting = False
        self._open = stack, recorded, device, number, perf_counter()

    def see(self, arguments: Iterable[object]) -> None:
        """Those of a model's call in the profiled step."""
        self._state.see(arguments)

    @property
    def _draft(self) -> Path:
        return self.folder / f".trace_{os.getpid()}.json"

    def stop(self, *, keep: bool, name: str = "trace.json") -> None:
        """Of two, the shorter is kept."""
        if self._open:
            self._close(keep, name)

    @collections_paused()
    def _close(self, keep: bool, name: str) -> None:
        from runner.profiles.breakdown import break_down

        assert self._open
        (stack, recorded, device, number, began), self._open = self._open, None
        is_last = not keep or self._taken + 1 >= self._wanted
        with device.releasing_profiler() if is_last and not self.has_graphs else nullcontext(), stack:
            device.synchronize()
            ended = perf_counter()
        if keep and recorded.kernels:
            self._taken += 1
            self.is_wanted &= not is_last
            if not self._best or ended - began < self._best.seconds:
                profile = break_down(recorded.kernels, ended - began, {})
                profile = replace(profile, trace=name, clock_hz=recorded.clock_hz)
                self._best = Profiled(number, ended - began, profile, recorded.attribution, self._modules)
                blocks = recorded.attribution.memory.blocks
                self.memory = blocks.picture(self._state.after, module_of=self._modules.innermost)
                self._draft.replace(self.folder / name)
        self._draft.unlink(missing_ok=True)

    def forget(self) -> None:
        """In a forked child, or once the steps turn out to be others."""
        self._open, self._best, self.memory, self._taken, self.attempts = None, None, None, 0, 0

    @property
    def number(self) -> int | None:
        return self._best.number if self._best else None

    def profile(self, record: StepRecord, flops: float | None, lead: float) -> Profile | None:
        """`flops` are the profiled step's, and `lead` is how far the host is ahead as the usual step begins.

        The profiler slows the host, so idle time is what the usual step leaves.
        """
        if not (self._best and record.seconds and record.seconds.mean and record.flops):
            return None
        from runner.traces.costs import Costs

        _, seconds, profile, attribution, modules = self._best
        usual = record.seconds.mean * (flops / record.flops.model if flops and record.flops.model else 1)
        busy = {kind: part for kind, part in profile.split.items() if kind != "idle"}
        wait = record.job.input_wait if record.job and record.job.input_wait else 0
        idle = usual_idle(usual, sum(busy.values()), profile.split.get("idle", 0), 0 if attribution.has_waits else lead)
        idle_in_loader = wait / record.seconds.mean * min(usual, seconds) - attribution.loader_seconds
        split = {**busy, "idle": max(idle, idle_in_loader)}
        profile = replace(profile, seconds=sum(split.values()), split=split)
        attribution.explain(profile, Costs(), modules=modules, model_flops=flops, lead=lead)
        return profile
