"""What fills the peak of memory, from a step's allocations. Only the blocks that are live at once are held."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from runner.profiles.events import HostEvent, Phase
from runner.profiles.owners import LOADER, OUTSIDE, Owners
from runner.profiles.spill import windows
from runner.profiles.timeline import OPTIMIZER_STEP, Timeline
from runner.results.records import MemoryPicture

MOST_MODULES = 100
FREED_MARK = "freed: "
"""An address follows. The CPU's allocator does not tell the profiler when older memory is freed."""
MOMENTS_OF_ADAM = 2


class Held(NamedTuple):
    """A block that outlives a step."""

    part: str
    size: int


@dataclass(slots=True)
class _Block:
    part: str
    size: int
    born: int = 0
    phase: Phase | None = None
    owner: str = OUTSIDE
    mark: str | None = None


class Blocks:
    """Give it what is held already, and then each change in order."""

    def __init__(self) -> None:
        self._live: dict[int, _Block] = {}
        self._freed_since_peak: list[_Block] = []
        self._changes = self._level = self._peak = self._peak_at = 0
        self._phase_at_peak: Phase | None = None
        self.has_totals = False

    def hold(self, before: Mapping[int, Held]) -> None:
        self._live = {address: _Block(*held) for address, held in before.items()}
        self._level = sum(held.size for held in before.values())

    def change(
        self, address: int, size: int, phase: Phase, owner: str, mark: str | None = None, total: int | None = None
    ) -> None:
        """A free has a negative `size`. `total` is all that the allocator has given out, if it knows."""
        self._changes += 1
        # By address, since the size of a freed block may be stale, and other threads free blocks unseen.
        if old := self._live.pop(address, None):
            self._level -= old.size
            if old.born <= self._peak_at:
                self._freed_since_peak.append(old)
        if size <= 0:
            return
        part = "inputs" if owner == LOADER else "activations" if phase in ("forward", "recompute") else "temporary"
        self._live[address] = _Block(part, size, self._changes, phase, owner, mark)
        self._level += size
        if (level := total or self._level) >= self._peak:
            self._peak, self._peak_at, self.has_totals = level, self._changes, bool(total)
            self._phase_at_peak = "backward" if phase == "recompute" else phase
            self._freed_since_peak.clear()

    def name_what_is_left(self, phase: Phase, part: str) -> int:
        """Of what that phase made. It gives the bytes."""
        left = [block for block in self._live.values() if block.phase == phase]
        for block in left:
            block.part = part
        return sum(block.size for block in left)

    def picture(
        self,
        after: Mapping[int, Held],
        peak: int | None = None,
        module_of: Callable[[str, str | None], str] = lambda owner, _: owner,
    ) -> MemoryPicture | None:
        """`after` is what is held at the end. What is missing from a measured `peak` is `other`."""
        if not self._peak_at:
            return None
        for address, held in after.items():
            if address in self._live and held.part != "inputs":
                self._live[address].part = held.part
        parts, made = Counter[str](), Counter[tuple[str, str | None]]()
        for block in (*self._live.values(), *self._freed_since_peak):
            if block.born <= self._peak_at:
                parts[block.part] += block.size
                made[block.owner, block.mark] += block.size * (block.part == "activations")
        activations = Counter[str]()
        for place, size in (+made).items():
            activations[module_of(*place)] += size
        parts["other"] = (peak or self._peak) - parts.total()
        return MemoryPicture(
            dict((+parts).most_common()), dict(activations.most_common(MOST_MODULES)), self._phase_at_peak
        )


class TracedMemory:
    """The memory events of a trace. While `reading`, give it the walk's events, and call `until` before each kernel."""

    def __init__(self, owners: Owners) -> None:
        self.blocks, self._owners = Blocks(), owners
        self.next_time = inf
        self.has_events = False
        self._rows: Iterator[list[int]] = iter(())
        self._row: list[int] | None = None
        self._origin = self._gradient_bytes = 0
        self._has_totals = self._has_adam = False
        self._last: dict[int, HostEvent] = {}
        self._optimizer_ends = inf

    @contextmanager
    def reading(self, timeline: Timeline) -> Iterator[None]:
        self._has_totals = timeline.has_kernels
        self._origin, self._rows = timeline.origin, _rows_of(timeline, timeline.devices[0] if self._has_totals else -1)
        self._advance()
        self.has_events = self._row is not None
        yield
        self.until(inf)
        self.blocks.name_what_is_left("optimizer", "optimizer")

    def _advance(self) -> None:
        self._row = next(self._rows, None)
        self.next_time = (self._row[0] - self._origin) / 1e9 if self._row else inf

    def until(self, time: float) -> None:
        while self._row and (now := self.next_time) < time:
            _, thread, _, address, size, total = self._row
            self._after_optimizer(now)
            event: HostEvent | None = self._last.get(thread)
            while event and event.end < now:
                event = event.parent
            phase = event.phase if event else "forward"
            owner, mark = self._owners.at(thread, now), self._owners.mark_in(event, thread)
            self.blocks.change(address, size, phase, owner, mark, total if self._has_totals else None)
            self._advance()

    def event(self, event: HostEvent) -> None:
        self.until(event.start)
        self._after_optimizer(event.start)
        self._last[event.thread], name = event, event.label.name
        if name.startswith(OPTIMIZER_STEP):
            self._gradient_bytes = max(self._gradient_bytes, self.blocks.name_what_is_left("backward", "gradients"))
            self._optimizer_ends, self._has_adam = event.end, "Adam" in name
        elif name.startswith(FREED_MARK) and (address := name.removeprefix(FREED_MARK)).isdecimal():
            self.blocks.change(int(address), -1, event.phase, OUTSIDE)

    def _after_optimizer(self, time: float) -> None:
        if time > self._optimizer_ends:
            self._optimizer_ends = inf
            self.blocks.name_what_is_left("optimizer", "optimizer")

    def inferred_picture(self) -> MemoryPicture | None:
        """A trace does not show what was there before it. The gradients tell the size of the trained weights."""
        if not (picture := self.blocks.picture({})):
            return None
        parts, weights = Counter(picture.parts), self._gradient_bytes
        for part, size in (("weights", weights), ("optimizer", MOMENTS_OF_ADAM * weights * self._has_adam)):
            if 2 * parts[part] < size and (size <= parts["other"] or not self.blocks.has_totals):
                parts[part] += size
                parts["other"] -= size
                picture.inferred.append(part)
        picture.parts = dict((+parts).most_common())
        return picture


def _rows_of(timeline: Timeline, device: int) -> Iterator[list[int]]:
    for low, high in windows(timeline.allocations):
        rows = timeline.allocations.between(low, high)
        yield from rows[rows[:, 2] == device].tolist()
