"""The CUDA graphs of one training step, in their order, on one pool of memory.

Each is captured when its turn comes, so the pool is used as an eager step would use it: gradients take the place of
activations that are no longer needed. That is safe only if they are replayed in the same order.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from runner.optimize.compile.loans import Buffer, Lender, Loan, borrowed, flat, hand_out, vacate
from runner.tensors import span_of

SMALL_POOLS_BLOCK = 2**21
"""The allocator keeps small tensors apart, in segments of this size."""


class Input(NamedTuple):
    buffer: Buffer
    offset: int
    layout: tuple[object, ...]
    target: Tensor | None
    """What it is copied to. None where the buffer holds it already."""


@dataclass
class Link:
    """One graph."""

    place: int
    graph: torch.cuda.CUDAGraph
    inputs: list[Input]
    overwrites: list[Buffer]
    """Those that were free from this graph on."""
    loans: list[Loan]
    order: list[tuple[int, int]]
    """Each result's loan, and its place in that."""

    def takes(self, given: Sequence[Tensor]) -> bool:
        return all(
            (each.shape, each.stride(), each.dtype) == layout
            and (target is not None or buffer.offset_of(each) == offset)
            for each, (buffer, offset, layout, target) in zip(given, self.inputs, strict=True)
        )


class _Lease:
    """A stream for one chain, until its last graph is freed.

    cuBLAS has a workspace for each stream. An older torch keeps it for good, and a newer one frees it with any graph.
    """

    _idle: ClassVar[dict[torch.device, list[torch.cuda.Stream]]] = {}

    def __init__(self, device: torch.device) -> None:
        idle = self._idle.setdefault(device, [])
        self.stream = idle.pop() if idle else torch.cuda.Stream(device)
        weakref.finalize(self, idle.append, self.stream)


class Chain:
    def __init__(self, device: torch.device, may_lend: bool) -> None:
        self._lease, self._pool, self._may_lend = _Lease(device), torch.cuda.graph_pool_handle(), may_lend
        self.stream = self._lease.stream
        self.lender = Lender()
        self.links: list[Link] = []
        self.waiting: weakref.WeakSet[object] = weakref.WeakSet()
        """The forward passes whose backward pass may still come."""
        self.kept: list[dict[int, Tensor]] = []
        """The owners of saved activations. Each table is emptied once the pool may reuse its memory."""
        self.is_broken = False
        self._next, self._owned, self._is_sealed = 0, list[Buffer](), False

    @property
    def may_grow(self) -> bool:
        """The pool knows what is free only at the end of the chain, in the step that captures it."""
        return not (self._is_sealed or self.is_broken or self.lender.was_exposed)

    def is_turn_of(self, link: Link) -> bool:
        return not self.is_broken and (link.place == self._next or not (link.place or self.waiting))

    def capture(self, given: Sequence[Tensor], work: Callable[[list[Tensor]], Sequence[Tensor]]) -> Link:
        """`work` gets tensors of the pool for those that are `given`. Its results own their memory no longer."""
        found = [self._find(each) for each in given]
        overwrites = [buffer for buffer in self._owned if not buffer.is_in_use()]
        self._owned = [buffer for buffer in self._owned if buffer not in overwrites]
        for buffer in overwrites:
            buffer.disown()
        with _capturing(self._lease, self._pool) as graph:
            statics = [
                _within(place, each) if place else each.new_empty_strided(each.shape, each.stride())
                for place, each in zip(found, given, strict=True)
            ]
            taken = {*(buffer.owner for buffer in self._owned), *(each.untyped_storage() for each in statics)}
            # A residual's gradient may be the incoming one itself.
            results = [x.clone() if x.untyped_storage() in taken else x for x in work([each.data for each in statics])]
        inputs = []
        for place, static in zip(found, statics, strict=True):
            buffer, offset = place or (Buffer(static.untyped_storage()), 0)
            layout = (static.shape, static.stride(), static.dtype)
            inputs.append(Input(buffer, offset, layout, None if place else flat(borrowed(static))))
            self._owned += [] if place else [buffer]
        by_storage: dict[object, list[Tensor]] = {}
        order = []
        for each in results:
            alike = by_storage.setdefault(each.untyped_storage(), [])
            order.append((list(by_storage).index(each.untyped_storage()), len(alike)))
            alike.append(each)
        loans = [Loan(alike, graph, self._may_lend) for alike in by_storage.values()]
        for each in results:
            each.data = borrowed(each)
        self._owned += loans
        self.lender.loans += loans
        self.links.append(Link(len(self.links), graph, inputs, overwrites, loans, order))
        return self.links[-1]

    def replay(self, link: Link, given: Sequence[Tensor]) -> list[Tensor]:
        if link.place < self._next:
            vacate(self.lender.loans)
            if not self._is_sealed:
                self._seal()
                self._occupy()
        vacate(link.overwrites)
        for each, (buffer, _, _, target) in zip(given, link.inputs, strict=True):
            if target is not None:
                target.copy_(each.as_strided(target.shape, (1,)))
                buffer.mirror(each)
        link.graph.replay()
        self._next = link.place + 1
        results = hand_out(link.loans)
        return [results[loan][at] for loan, at in link.order]

    def close(self) -> None:
        """No graph runs any more, so the activations stay as they are for a backward pass that is still to come."""
        self.is_broken = True
        self._seal()
        self.lender.close()

    def _seal(self) -> None:
        for kept in self.kept:
            kept.clear()
        for buffer in self._owned:
            buffer.disown()
        self.kept, self._owned, self._is_sealed = [], [], True

    def _occupy(self) -> None:
        """Take the pool's free blocks, so that torch's count of allocated memory holds all that the graphs use."""
        sizes = free_blocks(lambda segment: tuple(segment["segment_pool_id"]) == self._pool)
        with warnings.catch_warnings(action="ignore"), _capturing(self._lease, self._pool) as empty_graph:
            self._filling = empty_graph, [torch.empty(n, dtype=torch.uint8, device=self.stream.device) for n in sizes]

    def _find(self, tensor: Tensor) -> tuple[Buffer, int] | None:
        for buffer in self._owned:
            offset = buffer.offset_of(tensor)
            if offset is not None and 0 <= offset <= buffer.size - span_of(tensor) * tensor.element_size():
                return buffer, offset
        return None


def free_blocks(wanted: Callable[[dict[str, Any]], bool]) -> list[int]:
    """The sizes of the large ones in those segments. Asked for in this order, each is served by a block of its size."""
    blocks = [block for segment in torch.cuda.memory_snapshot() if wanted(segment) for block in segment["blocks"]]
    sizes = [block["size"] for block in blocks if block["state"] == "inactive" and block["size"] > SMALL_POOLS_BLOCK]
    return sorted(sizes, reverse=True)


def _within(place: tuple[Buffer, int], like: Tensor) -> Tensor:
    buffer, offset = place
    assert buffer.owner is not None
    return like.new_empty(0).set_(buffer.owner, offset // like.element_size(), like.shape, like.stride())


@contextmanager
def _capturing(lease: _Lease, pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    """`torch.cuda.graph` would wait for the device and empty the allocator's cache for each block."""
    graph = torch.cuda.CUDAGraph()
    vars(graph)["lease"] = lease
    with on_stream(lease.stream):
        # A data loader's thread may pin memory meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)
