"""What a compiler makes of a traced step: which values it keeps for the backward pass, and which calls it merges.

It follows Inductor's rules on the recorded calls. Running Inductor itself would take seconds for each block.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from runner.predict.calls import NEVER, Access, Buffer, Call
from runner.predict.kernels import MemoryBound

# A value that only a fused kernel made would have to be written too, and not only read again.
COST_OF_WRITING = 2


@dataclass(eq=False)
class Group:
    """Calls that become one kernel, which runs in the place of the last."""

    positions: list[int] = field(default_factory=list)
    reads: Access = field(default_factory=dict)
    writes: Access = field(default_factory=dict)
    elements: int = 0


def compile_calls(calls: list[Call], buffers: list[Buffer]) -> None:
    """In place. Each segment is one graph, as under `compile.strategy=regional`."""
    _recompute_in_backward(calls)
    groups = _grouped(calls)
    readers: dict[Buffer, set[Group | int]] = defaultdict(set)
    for position, call in enumerate(calls):
        for buffer in call.reads:
            readers[buffer].add(groups.get(position, position))
    kept = {buffer for buffer in buffers if _outlives_its_graph(buffer, calls)}
    for call in calls:
        call.host = "eager" if call.is_opaque or call.phase == "optimizer" else "compiled" if call.kernels else None
    for group in dict.fromkeys(groups.values()):
        needed = {each: moved for each, moved in group.writes.items() if each in kept or readers[each] - {group}}
        _merge(group, needed | {each: moved for each, moved in group.writes.items() if each.born < 0}, calls)
    _free_after_last_use(calls, buffers, kept)


def _is_backward(call: Call) -> bool:
    return call.phase == "backward"


def _recompute_in_backward(calls: list[Call]) -> None:
    """A fused kernel of the backward pass reads the cheapest set of values that its inputs follow from."""
    makers: dict[Buffer, list[Call]] = defaultdict(list)
    written, saved = set[Buffer](), set[Buffer]()
    for call in calls:
        for buffer in call.writes:
            makers[buffer].append(call)
        if not call.is_fusible:
            written.update(call.reads, call.writes)
            saved.update(call.reads if _is_backward(call) else ())

    def cheapest(
        buffer: Buffer, moved: int, graph: Call, known: dict[Buffer, tuple[int, Access]]
    ) -> tuple[int, Access]:
        if buffer in saved or buffer.born < 0:
            return 0, {buffer: moved}
        if buffer not in known:
            maker, *others = makers[buffer]
            is_own = maker.visit is graph.visit and not _is_backward(maker)
            known[buffer] = buffer.bytes * (1 if buffer in written or not is_own else COST_OF_WRITING), {buffer: moved}
            if is_own and maker.is_fusible and not (maker.is_random or others):
                sources: Access = {}
                for source, amount in maker.reads.items():
                    sources |= cheapest(source, amount, graph, known)[1]
                if (cost := sum(known[each][0] for each in sources if each in known)) < known[buffer][0]:
                    known[buffer] = cost, sources
        return known[buffer]

    for call in calls:
        for buffer, moved in list(call.reads.items()) if call.is_fusible and _is_backward(call) else ():
            if buffer.born >= 0 and not _is_backward(calls[buffer.born]):
                del call.reads[buffer]
                call.reads |= (sources := cheapest(buffer, moved, call, {})[1])
                saved.update(sources)


def _grouped(calls: list[Call]) -> dict[int, Group]:
    """By position. A group takes in the calls that read its results, until an operator of a library needs one."""
    groups: dict[int, Group] = {}
    unfinished: list[Group] = []
    for position, call in enumerate(calls):
        if position and (call.visit, call.phase) != (calls[position - 1].visit, calls[position - 1].phase):
            unfinished = []
        if not (call.reads or call.writes):
            continue
        feeding = [each for each in unfinished if not each.writes.keys().isdisjoint((*call.reads, *call.writes))]
        if not call.is_fusible or call.phase == "optimizer":
            unfinished = [each for each in unfinished if each not in feeding]
            continue
        beside = [each for each in unfinished if each not in feeding and _shares_a_read(each, call)]
        merged = Group()
        for other in (*feeding, *beside, Group([position], call.reads, call.writes, call.elements)):
            merged.positions += other.positions
            merged.reads |= {each: moved for each, moved in other.reads.items() if each not in merged.writes}
            merged.writes |= other.writes
            merged.elements = max(merged.elements, other.elements)
        unfinished = [*(each for each in unfinished if each not in (*feeding, *beside)), merged]
        groups |= dict.fromkeys(merged.positions, merged)
    return groups


def _shares_a_read(group: Group, call: Call) -> bool:
    large = (each for each, moved in call.reads.items() if moved >= call.elements)
    return group.elements == call.elements and not group.reads.keys().isdisjoint(large)


def _outlives_its_graph(buffer: Buffer, calls: list[Call]) -> bool:
    """Whether the caller holds it. What only autograd holds is the compiler's to keep or to drop."""
    if buffer.freed > len(calls):
        return True
    first, last = calls[buffer.born], calls[buffer.freed - 1]
    return first.part != last.part and not (first.phase == "forward" and last.part[1] == "backward")


def _merge(group: Group, needed: Access, calls: list[Call]) -> None:
    last, launches = max(group.positions), any(calls[position].kernels for position in group.positions)
    for call in (calls[position] for position in group.positions):
        call.kernels, call.reads, call.writes, call.workspace, call.host = [], {}, {}, 0, None
    for buffer in group.writes:
        if buffer.born in group.positions:
            buffer.born = last if buffer in needed else NEVER
    if needed:
        kernel = calls[last]
        kernel.name, kernel.reads, kernel.writes = "triton", group.reads, needed
        if launches:
            moved = sum(group.reads.values()) + sum(needed.values())
            kernel.kernels, kernel.host = [MemoryBound("fused", moved, group.elements)], "compiled"


def _free_after_last_use(calls: list[Call], buffers: list[Buffer], kept: set[Buffer]) -> None:
    last_use = {buffer: position for position, call in enumerate(calls) for buffer in (*call.reads, *call.writes)}
    buffers[:] = [buffer for buffer in buffers if buffer.born != NEVER]
    for buffer in buffers:
        used_until = last_use.get(buffer, buffer.born) + 1
        is_eager = calls[buffer.born].phase == "optimizer" or _stays_inside_an_operator(buffer, calls)
        buffer.freed = max(buffer.freed, used_until) if buffer in kept or is_eager else used_until
    for position, call in enumerate(calls):
        # A kernel writes its result over an input of the same size that nothing reads again.
        dying = [each for each in call.reads if each.freed == position + 1 and each.born >= 0] * call.is_fusible
        for made in (each for each in call.writes if each.born == position):
            if reused := next((each for each in dying if each.bytes == made.bytes and each not in kept), None):
                dying.remove(reused)
                reused.freed = position


def _stays_inside_an_operator(buffer: Buffer, calls: list[Call]) -> bool:
    return all(call.is_opaque for call in calls[buffer.born : buffer.freed])
