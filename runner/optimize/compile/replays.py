"""Decides which blocks run as CUDA graphs: those whose kernels take the host about as long to launch as to run.

The graphs keep their pool of memory between steps. So all are dropped as soon as a call does not fit them, and are
captured again once the calls have been alike for a while.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from runner.accuracy.samples import Sample
from runner.optimize.compile.capture import Captured, why_not_capturable
from runner.optimize.compile.chain import Chain
from runner.optimize.compile.graphs import Runnable
from runner.optimize.compile.keys import nodes_of
from runner.optimize.first_use import difference
from runner.optimize.ops.witness import Witness
from runner.tensors import tensors_in
from runner.torch_private import operators, storages, tensors

NAME = "graphs"
FIRST_PATIENCE, PATIENCE_GROWS_BY = 3, 4
"""How many like calls of a block come before its capture. The last is timed: the first two wait for cudaMalloc."""
REPLAYS_THAT_PAY = 20
MOST_DEVICE_TO_HOST, MOST_WHERE_MEMORY_GROWS, MOST_AFTER_GRAPHS = 3, 1.5, 6
MOST_TIMINGS, MOST_BLOCKS = 64, 4096
MOST_SHARE_OF_MEMORY = 0.6


@dataclass(eq=False)
class Graph:
    """One of Dynamo's. The copies of a block share it."""

    compiled: Runnable
    target: str


def replayed(current: Callable[[], "Replays | None"], traced: GraphModule, compiled: Runnable, target: str) -> Runnable:
    """Dynamo keeps this for good, so it asks at each call who holds the graphs' tensors."""
    graph = Graph(compiled, target)

    def call(*args: Any) -> Any:
        replays = current()
        return replays.call(graph, args) if replays else compiled(*args)

    # Each rank decides alone, and a trial run of a collective would leave the others waiting.
    return compiled if any("c10d" in str(node.target) for node in nodes_of(traced)) else call


@dataclass
class _Call:
    """What is known of a graph at certain sizes."""

    timings: list[tuple[float, torch.cuda.Event, torch.cuda.Event]] = field(default_factory=list)
    activation_bytes: int = 0
    is_worthwhile: bool | None = None


@dataclass
class _Block:
    kind: tuple[object, ...]
    calls: int = 0
    captured: Captured | None = None


class Replays:
    def __init__(self, device: torch.device, witness: Witness, is_watched: Callable[[], bool] = bool) -> None:
        """While `is_watched`, the blocks run as they are."""
        self._is_watched = is_watched
        self._device, self._witness, self._modes = device, witness, operators.mode_counter()
        self._blocks: dict[tuple[int, ...], _Block] = {}
        self._calls: dict[tuple[object, ...], _Call] = {}
        self._chain: Chain | None = None
        self._patience, self._replays, self._may_lend = FIRST_PATIENCE, 0, True

    def call(self, graph: Graph, args: Sequence[Any]) -> Any:
        weights = tuple([each.data_ptr() for each in args if isinstance(each, nn.Parameter)])
        if self._modes() or self._is_watched():
            self.make_room()
            return graph.compiled(*args)
        if not (weights and self._may_replay()):
            return graph.compiled(*args)
        kind, block = (graph, *[each for each in args if not isinstance(each, Tensor)]), self._blocks.get(weights)
        if not block or block.kind != kind or (block.captured and not block.captured.takes(args)):
            del block
            if self._chain or len(self._blocks) + len(self._calls) > MOST_BLOCKS:
                self.drop()
            block = self._blocks[weights] = _Block(kind)
        block.calls += 1
        if not block.captured:
            known = self._calls.setdefault(kind, _Call())
            if block.calls <= self._patience:
                return _timed(graph.compiled, args, known) if block.calls == self._patience else graph.compiled(*args)
            if self._chain and not self._chain.may_grow and known.is_worthwhile is not False:
                self.drop()
                return graph.compiled(*args)
            if not self._is_worthwhile(graph, args, known):
                return graph.compiled(*args)
            assert self._chain
            block.captured = Captured(graph.compiled, args, self._chain)
            self._witness.expect(graph.target, "CUDA graphs", NAME, lambda: 1, ran=True)
        self._replays += 1
        return block.captured(*args)

    def drop(self) -> None:
        """A backward pass that is still to come keeps its activations."""
        captured = sum(bool(each.captured) for each in self._blocks.values())
        self._blocks, self._calls = {}, {}
        if self._chain:
            self._chain.close()
            has_paid = self._replays >= REPLAYS_THAT_PAY * captured
            self._patience = FIRST_PATIENCE if has_paid else self._patience * PATIENCE_GROWS_BY
            self._may_lend &= not self._chain.lender.was_exposed
            self._chain, self._replays = None, 0
            torch.cuda.empty_cache()

    def make_room(self) -> None:
        """For a pass that does not use the graphs, and needs memory of its own."""
        if self._chain:
            self.drop()

    def _may_replay(self) -> bool:
        """Checkpointing means to free the activations, and graphs that share memory must share a stream."""
        is_usual = torch.cuda.current_stream() == torch.cuda.default_stream(self._device)
        return is_usual and torch.is_grad_enabled() and tensors.saves_plainly()

    def _is_worthwhile(self, graph: Graph, args: Sequence[Any], known: _Call) -> bool:
        if known.is_worthwhile is None:
            known.is_worthwhile = False
            if not (known.timings and any(each.requires_grad for each in tensors_in(args)) and storages.can_lend()):
                return False
            known.timings[-1][2].synchronize()
            on_device = min(start.elapsed_time(end) for _, start, end in known.timings) / 1e3
            on_host = min(seconds for seconds, _, _ in known.timings)
            grad_bytes = sum(each.nbytes for each in args if isinstance(each, nn.Parameter) and each.requires_grad)
            if graphs_pay(on_device, on_host, grad_bytes, known.activation_bytes, bool(self._chain)):
                if reason := why_no_room(self._device) or _why_not(graph.compiled, args, self._device):
                    self._witness.pass_over(graph.target, NAME, reason)
                else:
                    self._chain = self._chain or Chain(self._device, self._may_lend)
                    # This gives the stream its workspaces, which must not lie where an activation does.
                    why_not_capturable(graph.compiled, args, self._chain.stream)
                known.is_worthwhile = not reason
                # The activations move into the pool, and their old memory would lie idle.
                torch.cuda.empty_cache()
        return bool(known.is_worthwhile)


def graphs_pay(on_device: float, on_host: float, grad_bytes: int, activation_bytes: int, follows_graphs: bool) -> bool:
    """Of a block's forward pass."""
    # With gradients as large as an MoE's, the pool outgrows the activations.
    if 2 * grad_bytes > activation_bytes:
        return on_device < on_host * MOST_WHERE_MEMORY_GROWS
    # A block with no graph between two that have one costs a copy into the pool in each pass.
    return on_device < on_host * (MOST_AFTER_GRAPHS if follows_graphs else MOST_DEVICE_TO_HOST)


def why_no_room(device: torch.device) -> str | None:
    room = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    is_tight = torch.cuda.max_memory_allocated(device) > MOST_SHARE_OF_MEMORY * room
    return f"the step takes over {MOST_SHARE_OF_MEMORY:.0%} of the memory, and they need more" if is_tight else None


def _why_not(compiled: Runnable, args: Sequence[Any], device: torch.device) -> str | None:
    """Tries graphs of the block alone, since a chain of several runs only as a whole."""
    with closing(Chain(device, may_lend=False)) as chain:
        if reason := why_not_capturable(compiled, args, chain.stream):
            return reason
        found = _difference(Captured(compiled, args, chain), compiled, args)
    return found and f"at their first use they were wrong: {found}"


def _difference(captured: Captured, compiled: Runnable, args: Sequence[Any]) -> str | None:
    def with_weights(function: Runnable, *others: Any) -> Any:
        return function(*(args[at] if at in captured.weights else each for at, each in enumerate(others)))

    call = Sample.as_called([None if at in captured.weights else each for at, each in enumerate(args)])
    weights = {f"argument {at}": args[at] for at in captured.weights}
    return difference(partial(with_weights, captured), partial(with_weights, compiled), call, weights)


def _timed(compiled: Runnable, args: Sequence[Any], known: _Call) -> Any:
    if known.is_worthwhile is not None or len(known.timings) >= MOST_TIMINGS:
        return compiled(*args)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    allocated = torch.cuda.memory_allocated()
    start.record()
    began = time.perf_counter()
    outputs = compiled(*args)
    seconds = time.perf_counter() - began
    end.record()
    known.timings.append((seconds, start, end))
    known.activation_bytes = max(known.activation_bytes, torch.cuda.memory_allocated() - allocated)
    return outputs
