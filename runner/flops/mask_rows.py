"""A tile of a mask on meta. A mask for 32,768 tokens takes gigabytes, so it is never computed whole."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from runner.flops.values import UNMARKED_POINTWISE, Certainty, Replay, Snapshot, values_of
from runner.torch_private import dispatch

COMPUTED_WHOLE_BYTES = 2**22
FILLS = {"aten::full", "aten::ones", "aten::zeros"}
TRIANGLES = {"aten::tril", "aten::triu", "aten::tril_", "aten::triu_"}


class Box(NamedTuple):
    """A part of a tensor of this shape."""

    shape: tuple[int, ...]
    starts: list[int]
    lengths: list[int]

    @classmethod
    def of_tile(cls, shape: tuple[int, ...], rows: slice, columns: slice) -> "Box":
        lengths = [*shape[:-2], rows.stop - rows.start, columns.stop - columns.start]
        return cls(shape, [*[0] * (len(shape) - 2), rows.start, columns.start], lengths)

    def of(self, tensor: Snapshot) -> Snapshot:
        """That part of the tensor as broadcast to the shape."""
        own = [stride if length > 1 else 0 for length, stride in zip(tensor.shape, tensor.stride, strict=True)]
        strides = (0,) * (len(self.shape) - len(own)) + tuple(own)
        offset = tensor.offset + sum(start * stride for start, stride in zip(self.starts, strides, strict=True))
        sizes = tuple(length if stride else 1 for length, stride in zip(self.lengths, strides, strict=True))
        return replace(tensor, offset=offset, shape=sizes, stride=strides)

    def diagonal_of(self, triangle: Replay) -> int:
        """The argument of `tril` or `triu` that does the same within the box."""
        return int(triangle.args[1] if len(triangle.args) > 1 else 0) + self.starts[-2] - self.starts[-1]


def tile_of(mask: torch.Tensor, shape: tuple[int, ...], rows: slice, columns: slice) -> torch.Tensor | None:
    """Of the mask as broadcast to `shape`, with each broadcast dimension at length 1."""
    values = values_of(mask, Certainty.ASSUMED, lambda whole: compute(Box.of_tile(shape, rows, columns).of(whole)))
    if values is None:
        return None
    return distinct(values if mask.is_meta else values.detach().expand(shape)[..., rows, columns])


def distinct(values: torch.Tensor) -> torch.Tensor:
    return values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]


def is_large(mask: torch.Tensor) -> bool:
    return mask.untyped_storage().nbytes() > COMPUTED_WHOLE_BYTES


def is_at_hand(view: Snapshot) -> bool:
    """Whether it is read as it is, and not through the call that made it."""
    contents = view.contents
    return contents.constant is not None or contents.made_by is None or contents.nbytes <= COMPUTED_WHOLE_BYTES


def box_in_result(view: Snapshot) -> Box | None:
    """Where the view lies in the result of the call that made its storage. None if that is no box."""
    shape, strides = view.contents.shape, view.contents.stride
    dim_of = _dims_by_stride(view)
    starts = [view.offset // stride % length for length, stride in zip(shape, strides, strict=True)]
    lengths = [1] * len(shape)
    for length, stride in zip(view.shape, view.stride, strict=True):
        if length > 1:
            if (dim := dim_of.get(stride)) is None or starts[dim] + length > shape[dim]:
                return None
            lengths[dim] = length
    return Box(shape, starts, lengths)


def _dims_by_stride(view: Snapshot) -> dict[int, int]:
    return {stride: dim for dim, stride in enumerate(view.contents.stride) if view.contents.shape[dim] > 1}


def compute(view: Snapshot) -> torch.Tensor:
    contents = view.contents
    if contents.constant is not None:
        return torch.full((), contents.constant, dtype=view.dtype, device="cpu").expand(view.shape)
    box = None if is_at_hand(view) else box_in_result(view)
    if not (box and contents.made_by) or (part := _call_on_box(contents.made_by, box)) is None:
        return view.real()
    part, dim_of = part.to(view.dtype).expand(box.lengths), _dims_by_stride(view)
    return part.as_strided(view.shape, [part.stride(dim_of[each]) if each in dim_of else 0 for each in view.stride])


def _call_on_box(call: Replay, box: Box) -> torch.Tensor | None:
    def part_of(argument: Snapshot) -> torch.Tensor:
        return distinct(compute(box.of(argument)))

    if (name := dispatch.name_of(call.op)) in TRIANGLES:
        source = part_of(call.args[0])
        triangle = torch.tril if "tril" in name else torch.triu
        return triangle(source.expand(*source.shape[:-2], *box.lengths[-2:]), box.diagonal_of(call))
    return call_on_parts(call, part_of)


def call_on_parts(call: Replay, part_of: Callable[[Snapshot], torch.Tensor]) -> torch.Tensor | None:
    """None for an operator that needs all of its inputs to give any of its result."""

    def real(argument: Any) -> Any:
        if not isinstance(argument, Snapshot):
            return argument
        return part_of(argument) if argument.shape else argument.real()

    name = dispatch.name_of(call.op)
    if name in FILLS:
        filled: torch.Tensor = call.op((), *call.args[1:], **call.kwargs)
        return filled
    if torch.Tag.pointwise not in call.op.tags and name not in UNMARKED_POINTWISE:
        return None
    args, kwargs = map_aggregate((call.args, call.kwargs), real)
    if name.endswith("_"):
        sizes = torch.broadcast_shapes(*(each.shape for each in args if isinstance(each, torch.Tensor)))
        args = (args[0].expand(sizes).clone(), *args[1:])
    result = call.op(*args, **kwargs)
    return result if isinstance(result, torch.Tensor) else None
