"""Bytes: those that each operator moves when run alone, and those that no fusion could save."""

from collections import Counter
from collections.abc import Callable, Mapping
from fractions import Fraction
from itertools import pairwise
from math import prod
from typing import Any

import torch

from runner.flops.operators import Operator, plain_tensors
from runner.flops.values import storage_id, values_of
from runner.flops.work import EXPECTED_EXPERTS
from runner.tensors import as_stored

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
GROUPED |= {"transformers::grouped_mm_fallback"}
# From so many tokens for each expert, all are read.
TOKENS_THAT_FILL_AN_EXPERT = 64
PAGED = {"aten::_flash_attention_forward", "aten::_flash_attention_forward_no_dropout_inplace"}


def size(tensor: torch.Tensor) -> int:
    """The bytes of its distinct elements: a broadcast dimension takes none."""
    if tensor.is_contiguous():
        return as_stored(tensor, tensor.nbytes)
    distinct = prod(length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return as_stored(tensor, min(distinct * tensor.itemsize, tensor.nbytes, tensor.untyped_storage().nbytes()))


def _picks_matrices(table: torch.Tensor, indices: list[torch.Tensor | None]) -> bool:
    return table.dim() == 3 and len(indices) == 1 and indices[0] is not None and indices[0].dtype != torch.bool


def _groups_with_rows(ends: list[int]) -> list[int]:
    return [group for group, (start, end) in enumerate(pairwise([0, *ends])) if end > start]


class Traffic:
    """Whatever is uncertain counts for nothing here, since a bound rests on it."""

    def __init__(self, tokens: int | None = None) -> None:
        """With the step's `tokens`, the experts that they choose count: on meta, as many as on average."""
        self.notes: dict[str, None] = {}
        self._tokens = tokens
        self._experts: dict[tuple[int, int], set[int]] = {}
        """By storage and size, the offsets of the matrices that were read out of a stack."""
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
        if name == "aten::index" and _picks_matrices(*args):
            self._read_experts(name, inputs[0], inputs[-1], inputs[-1].numel(), lambda chosen: chosen)
        if name in OVERWRITES or name in GATHERS:
            gathered = min(written, size(inputs[0])) if inputs and name in GATHERS else 0
            return written + gathered + self._touch(self._read, name, inputs[1:])
        if name in GROUPED:
            # Every token may go to one expert.
            for each in (each for each in inputs if each.numel() and storage_id(each) not in self._made):
                self._keep_larger(self._read, storage_id(each), size(each[0] if each.dim() == 3 else each), name)
            if [each.dim() for each in inputs[:2]] == [2, 3] and inputs[-1].dtype == torch.int32:
                self._read_experts(name, inputs[1], inputs[-1], len(inputs[0]), _groups_with_rows)
        elif name.startswith("aten::") and name not in PAGED:
            if "out" in kwargs:
                inputs = [tensor for tensor in inputs if tensor is not kwargs["out"]]
            return written + self._touch(self._read, name, inputs)
        return written + sum(map(size, inputs))

    def _read_experts(
        self,
        name: str,
        stack: torch.Tensor,
        routing: torch.Tensor,
        choices: int,
        chosen: Callable[[list[int]], list[int]],
    ) -> None:
        # Only a step that asks for it waits for the device to tell the routing.
        if not (tokens := self._tokens) or not stack.numel() or storage_id(stack) in self._made:
            return
        if (known := values_of(routing)) is not None:
            self._touch(self._read, name, [stack[expert] for expert in set(chosen(known.flatten().tolist()))])
        else:
            expected = size(stack) * self._share_chosen(choices / tokens / len(stack), tokens)
            self._keep_larger(self._read, storage_id(stack), round(expected), name)

    def _share_chosen(self, by_one_token: float, tokens: int) -> float:
        """Of the experts, on average."""
        if tokens > 1 and tokens * by_one_token < TOKENS_THAT_FILL_AN_EXPERT:
            self.notes[EXPECTED_EXPERTS] = None
        return 1 - (1 - min(1, by_one_token)) ** tokens

    def leave_unchosen(self, routed: Mapping[int, Fraction | int]) -> None:
        """For code that runs every expert in one product, as Llama 4's does. `routed` is one token's share of them."""
        for storage, (moved, name) in self._read.items():
            if self._tokens and name == "aten::bmm" and storage in routed:
                self._read[storage] = round(moved * self._share_chosen(float(routed[storage]), self._tokens)), name

    def _touch(self, touched: dict[int, tuple[int, str]], name: str, tensors: list[torch.Tensor]) -> int:
        total = 0
        for tensor in tensors:
            total += (moved := size(tensor))
            if (storage := storage_id(tensor)) not in self._made:
                matrices = self._matrices_read(tensor, storage) if touched is self._read else 1
                self._keep_larger(touched, storage, moved * matrices, name)
        return total

    def _matrices_read(self, tensor: torch.Tensor, storage: int) -> int:
        """Of a dense matrix out of a stack: how many of that size have been read, this one included."""
        if tensor.dim() != 2 or not (elements := tensor.numel()) or tensor.storage_offset() % elements:
            return 1
        if not (tensor.is_contiguous() or tensor.stride() == (1, len(tensor))):
            return 1
        offsets = self._experts.setdefault((storage, tensor.nbytes), set())
        offsets.add(int(tensor.storage_offset()) * tensor.itemsize)
        return len(offsets)

    @staticmethod
    def _keep_larger(touched: dict[int, tuple[int, str]], storage: int, moved: int, name: str) -> None:
        """Views of one storage may overlap, so only the largest is certain."""
        if moved > touched.get(storage, (0,))[0]:
            touched[storage] = moved, name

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
