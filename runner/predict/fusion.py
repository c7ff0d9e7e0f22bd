"""What a compiler makes of a traced step: which calls it merges, and how long the buffers that are left live.

It follows Inductor's rules on the recorded calls. Running Inductor itself would take seconds for each block.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from runner.predict.calls import NEVER, Access, Buffer, Call
from runner.predict.kernels import ITEM_BYTES, Collective, Kernel, Matmul, MemoryBound
from runner.predict.partition import recompute_in_backward

ACTIVATIONS = ("gelu", "silu", "relu", "tanh", "sigmoid", "threshold")
ALIGNED_BYTES = 16
LEAST_PADDED = 256
"""A thinner matmul waits for memory, and gains nothing by it."""


class Compiler(NamedTuple):
    pads: bool
    compiles_embeddings: bool
    has_epilogues: bool
    """Whether our rewrites put an MLP's activation inside its matmuls."""


@dataclass(eq=False)
class Group:
    """Calls that become one kernel."""

    positions: list[int] = field(default_factory=list)
    reads: Access = field(default_factory=dict)
    writes: Access = field(default_factory=dict)
    elements: int = 0
    place: int = 0
    """The position at which it runs."""

    def take(self, other: "Group") -> None:
        self.positions += other.positions
        self.reads |= {each: moved for each, moved in other.reads.items() if each not in self.writes}
        self.writes |= other.writes
        self.elements = max(self.elements, other.elements)

    def shares_a_read(self, other: "Group") -> bool:
        large = (each for each, moved in other.reads.items() if moved >= other.elements)
        return self.elements == other.elements and not self.reads.keys().isdisjoint(large)


def compile_calls(calls: list[Call], buffers: list[Buffer], compiler: Compiler) -> None:
    """In place. Each segment is one graph, as under `compile.strategy=regional`."""
    for call in calls:
        if call.name == "embedding_dense_backward":
            _scatter_into_table(call, is_compiled=compiler.compiles_embeddings)
    recompute_in_backward(calls)
    for call in calls if compiler.pads else ():
        _pad(call, calls, buffers)
    groups = _grouped(calls)
    _hoist(groups, calls)
    readers: dict[Buffer, set[Group | int]] = defaultdict(set)
    for position, call in enumerate(calls):
        for buffer in call.reads:
            readers[buffer].add(groups.get(position, position))
    kept = {buffer for buffer in buffers if _outlives_its_graph(buffer, calls)}
    for call in calls:
        call.host = "eager" if call.is_opaque or call.phase == "optimizer" else "compiled" if call.kernels else None
    for group in dict.fromkeys(groups.values()):
        needed = {
            each: moved
            for each, moved in group.writes.items()
            if each in kept or each.is_output or readers[each] - {group}
        }
        products = _activated(group, calls) if compiler.has_epilogues else []
        _merge(group, needed | {each: moved for each, moved in group.writes.items() if each.born < 0}, calls)
        if products:
            _finish_in_matmul(calls[group.place], products)
    _free_after_last_use(calls, buffers, kept)


def _scatter_into_table(call: Call, *, is_compiled: bool) -> None:
    """Inductor adds each row to a whole table of zeros in fp32, and then narrows that."""
    call.is_fusible, (scatter, *_) = False, call.kernels
    if is_compiled and isinstance(scatter, MemoryBound):
        table, item = sum(call.writes.values()), ITEM_BYTES.get(scatter.dtype, 4)
        wide = round(table * 4 / item)
        call.workspace = wide * (item < 4)
        moved = wide + sum(call.reads.values()) * (1 + 8 / item) + (wide + table) * (item < 4)
        call.kernels = [MemoryBound("fused", moved, wide // 4)]


def _pad(call: Call, calls: list[Call], buffers: list[Buffer]) -> None:
    """Inductor pads a matmul's sizes until its rows are aligned. It copies the operands that were not its own."""
    product = call.kernels[-1] if call.kernels and not call.is_opaque else None
    if not isinstance(product, Matmul) or min(product.m, product.n, product.k) < LEAST_PADDED or product.batch > 1:
        return
    unit = round(ALIGNED_BYTES / ITEM_BYTES[product.dtype])
    m, n, k = (size + -size % unit for size in (product.m, product.n, product.k))
    if (n, k) != (product.n, product.k) or (m != product.m and product.layout[0] == "t"):
        call.workspace += (copied := sum(moved for each, moved in call.reads.items() if each.born < 0))
        call.kernels = [MemoryBound("fused", 2 * copied, copied // 2), replace(product, m=m, n=n, k=k)]
        left = next(iter(call.reads))
        if product.m % 2 and product.layout[0] == "t" and left.born >= 0 and calls[left.born].is_fusible:
            # Of an odd size, a weight's gradient gets an operand of its own, padded the other way.
            buffers.append(own := replace(left))
            calls[left.born].writes[own] = call.reads[own] = call.reads.pop(left)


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
        own, merged = Group([position], call.reads, call.writes, call.elements), Group(place=position)
        beside = [each for each in unfinished if each not in feeding and each.shares_a_read(own)]
        for other in (*feeding, *beside, own):
            merged.take(other)
        unfinished = [*(each for each in unfinished if each not in (*feeding, *beside)), merged]
        groups |= dict.fromkeys(merged.positions, merged)
    return groups


def _hoist(groups: dict[int, Group], calls: list[Call]) -> None:
    """A group joins an earlier one that reads the same, if all its inputs are ready by then."""
    written = {each: groups[at].place if at in groups else at for at, call in enumerate(calls) for each in call.writes}
    earlier: dict[object, list[Group]] = defaultdict(list)
    for group in sorted(set(groups.values()), key=lambda each: each.place):
        ready = max((written.get(each, -1) for each in group.reads), default=-1)
        others = earlier[calls[group.place].visit, calls[group.place].phase]
        if host := next((each for each in others if each.place >= ready and each.shares_a_read(group)), None):
            host.take(group)
            groups |= dict.fromkeys(group.positions, host)
        else:
            others.append(group)


def _outlives_its_graph(buffer: Buffer, calls: list[Call]) -> bool:
    """Whether the caller holds it. What only autograd holds is the compiler's to keep or to drop."""
    if buffer.freed > len(calls):
        return True
    first, last = calls[buffer.born], calls[buffer.freed - 1]
    return first.part != last.part and not (first.phase == "forward" and last.part[1] == "backward")


def _merge(group: Group, needed: Access, calls: list[Call]) -> None:
    last, launches = group.place, any(calls[position].kernels for position in group.positions)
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


def _activated(group: Group, calls: list[Call]) -> list[Buffer]:
    """The results of matmuls in a block to which it applies an activation, or its gradient."""
    members = [calls[position] for position in group.positions]
    if not (members[0].visit and any(call.name.startswith(ACTIVATIONS) for call in members)):
        return []
    large = (each for each, moved in group.reads.items() if each.born >= 0 and moved >= group.elements)
    return [each for each in large if any(kernel.flops for kernel in _compute_of(calls[each.born]))]


def _compute_of(call: Call) -> list[Kernel]:
    return [each for each in call.kernels if not isinstance(each, Collective)]


def _finish_in_matmul(activation: Call, products: list[Buffer]) -> None:
    """Of a gate and an up projection, only the gate is written."""
    activation.kernels, activation.host = [], None
    if activation.phase != "backward" and sum(each.bytes for each in products) == 2 * sum(activation.writes.values()):
        for each in products:
            each.bytes //= 2


def _free_after_last_use(calls: list[Call], buffers: list[Buffer], kept: set[Buffer]) -> None:
    last_use = {buffer: position for position, call in enumerate(calls) for buffer in (*call.reads, *call.writes)}
    buffers[:] = [buffer for buffer in buffers if buffer.born != NEVER]
    for buffer in buffers:
        used_until = last_use.get(buffer, buffer.born) + 1
        is_eager = calls[buffer.born].phase == "optimizer" or _stays_inside_an_operator(buffer, calls)
        buffer.freed = max(buffer.freed, used_until) if buffer in kept or is_eager else used_until
    for position, call in enumerate(calls):
        # A kernel writes its result over an input of the same size that nothing reads again.
        own = [each for each in call.reads if call.is_fusible and each.born >= 0 and not each.is_output]
        dying = [each for each in own if each.freed == position + 1]
        for made in (each for each in call.writes if each.born == position):
            if reused := next((each for each in dying if each.bytes == made.bytes and each not in kept), None):
                dying.remove(reused)
                reused.freed = position


def _stays_inside_an_operator(buffer: Buffer, calls: list[Call]) -> bool:
    return all(call.is_opaque for call in calls[buffer.born : buffer.freed])
