"""One process's recording, as any reader fills it. Times are nanoseconds, and events may come in any order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from msgspec import json

from runner.profiles.events import Label
from runner.profiles.spill import FIRST, LAST, Labels, Rows, Spill, windows

PROFILER_STEP, OPTIMIZER_STEP = "ProfilerStep#", "Optimizer.step#"
NO_THREAD = -1
# A process may touch other devices, as when it loads a checkpoint.
LEAST_SHARE_OF_A_DEVICE = 0.05

HostRow = tuple[int, int, int, int, int, int]
"""Start, end, label, thread, sequence number or -1, and the forward thread, which is 0 outside a backward node."""
KernelRow = tuple[int, int, int, int, int]
"""Link, start, end, label and device."""
LaunchRow = tuple[int, int, int]
"""The link that it shares with its kernels, time and thread. Links rise in the order of launching."""
AllocationRow = tuple[int, int, int, int, int, int]
"""Time, thread, device or -1 for the host, address, bytes (negative for a free), and the allocator's total."""


class Mark(NamedTuple):
    """A range that may stand for a step."""

    start: int
    end: int
    name: str


@dataclass
class Facts:
    kind: str = "cpu"
    device_names: dict[int, str] = field(default_factory=dict)
    rank: int | None = None
    world_size: int | None = None
    cube_cores: int | None = None
    clocks: Counter[float] = field(default_factory=Counter)
    """How often the chip reported each clock, in hertz."""
    has_flop_ranges: bool = False
    has_kernel_shapes: bool = False
    lacks_events: bool = False


class Timeline:
    def __init__(self, marker: str | None = None) -> None:
        """`marker` begins the names of further ranges to list in `marks`."""
        self.facts, self.labels = Facts(), Labels()
        self.hosts, self._kernels, self._launches = Spill(6), Spill(5), Spill(3)
        self.allocations = Spill(6)
        self.marks: list[Mark] = []
        self.first_host, self.last_host, self.first_kernel, self.last_kernel = LAST, FIRST, LAST, FIRST
        self._markers = (PROFILER_STEP, OPTIMIZER_STEP, *filter(None, [marker]))
        self._mark_names: dict[int, str] = {}
        self._busy: Counter[int] = Counter()
        self._open = [self.hosts, self._kernels, self._launches, self.allocations]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.labels.close()
        for table in self._open:
            table.close()

    @property
    def has_kernels(self) -> bool:
        return self._kernels.rows > 0

    @property
    def devices(self) -> list[int]:
        """Those that did the work, the busiest first."""
        least = LEAST_SHARE_OF_A_DEVICE * max(self._busy.values(), default=0)
        return [device for device, busy in self._busy.most_common() if busy >= least]

    @property
    def origin(self) -> int:
        """Seconds count from here, which leaves a float the digits for nanoseconds."""
        return self.first_kernel if self.has_kernels else self.first_host

    def number_of(self, label: Label) -> int:
        encoded = json.encode(label)
        number = self.labels.numbers.get(encoded) or self.labels.add(encoded)
        if label.name.startswith(self._markers):
            self._mark_names[number] = label.name
        return number

    def add_hosts(self, events: Sequence[HostRow]) -> None:
        if not events:
            return
        self.hosts.add(rows := _as_array(events))
        self.first_host, self.last_host = min(self.first_host, rows[:, 0].min()), max(self.last_host, rows[:, 1].max())
        for start, end, label in rows[np.isin(rows[:, 2], list(self._mark_names)), :3].tolist():
            self.marks.append(Mark(start, end, self._mark_names[label]))

    def add_kernels(self, kernels: Sequence[KernelRow]) -> None:
        if not kernels:
            return
        self._kernels.add(rows := _as_array(kernels))
        self.first_kernel = min(self.first_kernel, rows[:, 1].min())
        self.last_kernel = max(self.last_kernel, rows[:, 2].max())
        for device in np.unique(rows[:, 4]).tolist():
            self._busy[device] += int((rows[:, 2] - rows[:, 1])[rows[:, 4] == device].sum())

    def add_launches(self, launches: Sequence[LaunchRow]) -> None:
        if launches:
            self._launches.add(_as_array(launches))

    def add_allocations(self, allocations: Sequence[AllocationRow]) -> None:
        if allocations:
            self.allocations.add(_as_array(allocations))

    def launched_kernels(self) -> Spill:
        """Rows of the launch's time and thread, and the kernel's start, end and label."""
        self._open.append(launched := Spill(5))
        is_linked = any((rows[:, 1] != NO_THREAD).any() for rows in self._joined())
        for rows in self._joined():
            if not is_linked:
                rows[:, 0] = rows[:, 2]
            launched.add(rows)
        return launched

    def _joined(self) -> Iterator[Rows]:
        """A kernel whose launch is missing goes with the launch before. The first such came before the recording."""
        before = np.array([[FIRST, min(self.first_host, self.first_kernel) - 1, NO_THREAD]])
        for low, high in windows(self._kernels, self._launches):
            kernels, launches = self._kernels.between(low, high), np.vstack([before, self._launches.between(low, high)])
            found = launches[np.searchsorted(launches[:, 0], kernels[:, 0], side="right") - 1]
            threads = np.where(found[:, 0] == kernels[:, 0], found[:, 2], NO_THREAD)
            yield np.column_stack([found[:, 1], threads, kernels[:, 1:4]])
            before = launches[-1:]


def _as_array(rows: Sequence[tuple[int, ...]]) -> Rows:
    return np.fromiter(chain.from_iterable(rows), np.int64, len(rows) * len(rows[0])).reshape(len(rows), -1)
