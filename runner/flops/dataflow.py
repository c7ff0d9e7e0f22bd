"""Which calls of a step feed which, and so how much of each the step's results need."""

import weakref
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import torch

from runner.flops import plain_attention, routing
from runner.flops.operators import Operator, plain_tensors
from runner.flops.plain_attention import Scores
from runner.flops.routing import Choice, Gate, Routed
from runner.flops.values import storage_id
from runner.flops.work import Entry
from runner.torch_private import autograd

Share = Fraction | int
WHOLE: frozenset[Gate] = frozenset()


@dataclass(eq=False, slots=True)
class Node:
    parents: list["Node"]
    reads: list[int]
    entry: Entry | None
    is_read_unseen: bool = False
    """By a call that has no node: a gradient's, or one that may read any tensor."""
    has_effect: bool = False
    """It sends a value where we cannot follow: to Python, to another rank, or into code that we do not see."""
    gives: int = 0
    """The elements of its output."""
    operands: dict["Node", int] | None = None
    """For a matmul, the elements that it takes from each parent."""
    rows: tuple[int, ...] = ()
    """For a matmul, how many rows and how many columns its result has over the whole batch."""
    gated: "Node | None" = None
    """The parent that a router's weights multiply."""
    gate: Gate | None = None
    share: Share = 1
    """Of this call's rows, those of tokens that were routed here."""


@dataclass(slots=True)
class Made:
    """What is known of a storage that the step has written."""

    node: Node
    alive: object
    is_blank: bool = False
    scores: Scores | None = None
    routed: Choice | Routed | None = None


def _carries_a_pattern(sources: list[Made | None]) -> bool:
    for source in sources:  # noqa: SIM110 (a generator takes three times as long)
        if source and (source.scores or source.routed):
            return True
    return False


class Dataflow:
    def __init__(self) -> None:
        self.notes: dict[str, None] = {}
        self._nodes: list[Node] = []
        self._made: dict[int, Made] = {}
        self.sees_everything = True
        """False once code that works on raw memory has shown itself."""

    def note(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[torch.Tensor],
        result: Any,
        entry: Entry | None,
    ) -> None:
        reads = list(map(storage_id, inputs))
        sources = list(map(self._made.get, reads))
        # Recomputation, unlike the rest of a backward pass, runs with gradients on.
        if not torch.is_grad_enabled() and autograd.current_node() is not None:
            for source in filter(None, sources):
                source.node.is_read_unseen = True
            return
        outputs = [result] if type(result) is torch.Tensor and result.is_meta else plain_tensors((result,))
        if operator.writes and not (outputs and operator.is_in_place):
            outputs = [*outputs, *operator.written(args, kwargs)]
        node = Node([source.node for source in sources if source], reads, entry)
        self._nodes.append(node)
        if not outputs or "c10d" in operator.name or (operator.is_copy and outputs[0].device != inputs[-1].device):
            node.has_effect = True
        if operator.reads_values:
            self._look_for_unseen_writes(inputs[operator.is_in_place :], sources[operator.is_in_place :], kwargs)
        made = [self._write(output, node, not operator.writes_values) for output in outputs]
        if not made:
            return
        node.gives = outputs[0].numel()
        if entry or operator.name in routing.CHOOSERS or _carries_a_pattern(sources):
            self._follow_patterns(operator, args, kwargs, inputs, sources, outputs, made)

    def _follow_patterns(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[torch.Tensor],
        sources: list[Made | None],
        outputs: list[torch.Tensor],
        made: list[Made],
    ) -> None:
        node = made[0].node
        if node.entry and node.gives and outputs[0].dim() > 1:
            node.operands = {source.node: each.numel() for source, each in zip(sources, inputs, strict=True) if source}
            node.rows = tuple(node.gives // length for length in outputs[0].shape[-2:])
        scores = [source.scores if source else None for source in sources]
        routed = [source.routed if source else None for source in sources]
        if node.entry and any(scores) and plain_attention.weighs_values(node.entry, inputs, scores, routed, self.notes):
            routed = [None] * len(inputs)
        if node.entry or any(scores):
            made[0].scores = plain_attention.follow(operator, args, kwargs, inputs, scores, outputs[0], node.entry)
        if operator.name in routing.CHOOSERS:
            for each, choice in zip(made, routing.choices(operator, inputs[0], outputs), strict=True):
                each.routed = choice
        elif any(routed):
            found = routing.follow(operator, inputs, routed, outputs[0], node.entry is not None, self.notes)
            made[0].routed, node.share = found.output, found.own_share
            if found.gate and (source := sources[found.gate.operand]):
                node.gated, node.gate = source.node, found.gate

    def note_whole_call(self, entry: Entry | None, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """Of a function that a formula counts. One that is not torch's own may write to any of its arguments."""
        reads = list(map(storage_id, [*inputs, *outputs]))
        sources = [source for source in map(self._made.get, reads) if source]
        node = Node([source.node for source in sources], reads, entry)
        node.has_effect = not (entry and outputs and "::" in entry.name)
        self._nodes.append(node)
        for source in sources:
            source.is_blank = False
        for output in outputs:
            self._write(output, node, is_blank=False)

    def keep_what_is_alive(self) -> None:
        """Before a call that may read any tensor."""
        for made in list(self._made.values()):
            made.node.is_read_unseen = True

    def _write(self, tensor: torch.Tensor, node: Node, is_blank: bool) -> Made:
        identity = storage_id(tensor)
        alive = weakref.ref(tensor.untyped_storage(), partial(self._made.pop, identity))
        made = self._made[identity] = Made(node, alive, is_blank)
        return made

    def _look_for_unseen_writes(self, tensors: list[torch.Tensor], sources: list[Made | None], kwargs: Any) -> None:
        """An extension fills memory that nobody wrote, and NumPy hands over a storage of a fixed size."""
        for tensor, source in zip(tensors, sources, strict=True):
            is_unseen = source.is_blank if source else tensor.is_cpu and not tensor.untyped_storage().resizable()
            if is_unseen and tensor.numel() and tensor is not kwargs.get("out"):
                self.sees_everything = False

    def shares_by_storage(self, shares: dict[Entry, Share]) -> dict[int, Share]:
        """Of what is read by calls that are needed only for the tokens that were routed to them."""
        routed = [(node, share) for node in self._nodes if node.entry and 0 < (share := shares.get(node.entry, 1)) < 1]
        return {storage: share for node, share in routed for storage in node.reads}

    def needs(self, results: list[torch.Tensor]) -> tuple[dict[Entry, Share], set[int]]:
        """The share of each call that is needed, where it is not all; and the storages that only unused calls read."""
        returned = [tensor for tensor in plain_tensors(results) if type(tensor) is torch.Tensor]
        sources = [self._made.get(storage_id(tensor)) for tensor in returned]
        self._look_for_unseen_writes(returned, sources, {})
        is_all_used = not (results and self.sees_everything)
        # What outlives the step, such as a cache or a gradient, is a result too.
        used = {made.node for made in list(self._made.values())}
        for source in filter(None, sources):
            source.node.has_effect = True
        wanted: dict[Node, frozenset[Gate]] = {}
        shares: dict[Entry, Share] = {}
        unread: set[int] = set()
        has_gates = any(node.gate or node.share != 1 for node in self._nodes)
        for node in reversed(self._nodes):
            if not (is_all_used or node.has_effect or node.is_read_unseen or node in used):
                if node.entry:
                    shares[node.entry] = 0
                    unread.update(node.reads)
                continue
            used.add(node)
            used.update(node.parents)
            if has_gates:
                _pass_back(node, wanted, shares)
        for node in used if unread else ():
            unread.difference_update(node.reads)
        return shares, unread


def _pass_back(node: Node, wanted: dict[Node, frozenset[Gate]], shares: dict[Entry, Share]) -> None:
    """A call whose every reader is behind a router's weights is needed only for the rows that those keep."""
    gates = WHOLE if node.has_effect else wanted.get(node, WHOLE)
    if node.entry:
        shares[node.entry] = min(1, sum(gate.share for gate in gates) if gates else 1, node.share)
    # What is broadcast or repeated to several experts is needed by one or another.
    keeps_rows = not node.entry or all(gate.rows in node.rows for gate in gates)
    for parent in node.parents:
        takes = node.operands[parent] if node.operands else node.gives
        asked = gates if keeps_rows and parent.gives >= takes else WHOLE
        if node.gate:
            asked = frozenset([node.gate]) if parent is node.gated else WHOLE
        before = wanted.get(parent, asked)
        wanted[parent] = asked | before if asked and before else WHOLE
