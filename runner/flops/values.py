"""The values of meta tensors that come from known ones: positions, masks, lengths and offsets.

Nothing is computed until a value is asked for. Contents belong to a storage, so views need no tracking.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, TypeVar

import torch
from torch.fx.node import map_aggregate

from runner.torch_private import dispatch

Answer = TypeVar("Answer")
storage_id: Callable[[torch.Tensor], int] = dispatch.storage_id

MOST_BYTES = 2**30
"""Of one value that is computed whole. A larger one can still be read in parts, if pointwise operators made it."""
UNMARKED_POINTWISE = {
    f"aten::{name}{in_place}"
    for name in (
        "_to_copy",
        "clone",
        "where",
        "masked_fill",
        "rsub",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "gelu",
        "silu",
    )
    for in_place in ("", "_")
}


class Certainty(IntEnum):
    EXACT = 0
    BIAS_LEFT_OUT = 1
    """An unknown term was taken as zero. It serves only to tell which pairs an additive mask hides."""
    ASSUMED = 2
    """It stands in for a top-k choice. It serves to let the step go on, and to tell how many experts are chosen."""


@dataclass(slots=True)
class Snapshot:
    """A tensor as it was when an operator read it."""

    contents: Contents
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.stride)

    def real(self) -> torch.Tensor:
        return self.over(self.contents.storage())


@dataclass(eq=False)
class Contents:
    source: Callable[[], torch.UntypedStorage] | torch.UntypedStorage
    certainty: Certainty = Certainty.EXACT
    nbytes: int = 0
    made_by: Replay | None = None
    """The call that filled the whole storage, with the result's `shape` and `stride`."""
    shape: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    constant: float | None = None
    """What each element of an unknown tensor is taken to be."""
    answers: dict[Any, Any] = field(default_factory=dict)

    def storage(self) -> torch.UntypedStorage:
        if not isinstance(self.source, torch.UntypedStorage):
            if self.nbytes > MOST_BYTES:
                raise RuntimeError("The value is too large to compute whole.")
            self.source, self.made_by = self.source(), None  # which lets go of all that it was computed from
        return self.source


KNOWN: dict[int, tuple[Contents, weakref.ref[torch.UntypedStorage]]] = {}
"""By storage. It holds only while a counter sees every write, and is cleared after."""


def _assign(tensor: torch.Tensor, contents: Contents) -> None:
    storage, identity = tensor.untyped_storage(), storage_id(tensor)
    contents.nbytes = storage.nbytes()
    if contents.made_by and tensor.nbytes == contents.nbytes:
        contents.shape, contents.stride = tuple(tensor.shape), tensor.stride()
    else:
        contents.made_by = None
    KNOWN[identity] = contents, weakref.ref(storage, lambda _: KNOWN.pop(identity, None))


def forget(tensor: torch.Tensor) -> None:
    KNOWN.pop(storage_id(tensor), None)


def is_known(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta or storage_id(tensor) in KNOWN


def certainty_of(tensor: torch.Tensor) -> Certainty:
    known = KNOWN.get(storage_id(tensor)) if tensor.is_meta else None
    return known[0].certainty if known else Certainty.EXACT


def values_of(
    tensor: torch.Tensor,
    at_worst: Certainty = Certainty.EXACT,
    read: Callable[[Snapshot], torch.Tensor] = Snapshot.real,
) -> torch.Tensor | None:
    """A real tensor with the same values, or None where they cannot be known. Do not write to it."""
    if isinstance(tensor, dispatch.FakeTensor):
        return None
    if not tensor.is_meta:
        return tensor
    if is_known(tensor) and certainty_of(tensor) <= at_worst:
        # The CPU may lack a kernel or the memory, and a long chain of operators may not unwind.
        with suppress(RuntimeError), dispatch.modes_off(), dispatch.functorch_off():
            return read(_snapshot(tensor))
    return None


def asked_once(tensor: torch.Tensor, question: Hashable, answer: Callable[[], Answer]) -> Answer:
    """For what is worked out from a meta tensor's values, such as from the one mask that every layer is given."""
    if not tensor.is_meta or not is_known(tensor):
        return answer()
    snapshot = _snapshot(tensor)
    answers, key = (
        snapshot.contents.answers,
        (question, snapshot.dtype, snapshot.offset, snapshot.shape, snapshot.stride),
    )
    if key not in answers:
        answers[key] = answer()
    known: Answer = answers[key]
    return known


def _snapshot(tensor: torch.Tensor, contents: Contents | None = None) -> Snapshot:
    contents = contents or KNOWN[storage_id(tensor)][0]
    return Snapshot(contents, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def _snapshot_of_any(tensor: torch.Tensor, unknown_as: Certainty) -> Snapshot:
    if tensor.is_meta and is_known(tensor):
        return _snapshot(tensor)
    if tensor.is_meta:
        size, constant = tensor.untyped_storage().nbytes(), float(unknown_as == Certainty.ASSUMED)
        filled = partial(_filled, size, tensor.dtype, constant)
        return _snapshot(tensor, Contents(filled, unknown_as, size, constant=constant))
    # Copy on write would change the caller's tensor, and the caller may write to it before the value is asked for.
    kept = tensor.detach().to("cpu", copy=True)
    return _snapshot(kept, Contents(kept.untyped_storage()))


def _filled(size: int, dtype: torch.dtype, constant: float) -> torch.UntypedStorage:
    return torch.full((size // dtype.itemsize,), constant, dtype=dtype, device="cpu").untyped_storage()


def remember(
    tensor: torch.Tensor, compute: Callable[[], torch.Tensor], certainty: Certainty, made_by: Replay | None = None
) -> None:
    """Give a new meta tensor the values that `compute` returns."""
    shape, stride, dtype = tuple(tensor.shape), tensor.stride(), tensor.dtype

    def storage() -> torch.UntypedStorage:
        value = compute()
        if (value.dtype, value.stride(), value.storage_offset()) != (dtype, stride, 0):
            value = torch.empty_strided(shape, stride, dtype=dtype, device="cpu").copy_(value)
        return value.untyped_storage()

    _assign(tensor, Contents(storage, certainty, made_by=made_by))


class Replay:
    """A call on meta, kept so that it can be made on the CPU.

    An unknown argument is taken as zeros for `BIAS_LEFT_OUT`, and as ones for `ASSUMED`.
    """

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], unknown_as: Certainty) -> None:
        self.op, self._unknown_as = op, unknown_as
        on_cpu = {**kwargs, "device": torch.device("cpu")} if "device" in kwargs else kwargs
        self.certainty = Certainty.EXACT
        self.args, self.kwargs = map_aggregate((args, on_cpu), self._hold)

    def _hold(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        snapshot = _snapshot_of_any(argument, self._unknown_as)
        self.certainty = max(self.certainty, snapshot.contents.certainty)
        return snapshot

    def __call__(self, first: torch.Tensor | None = None) -> Any:
        given = self.args if first is None else (first, *self.args[1:])
        args, kwargs = dispatch.tree_map_only(Snapshot, Snapshot.real, (given, self.kwargs))
        return self.op(*args, **kwargs)

    def gives(self, outputs: list[torch.Tensor]) -> None:
        for position, output in enumerate(outputs):
            remember(output, lambda at=position: dispatch.tree_leaves(self())[at], self.certainty, self)  # type: ignore[misc]

    def writes(self, first: torch.Tensor) -> None:
        """The call changed its first argument in place."""
        before: Snapshot = self.args[0]

        def storage() -> torch.UntypedStorage:
            changed: torch.UntypedStorage = before.contents.storage().clone()
            self(before.over(changed))
            return changed

        _assign(first, Contents(storage, self.certainty, made_by=self))
