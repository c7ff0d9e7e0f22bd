"""A step as a row of segments: each block's forward pass and backward pass, and the code between them."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from runner.predict.calls import SUMS_GRADIENTS, Buffer, Call, Visit

ALIGNMENT = 512
"""Of every allocation, in torch's caching allocators."""
PAGE, LARGE = 2 * 2**20, 10 * 2**20


class Held(NamedTuple):
    activations: int = 0
    gradients: int = 0
    temporary: int = 0


class Usage(NamedTuple):
    """Of memory, in addition to what was held when the segment began."""

    peak: Held
    kept: Held


@dataclass(eq=False)
class Segment:
    phase: str
    calls: list[Call]
    first: Usage
    """In a pass that makes the gradients."""
    later: Usage
    """In a pass that adds each gradient to an earlier one, and frees it."""
    gradients: list[int] = field(default_factory=list)
    """The bytes of each one that it hands to a weight."""


class Place(NamedTuple):
    segment: Segment
    unit: int | None
    """The block that runs, if one does."""


def allocated(size: float) -> int:
    """A large tensor gets whole pages, and keeps a remainder that is too small to split off."""
    spare = -int(size) % PAGE
    return int(size) + (spare if size >= LARGE and spare <= PAGE // 2 else spare % ALIGNMENT)


def segments_of(calls: list[Call], buffers: list[Buffer]) -> list[Place]:
    """A block that was not run shares its twin's segments."""
    _accumulate_in_place(calls)
    first, later, handed = _changes(calls, buffers)
    runs = [(part, [at for at, _ in run]) for part, run in groupby(enumerate(calls), lambda pair: pair[1].part)]
    segments: dict[int, Segment] = {}
    of_visit: dict[tuple[Visit | None, str], list[Segment]] = defaultdict(list)
    for (visit, phase), positions in runs:
        if not (visit and visit.twin):
            usages = _usage(first, positions, calls), _usage(later, positions, calls)
            own = segments[positions[0]] = Segment(phase, [calls[at] for at in positions], *usages)
            own.gradients = [size for at in positions for size in handed.get(at, ())]
            of_visit[visit, phase].append(own)
    return [
        Place(segment, visit.unit if visit else None)
        for (visit, phase), positions in runs
        for segment in (of_visit[visit.twin, phase] if visit and visit.twin else [segments[positions[0]]])
    ]


def _accumulate_in_place(calls: list[Call]) -> None:
    for position, call in enumerate(calls):
        first = next(iter(call.reads), None) if call.name == SUMS_GRADIENTS else None
        if first and first.freed == position + 1 and any(each.born == position for each in call.writes):
            first.freed = position


Changes = dict[tuple[int, bool], list[tuple[int, int]]]
"""By position, before and after its call: a field of `Held`, and the bytes that it gains."""


def _changes(calls: list[Call], buffers: list[Buffer]) -> tuple[Changes, Changes, dict[int, list[int]]]:
    first: Changes = defaultdict(list)
    later: Changes = defaultdict(list)
    handed = defaultdict(list)
    last_write = {buffer: position for position, call in enumerate(calls) for buffer in call.writes}
    for buffer in buffers:
        size, ends_in = allocated(buffer.bytes), calls[min(buffer.freed, len(calls)) - 1].phase
        is_saved = calls[buffer.born].phase in ("forward", "recompute") and ends_in == "backward"
        part = Held._fields.index("gradients" if buffer.is_gradient else "activations" if is_saved else "temporary")
        finished = last_write.get(buffer, buffer.born)
        for changes, freed in ((first, buffer.freed), (later, finished + 1 if buffer.is_gradient else buffer.freed)):
            changes[buffer.born, False].append((part, size))
            changes[max(freed - 1, buffer.born), True].append((part, -size))
        if buffer.is_gradient:
            handed[finished].append(buffer.bytes)
    return first, later, handed


def _usage(changes: Changes, positions: list[int], calls: list[Call]) -> Usage:
    held, peak = [0, 0, 0], Held()
    for position in positions:
        for part, size in changes.get((position, False), ()):
            held[part] += size
        if sum(held) + (workspace := calls[position].workspace) > sum(peak):
            peak = Held(held[0], held[1], held[2] + workspace)
        for part, size in changes.get((position, True), ()):
            held[part] += size
    return Usage(peak, Held(*held))
