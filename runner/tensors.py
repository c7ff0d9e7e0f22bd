"""What a tensor is made of."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import finalize

import torch

from runner.formats import WeightFormat
from runner.torch_private import dispatch
from runner.torch_private.tensors import sparse_parts

_STORED_AS: dict[int, WeightFormat] = {}
"""By the id of a storage. A count asks for every tensor, and a weak dictionary is slow to say that it is empty."""


def mark_stored(weight: torch.Tensor, format: WeightFormat) -> None:
    """Have a weight on meta, and its views, counted and sized in a quantised format."""
    storage = weight.untyped_storage()
    _STORED_AS[id(storage)] = format
    finalize(storage, _STORED_AS.pop, id(storage), None)


def stored_format(tensor: torch.Tensor) -> WeightFormat | None:
    is_marked = _STORED_AS and tensor.is_meta and tensor.layout is torch.strided
    return _STORED_AS.get(id(tensor.untyped_storage())) if is_marked else None


def as_stored(tensor: torch.Tensor, nbytes: int) -> int:
    """What so many bytes of the tensor take in the format that it is marked with."""
    format = stored_format(tensor) if _STORED_AS else None
    return round(nbytes // tensor.itemsize * format.bits / 8) if format else nbytes


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in dispatch.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_unread(tensor: torch.Tensor) -> bool:
    """Whether these are logits that a fused loss has spared. They take no memory until something reads them."""
    return bool(getattr(tensor, "is_unread", False))


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


def plain_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The dense tensors that hold the data: a quantised weight's integers and scales, or a DTensor's local shard."""
    wrapper: Any = tensor
    if is_unread(tensor):
        return
    if hasattr(tensor, "__tensor_flatten__"):
        for name in wrapper.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), torch.Tensor):
                yield from plain_parts(part)
    elif tensor.is_sparse:
        yield from sparse_parts(tensor)
    elif tensor.is_mkldnn:
        yield tensor.to_dense()
    elif tensor.is_nested or tensor.layout != torch.strided:
        yield tensor.values()
    elif not torch.nn.parameter.is_lazy(tensor):
        yield tensor


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard on this rank, which shares its memory. Any other tensor is its own."""
    sharded: Any = tensor
    if not hasattr(tensor, "to_local"):
        return tensor
    with torch.no_grad():
        local: torch.Tensor = sharded.to_local()
    return local


def span_of(tensor: torch.Tensor) -> int:
    """The elements of memory from its first to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def storages_of(tensors: Iterable[torch.Tensor]) -> set[torch.UntypedStorage]:
    return {part.untyped_storage() for tensor in tensors for part in plain_parts(tensor)}


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """The memory that they take at least. Views of one storage count for no more than it holds."""
    viewed: dict[torch.UntypedStorage, tuple[torch.Tensor, int]] = {}
    for tensor in tensors:
        for part in plain_parts(tensor):
            storage = part.untyped_storage()
            viewed[storage] = part, viewed.get(storage, (part, 0))[1] + part.nbytes
    return sum(as_stored(part, min(nbytes, storage.nbytes())) for storage, (part, nbytes) in viewed.items())
