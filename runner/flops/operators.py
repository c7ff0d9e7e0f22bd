"""What the counter must know about an operator, worked out once from its schema and tags."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from runner.flops.catalog import holds_no_matrix_work, our_formula
from runner.flops.values import UNMARKED_POINTWISE
from runner.flops.work import Formula
from runner.torch_private import dispatch

Tag = torch.Tag
# For a torch with no such tag, matrix_free.py names the reductions.
ELEMENTWISE = (Tag.pointwise, getattr(Tag, "reduction", None))
SCALAR_TYPES = {int, float, bool, type(None)}
UNMARKED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes", "aten::lift_fresh"}
READ_NO_VALUES = ("_like", "::new_zeros", "::new_ones", "::new_full", "::new_empty", "::new_empty_strided")


@dataclass(eq=False, slots=True)
class Operator:
    op: Any
    call: Callable[..., Any]
    name: str
    """Without the overload, as in `aten::mm`."""
    formula: Formula | None
    is_view: bool
    is_composite: bool
    """Made of other operators, which the dispatcher shows everywhere but under `inference_mode`."""
    is_matrix_free: bool
    is_pointwise: bool
    writes: list[tuple[int, str]]
    is_in_place: bool
    """It changes the values of its first argument, and nothing else."""
    is_pure: bool
    """The layout of its results follows from that of its arguments, and it changes no layout."""
    is_replayable: bool
    is_copy: bool
    needs_values: bool
    reads_values: bool
    writes_values: bool

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if self.is_in_place and args:
            return plain_tensors(args[:1])
        given = [args[position] if position < len(args) else kwargs.get(name) for position, name in self.writes]
        return plain_tensors(given) if given else []


def plain_tensors(values: Any) -> list[torch.Tensor]:
    """The tensors among arguments or results that have a storage and strides."""
    found: list[torch.Tensor] = []
    for value in values:
        if (kind := type(value)) in SCALAR_TYPES:
            continue
        if kind is list or kind is tuple:
            found += plain_tensors(value)
        elif isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
            found.append(value)
    return found


@lru_cache(maxsize=4096)
def describe(op: dispatch.OpOverload) -> Operator:
    schema, tags = dispatch.schema_of(op), set(op.tags)
    name = schema.name
    writes = [
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    is_elementwise = not tags.isdisjoint(ELEMENTWISE)
    # The operator's own method would also tell of kernels that only the compiler uses.
    is_dispatched = dispatch.has_kernel(op.name())
    is_composite = is_dispatched and not is_elementwise and dispatch.has_kernel_for_key(op.name(), dispatch.COMPOSITE)
    relays_out = Tag.inplace_view in tags or name.startswith(("aten::resize", "aten::set_"))
    is_view = not is_composite and (op.is_view or name in UNMARKED_VIEWS or relays_out or op.namespace == "prim")
    is_in_place = [position for position, _ in writes] == [0]
    is_pure = op.namespace == "aten" and (is_in_place or not writes) and len(schema.returns) <= (1 if writes else 99)
    is_random = Tag.nondeterministic_seeded in tags or "empty" in name
    return Operator(
        op,
        dispatch.unwrapped_call(op),
        name,
        our_formula(op)[1],
        is_view,
        is_composite,
        is_view or op.is_view or is_elementwise or holds_no_matrix_work(name),
        Tag.pointwise in tags or name in UNMARKED_POINTWISE,
        writes,
        is_in_place,
        is_pure,
        is_replayable=is_pure and not is_random and not name.startswith(("aten::_foreach", "aten::_fused")),
        is_copy=name in ("aten::_to_copy", "aten::copy_"),
        needs_values=not writes and not tags.isdisjoint((Tag.data_dependent_output, Tag.dynamic_output_shape)),
        reads_values=not name.endswith(READ_NO_VALUES),
        writes_values="empty" not in name,
    )
