"""Bytes: those that each operator moves when run alone, and those that no fusion could save."""

from collections import Counter
from math import prod
from typing import Any

import torch

from runner.flops.operators import Operator, plain_tensors
from runner.flops.values import storage_id

# These touch only the elements of their first argument that the others select.
GATHERS = {
    f"aten::{name}"
    for name in (
        *("embedding", "_embedding_bag", "_embedding_bag_forward_only", "index", "_unsafe_index", "index_select"),
        *("gather", "take", "masked_select", "nll_loss_forward", "nll_loss2d_forward", "grid_sampler_2d"),
        *("tril", "triu", "trace", "searchsorted", "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    )
}
SCATTERS = {
    f"aten::{name}_"
    for name in (
        *("index_put", "_index_put_impl", "index_copy", "index_add", "index_fill", "index_reduce", "put"),
        *("scatter", "scatter_add", "scatter_reduce", "masked_fill", "masked_scatter"),
    )
}
OVERWRITES = {"aten::copy_", "aten::fill_", "aten::zero_", "aten::normal_", "aten::uniform_", "aten::bernoulli_"}
GROUPED = {"aten::_grouped_mm", "aten::_scaled_grouped_mm", "aten::_scaled_grouped_mm_v2"}
PAGED = {"aten::_flash_attention_forward", "aten::_flash_attention_forward_no_dropout_inplace"}


def size(tensor: torch.Tensor) -> int:
    """The bytes of its distinct elements: a broadcast dimension takes none."""
    if tensor.is_contiguous():
        return tensor.nbytes
    distinct = prod(length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return min(distinct * tensor.itemsize, tensor.nbytes, tensor.untyped_storage().nbytes())


class Traffic:
    """Whatever is uncertain counts for nothing here, since a bound rests on it."""

    def __init__(self) -> None:
        self._made: set[int] = set()
        self._read: dict[int, tuple[int, str]] = {}
        self._written: dict[int, tuple[int, str]] = {}

    def note(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor], result: Any
    ) -> int:
        """Take note of a call that ran, and give the bytes that it moved."""
        name, written = operator.name, 0
        if not operator.writes:
            for output in plain_tensors((result,)):
                self._made.add(storage_id(output))
                written += size(output) * operator.writes_values
        elif name in SCATTERS:
            return 2 * self._touch(self._read, name, inputs[1:])
        else:
            written = self._touch(self._written, name, operator.written(args, kwargs))
        if not operator.reads_values:
            return written
        if name in OVERWRITES or name in GATHERS:
            gathered = min(written, size(inputs[0])) if inputs and name in GATHERS else 0
            return written + gathered + self._touch(self._read, name, inputs[1:])
        if name in GROUPED:
            # Every token may go to one expert.
            self._touch(self._read, name, [each[0] if each.dim() == 3 else each for each in inputs if each.numel()])
        elif name.startswith("aten::") and name not in PAGED:
            if "out" in kwargs:
                inputs = [tensor for tensor in inputs if tensor is not kwargs["out"]]
            return written + self._touch(self._read, name, inputs)
        return written + sum(map(size, inputs))

    def _touch(self, touched: dict[int, tuple[int, str]], name: str, tensors: list[torch.Tensor]) -> int:
        total = 0
        for tensor in tensors:
            total += (moved := size(tensor))
            # Views of one storage may overlap, so only the largest is certain.
            if (storage := storage_id(tensor)) not in self._made and moved > touched.get(storage, (0,))[0]:
                touched[storage] = moved, name
        return total

    def unavoidable(self, unread: set[int]) -> Counter[str]:
        """By operator: one read of what was there before the step, and one write of what the step changed of it."""
        by_operator: Counter[str] = Counter()
        read = [touch for storage, touch in self._read.items() if storage not in unread]
        for moved, name in (*read, *self._written.values()):
            by_operator[name] += moved
        return by_operator

    def new_bytes(self, tensors: list[torch.Tensor]) -> int:
        """The size of those that the step made."""
        sizes = {storage_id(tensor): size(tensor) for tensor in plain_tensors(tensors) if type(tensor) is torch.Tensor}
        return sum(moved for storage, moved in sizes.items() if storage in self._made)
