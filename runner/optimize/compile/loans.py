"""Lends the results of CUDA graphs to the user's code with no copy, and takes care that none is overwritten.

Before a graph writes to memory that is still lent, the storage moves to memory of its own, with all its views.
From then on that result is copied out.
"""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, UntypedStorage

from runner.tensors import span_of
from runner.torch_private import storages, tensors
from runner.undo import UndoLog


def borrowed(tensor: Tensor) -> Tensor:
    """The same memory, without owning it."""
    storage = tensor.untyped_storage()
    return _on(storages.at_address(storage.data_ptr(), storage.device, storage.nbytes()), tensor)


def flat(tensor: Tensor) -> Tensor:
    """All the memory from its first element to its last. Compiled code relies on its strides, whatever they are."""
    return tensor.as_strided((span_of(tensor),), (1,))


def _on(storage: UntypedStorage, like: Tensor) -> Tensor:
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride()).data


class Buffer:
    """Memory of the graphs' pool that holds the values of a tensor outside them, its twin."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.address, self.size = storage.data_ptr(), storage.nbytes()
        self.owner: UntypedStorage | None = storage
        """Until the pool may give the memory to a later graph."""
        self._twin: tuple[weakref.ref[UntypedStorage], int, int | None] | None = None

    def mirror(self, twin: Tensor) -> None:
        self._twin = weakref.ref(twin.untyped_storage()), twin.data_ptr(), tensors.version_of(twin)

    def offset_of(self, tensor: Tensor) -> int | None:
        """Where it holds this tensor's values, in bytes."""
        if not self._twin:
            return None
        storage, start, version = self._twin
        is_twin = storage() is tensor.untyped_storage() and version == tensors.version_of(tensor)
        return tensor.data_ptr() - start if is_twin else None

    def is_in_use(self) -> bool:
        return bool(self._twin and self._twin[0]() is not None)

    def disown(self) -> None:
        self.owner = None

    def vacate(self) -> None:
        """A graph is about to write here."""


class Loan(Buffer):
    """Some results of a graph, all on one storage."""

    def __init__(self, results: Sequence[Tensor], pool: object, may_lend: bool) -> None:
        super().__init__(storage := results[0].untyped_storage())
        self._sources = list(map(borrowed, results))
        first = self._sources[0]
        self._is_one = len(results) == 1 and first.nbytes == self.size == span_of(first) * first.element_size()
        self.whole = first if self._is_one else first.new_empty(0, dtype=torch.uint8).set_(first.untyped_storage())
        self.lent: UntypedStorage | None = storage if may_lend and self.size else None
        self._identity, self._templates = (
            storages.identity(storage),
            [each.data for each in results if self.lent is not None],
        )
        if self.lent is not None:
            # The user's tensor may outlive the graphs.
            vars(storage)["pool"] = pool

    def lend(self) -> list[Tensor] | None:
        if self.lent is not None and self.lent.data_ptr() != self.address:
            self._end()
        return [each.data for each in self._templates] or None

    def views_of(self, copy: Tensor) -> list[Tensor]:
        """The results, in a copy of `whole`."""
        views = [copy.data] if self._is_one else [_on(copy.untyped_storage(), each) for each in self._sources]
        self.mirror(copy.data)
        return views

    def offset_of(self, tensor: Tensor) -> int | None:
        if self.lent is tensor.untyped_storage():
            return tensor.data_ptr() - self.address
        return super().offset_of(tensor)

    def is_in_use(self) -> bool:
        if self.lent is None:
            return super().is_in_use()
        return bool(storages.use_count(self._identity) > 1 + len(self._templates))

    def disown(self) -> None:
        if self.owner is not None and self.owner is self.lent and self.lent.data_ptr() == self.address:
            storages.free_in_place(self._identity)
        self.owner = None

    def vacate(self) -> None:
        if self.lent is not None and self.is_in_use():
            self.move_out()

    def move_out(self) -> None:
        assert self.lent is not None
        device = self.lent.device
        streams: Any = torch.get_device_module(device)
        # Any stream may be at work on it, and the copy belongs to the one that the graphs run on.
        with streams.stream(streams.default_stream(device)) if device.type == "cuda" else nullcontext():
            streams.synchronize(device)
            self.lent.resize_(self.lent.nbytes())
            streams.synchronize(device)
        self._end()

    def _end(self) -> None:
        del vars(self.lent)["pool"]
        self.owner, self.lent, self._templates = None, None, []


def hand_out(loans: Sequence[Loan]) -> list[list[Tensor]]:
    """The results of each, as new tensors."""
    found = [loan.lend() for loan in loans]
    if copies := {at: torch.empty_like(loans[at].whole) for at, each in enumerate(found) if each is None}:
        for dtype in {copy.dtype for copy in copies.values()}:
            alike = [at for at, copy in copies.items() if copy.dtype == dtype]
            tensors.foreach_copy_([copies[at] for at in alike], [loans[at].whole for at in alike])
    return [each or loans[at].views_of(copies[at]) for at, each in enumerate(found)]


def vacate(buffers: Iterable[Buffer]) -> None:
    for buffer in buffers:
        buffer.vacate()


class Lender:
    """While one is open, a lent tensor moves out before another stream, library or process learns its address."""

    _open: ClassVar[weakref.WeakSet["Lender"]] = weakref.WeakSet()
    _watching: ClassVar[UndoLog] = UndoLog()

    def __init__(self) -> None:
        self.loans: list[Loan] = []
        self.was_exposed = False
        if not self._open:
            storages.watch_addresses(self._before_exposing, self._watching)
        self._open.add(self)
        weakref.finalize(self, self._stop_if_last)

    def close(self) -> None:
        vacate(self.loans)
        self._open.discard(self)
        self._stop_if_last()

    @classmethod
    def _stop_if_last(cls) -> None:
        if not list(cls._open):
            cls._watching.unwind()

    @classmethod
    def _before_exposing(cls, storage: UntypedStorage) -> None:
        for lender in cls._open if hasattr(storage, "pool") else ():
            for loan in lender.loans:
                if loan.lent is storage:
                    lender.was_exposed = True
                    loan.move_out()
