"""The profile of a job: two of its steps, at the same numbers on every rank."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from runner.devices.base import Device
from runner.results.records import Profile, StepRecord
from runner.torch_private import taps

AFTER_WARMUP = (5, 12, 40, 100)
"""The later ones stand in for any that a compilation or an evaluation falls into."""
WANTED = 2
MOST_OPERATORS = 300_000
MOST_SECONDS_FOR_ANOTHER = 2.5


class Profiling:
    def __init__(self, folder: Path, is_wanted: bool) -> None:
        self.folder, self.is_wanted = folder, is_wanted
        self.is_starting = False
        self.attempts = 0
        self._open: tuple[ExitStack, Any, Device, int, float] | None = None
        self._best: tuple[int, float, Profile] | None = None
        self._taken = 0

    @property
    def is_on(self) -> bool:
        return self._open is not None

    def is_due(self, after_warmup: int, operators: int) -> bool:
        if not self.is_wanted or after_warmup not in AFTER_WARMUP:
            return False
        self.attempts += 1
        return operators <= MOST_OPERATORS and not taps.is_profiling()

    def start(self, device: Device, number: int) -> None:
        from runner.profiles.recording import recording

        self.folder.mkdir(parents=True, exist_ok=True)
        stack, self.is_starting = ExitStack(), True
        try:
            recorded = stack.enter_context(recording(device, self._draft))
        finally:
            self.is_starting = False
        self._open = stack, recorded, device, number, perf_counter()

    @property
    def _draft(self) -> Path:
        return self.folder / f".trace_{os.getpid()}.json"

    def stop(self, *, keep: bool, name: str = "trace.json") -> None:
        """The shorter of the two is kept: a rank may have waited for another whose profiler was slower to start."""
        if not self._open:
            return
        from runner.profiles.breakdown import break_down

        (stack, recorded, device, number, began), self._open = self._open, None
        with stack:
            device.synchronize()
            ended = perf_counter()
        if keep and recorded.kernels:
            self._taken += 1
            self.is_wanted &= self._taken < WANTED and perf_counter() - ended < MOST_SECONDS_FOR_ANOTHER
            if not self._best or ended - began < self._best[1]:
                profile = break_down(recorded.kernels, ended - began, {})
                self._best = number, ended - began, replace(profile, trace=name, clock_hz=recorded.clock_hz)
                self._draft.replace(self.folder / name)
        self._draft.unlink(missing_ok=True)

    def forget(self) -> None:
        """In a forked child, or once the steps turn out to be others."""
        self._open, self._best, self._taken, self.attempts = None, None, 0, 0

    @property
    def number(self) -> int | None:
        return self._best[0] if self._best else None

    def profile(self, record: StepRecord, flops: float | None) -> Profile | None:
        """`flops` are the profiled step's. The profiler slows the host, so idle time is what the usual step leaves."""
        if not (self._best and record.seconds and record.seconds.mean and record.flops):
            return None
        _, seconds, profile = self._best
        usual = record.seconds.mean * (flops / record.flops.model if flops and record.flops.model else 1)
        busy = {kind: part for kind, part in profile.split.items() if kind != "idle"}
        wait = record.job.input_wait if record.job and record.job.input_wait else 0
        split = {**busy, "idle": max(usual - sum(busy.values()), wait / record.seconds.mean * min(usual, seconds))}
        return replace(profile, seconds=sum(split.values()), split=split)
