"""What the host did while the device was idle."""

import re
from collections import defaultdict
from functools import lru_cache
from math import inf

from runner.profiles.breaks import Breaks, Code
from runner.profiles.events import HostEvent, Kernel
from runner.profiles.owners import LOADER, LOADER_RANGE, OUTSIDE, Owners, line_in
from runner.results.records import Suspect

ACTIVITIES = {
    "input_wait": re.compile(re.escape(LOADER_RANGE)),
    "recompile": re.compile(r"(_compile\.)?compile_inner|entire_frame_compile|.*\(dynamo_timed\)"),
    "synchronisation": re.compile(
        r"aten::(_local_scalar_dense|nonzero|equal|masked_select|_unique2)$|cuda(Stream|Device|Event)Synchronize"
    ),
}
LEAST_WAIT = 5e-6
"""Reading a number that is already on the host takes less."""


@lru_cache(maxsize=1 << 14)
def _activity_of(name: str) -> str | None:
    return next((activity for activity, pattern in ACTIVITIES.items() if pattern.match(name)), None)


class Idle:
    """Give it a walk's events and kernels in order."""

    def __init__(self, has_a_queue: bool, owners: Owners, breaks: Breaks) -> None:
        self._has_a_queue, self._owners, self._breaks = has_a_queue, owners, breaks
        self._reached: float | None = None
        """When the device finished what was launched so far."""
        self._recent: list[tuple[str, HostEvent, str | None]] = []
        self._covered = -inf
        self._gaps: defaultdict[str, float] = defaultdict(float)
        self._waits: defaultdict[tuple[str, str, str | None], Suspect] = defaultdict(Suspect)
        """The host's waits for the device, by module, operator and source line."""
        self._last_owner, self._lead = OUTSIDE, 0.0

    def event(self, event: HostEvent) -> None:
        if self._reached is None:
            self._reached = event.start
        if not (activity := _activity_of(event.label.name)) or event.start < self._covered:
            return
        if activity != "synchronisation" or (self._has_a_queue and event.end - event.start > LEAST_WAIT):
            self._covered = event.end
            self._recent.append((activity, event, line_in(self._owners.mark_in(event, event.thread))))

    def kernel(self, kernel: Kernel, owner: str, code: Code, counts: bool) -> None:
        """Only a wait that more work follows is counted: the one that ends a step costs nothing."""
        since, until = kernel.start if self._reached is None else self._reached, kernel.start
        self._reached = max(since, until + kernel.seconds)
        left = max(0.0, until - since)
        if self._recent:
            for activity, event, line in self._recent if counts else ():
                if activity != "synchronisation":
                    left -= (overlap := min(left, max(0.0, min(event.end, until) - max(event.start, since))))
                    self._gaps[activity] += overlap
                elif event.end <= kernel.launched and self._last_owner:
                    wait = self._waits[self._last_owner, (event.operator or event).label.name, line]
                    wait.seconds, wait.calls = wait.seconds + event.end - event.start, wait.calls + 1
            self._recent = [each for each in self._recent if each[1].end > kernel.launched]
        self._last_owner = owner if counts else ""
        if not kernel.launcher:
            activity = "unknown"
        elif self._has_a_queue and kernel.launched < since:
            activity = "between_kernels"
        else:
            activity = "input_wait" if owner == LOADER else f"launching_{kernel.launcher.phase}"
        self._breaks.gap_before(code, activity, left * counts)
        if counts and left:
            self._gaps[activity] += left

    def add_lead(self, seconds: float) -> None:
        """A profiled step begins with an empty queue. In the usual step, the first wait also drains what is left."""
        for wait in list(self._waits.values())[:1]:
            wait.seconds, self._lead = wait.seconds + seconds - self._lead, seconds

    def update(self, other: "Idle") -> None:
        for name, seconds in other._gaps.items():
            self._gaps[name] += seconds
        for key, wait in other._waits.items():
            self._waits[key].seconds += wait.seconds
            self._waits[key].calls += wait.calls

    def shares_of(self, idle: float, steps: int) -> dict[str, float]:
        """They sum to `idle`, that of the usual step. The profiler slows the launches, but lengthens no wait."""
        gaps = {name: seconds / steps for name, seconds in self._gaps.items()}
        for name, seconds in self._breaks.gaps().items():
            if name.startswith("launching_"):
                gaps[name] -= seconds / steps
                gaps["graph_break"] = gaps.get("graph_break", 0) + seconds / steps
        # With no waits, the host would be done sooner by the time that it waited.
        gaps["synchronisation"] = sum(wait.seconds for wait in self._waits.values()) / steps
        found = {}
        for name in ACTIVITIES:
            found[name] = min(gaps.pop(name, 0), idle)
            idle -= found[name]
        total = sum(gaps.values())
        found |= {name: idle * seconds / total for name, seconds in gaps.items()} if total else {"unknown": idle}
        return {name: seconds for name, seconds in sorted(found.items(), key=lambda each: -each[1]) if seconds > 0}

    def synchronisation(self, steps: int) -> Suspect | None:
        if not self._waits:
            return None
        where, operator, line = max(self._waits, key=lambda key: self._waits[key].seconds)
        seconds, calls = (sum(getattr(wait, name) for wait in self._waits.values()) for name in ("seconds", "calls"))
        return Suspect(seconds / steps, calls / steps, 0, None if where == OUTSIDE else where, operator, line)
