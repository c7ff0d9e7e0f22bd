"""What every recorder and reader gives: kernels, and the host's events that launched them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field


@dataclass(slots=True)
class Kernel:
    name: str
    start: float
    """Seconds, from any fixed point."""
    seconds: float
    operator: str | None = None
    """The torch operator that launched it, where the profiler tells."""
    call: int | None = None
    """The same for all kernels of one call of that operator."""
    kind: str | None = None
    """matmul, attention or communication, where the vendor's name for the kernel tells."""


@dataclass(slots=True)
class HostEvent:
    """An operator, a range or a launch on one thread of the host."""

    name: str
    start_ns: int
    end_ns: int
    id: int
    children: list["HostEvent"] = field(default_factory=list)


Launcher = tuple[str | None, int | None]
"""A kernel's `operator` and `call`."""
NO_LAUNCHER: Launcher = (None, None)


def nest(events: Iterable[HostEvent]) -> list[HostEvent]:
    """The roots of one thread's events. Of two that start together, the first given holds the other."""
    roots: list[HostEvent] = []
    unfinished: list[HostEvent] = []
    for event in sorted(events, key=lambda event: event.start_ns):
        while unfinished and unfinished[-1].end_ns < event.end_ns:
            unfinished.pop()
        (unfinished[-1].children if unfinished else roots).append(event)
        unfinished.append(event)
    return roots


def launchers(
    events: Iterable[HostEvent], is_operator: Callable[[str], bool], *, innermost: bool, outer: Launcher = NO_LAUNCHER
) -> Iterator[tuple[int, Launcher]]:
    """By the id of each event, the innermost or outermost operator that it is part of."""
    for event in events:
        takes_over = (innermost or outer is NO_LAUNCHER) and is_operator(event.name)
        launcher = (event.name, event.id) if takes_over else outer
        yield event.id, launcher
        yield from launchers(event.children, is_operator, innermost=innermost, outer=launcher) if event.children else ()
