"""What graph breaks cost in a profile. The code after a break is a compiled region inside the one that broke."""

from collections import Counter
from math import inf
from typing import Literal

from runner.profiles.events import HostEvent, Kernel
from runner.profiles.walk import COMPILED_CALL

Code = Literal["eager", "compiled", "between_graphs"]

REGION = "Torch-Compiled Region"


class Breaks:
    """Give it a walk's events and kernels in order."""

    def __init__(self) -> None:
        self.are_possible = True
        self._counts: Counter[str] = Counter()
        self._region_ends = -inf
        self._is_entering = False
        self._entering: Counter[str] = Counter()
        self._between: Counter[str] = Counter()
        """Idle seconds by the host's activity: before a graph's first kernel, and before an eager one between two."""

    @property
    def count(self) -> int:
        """Another back end than Inductor runs a graph's operators as eager code does."""
        return self._counts["resumed"] if self._counts["graphs"] and self.are_possible else 0

    def event(self, event: HostEvent) -> None:
        if event.label.name.startswith(REGION):
            self._counts["resumed" if event.start < self._region_ends else "entered"] += 1
            self._region_ends = max(self._region_ends, event.end)
        elif event.label.name.startswith(COMPILED_CALL):
            self._counts["graphs"] += 1
            self._is_entering = True

    def code_of(self, kernel: Kernel) -> Code:
        if kernel.launcher and kernel.launcher.is_compiled:
            return "compiled"
        return "between_graphs" if kernel.launched < self._region_ends else "eager"

    def gap_before(self, code: Code, activity: str, seconds: float) -> None:
        """Call it for each kernel."""
        if code == "between_graphs" or self._is_entering:
            (self._between if code == "between_graphs" else self._entering).update({activity: seconds})
        self._is_entering = False

    def gaps(self) -> dict[str, float]:
        """Without breaks, each region would still enter one graph."""
        extra = self.count / (self.count + self._counts["entered"]) if self.count else 0
        activities = self._entering + self._between if self.count else ()
        return {name: self._between[name] + extra * self._entering[name] for name in activities}

    def update(self, other: "Breaks") -> None:
        self._counts.update(other._counts)
        self._entering.update(other._entering)
        self._between.update(other._between)
