"""Which values compiled code keeps for the backward pass. It works the others out again, in its fused kernels.

The costs are those of AOTAutograd's min-cut partitioner. The cut is found greedily.
"""

from collections import defaultdict

from runner.predict.calls import Access, Buffer, Call, Visit

# A value that only a fused kernel made would have to be written too, and not only read again.
COST_OF_WRITING = 2


def recompute_in_backward(calls: list[Call]) -> None:
    """Each fusible call of the backward pass then reads the kept values that its inputs follow from."""
    cut = _Cut(calls)
    needs = [
        (call, buffer, moved)
        for call in calls
        if call.is_fusible and call.phase == "backward"
        for buffer, moved in call.reads.items()
        if buffer.born >= 0 and calls[buffer.born].phase != "backward"
    ]
    chosen: dict[Buffer, Visit | None] = {}
    for call, buffer, moved in needs:
        chosen |= dict.fromkeys(cut.keep_for(buffer, moved, call.visit), call.visit)
    # An early choice may follow from the later ones.
    for buffer, graph in chosen.items():
        if buffer not in cut.needed_whole:
            cut.kept.discard(buffer)
            cut.keep_for(buffer, buffer.bytes, graph)
    for call, buffer, _ in needs:
        del call.reads[buffer]
    for call, buffer, moved in needs:
        call.reads |= cut.keep_for(buffer, moved, call.visit)


class _Cut:
    def __init__(self, calls: list[Call]) -> None:
        self._makers: dict[Buffer, list[Call]] = defaultdict(list)
        self._written, self.needed_whole = set[Buffer](), set[Buffer]()
        for call in calls:
            for buffer in call.writes:
                self._makers[buffer].append(call)
            if not call.is_fusible:
                self._written.update(call.reads, call.writes)
                self.needed_whole.update(call.reads if call.phase == "backward" else ())
        self.kept = set(self.needed_whole)

    def keep_for(self, buffer: Buffer, moved: int, graph: Visit | None) -> Access:
        sources = self._cheapest(buffer, moved, graph, {})[1]
        self.kept.update(sources)
        return sources

    def _cheapest(
        self, buffer: Buffer, moved: int, graph: Visit | None, known: dict[Buffer, tuple[int, Access]]
    ) -> tuple[int, Access]:
        if buffer in self.kept or buffer.born < 0:
            return 0, {buffer: moved}
        if buffer not in known:
            maker, *others = self._makers[buffer]
            is_own = maker.visit is graph and maker.phase != "backward"
            cost = buffer.bytes * (COST_OF_WRITING if is_own and buffer not in self._written else 1)
            known[buffer] = cost, {buffer: moved}
            if is_own and maker.is_fusible and not (maker.is_random or others):
                sources: Access = {}
                for source, amount in maker.reads.items():
                    sources |= self._cheapest(source, amount, graph, known)[1]
                if (instead := sum(known[each][0] for each in sources if each in known)) < cost:
                    known[buffer] = instead, sources
        return known[buffer]
