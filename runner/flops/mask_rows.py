"""Some rows of a mask on meta. A mask for 32,768 tokens takes gigabytes, so it is never computed whole."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx.node import map_aggregate

from runner.flops.values import UNMARKED_POINTWISE, Certainty, Replay, Snapshot, values_of
from runner.torch_private import dispatch

COMPUTED_WHOLE_BYTES = 2**22
FILLS = {"aten::full", "aten::ones", "aten::zeros"}
TRIANGLES = {"aten::tril", "aten::triu", "aten::tril_", "aten::triu_"}


def rows_of(mask: torch.Tensor, shape: tuple[int, ...], rows: slice) -> torch.Tensor | None:
    """Those rows of the mask as broadcast to `shape`, with each broadcast dimension at length 1."""
    starts, lengths = [0] * len(shape), list(shape)
    starts[-2], lengths[-2] = rows.start, rows.stop - rows.start
    values = values_of(mask, Certainty.ASSUMED, lambda whole: _compute(_box(whole, shape, starts, lengths)))
    if values is None:
        return None
    return distinct(values if mask.is_meta else values.detach().expand(shape)[..., rows, :])


def distinct(values: torch.Tensor) -> torch.Tensor:
    return values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]


def _box(tensor: Snapshot, shape: tuple[int, ...], starts: list[int], lengths: list[int]) -> Snapshot:
    """A part of the tensor as broadcast to `shape`."""
    own = [stride if length > 1 else 0 for length, stride in zip(tensor.shape, tensor.stride, strict=True)]
    strides = (0,) * (len(shape) - len(own)) + tuple(own)
    offset = tensor.offset + sum(start * stride for start, stride in zip(starts, strides, strict=True))
    sizes = tuple(length if stride else 1 for length, stride in zip(lengths, strides, strict=True))
    return replace(tensor, offset=offset, shape=sizes, stride=strides)


def _compute(view: Snapshot) -> torch.Tensor:
    contents = view.contents
    if contents.constant is not None:
        return torch.full((), contents.constant, dtype=view.dtype, device="cpu").expand(view.shape)
    call, shape = contents.made_by, contents.shape
    if call is None or contents.nbytes <= COMPUTED_WHOLE_BYTES:
        return view.real()
    dim_of = {stride: dim for dim, stride in enumerate(contents.stride) if shape[dim] > 1}
    starts = [view.offset // stride % length for length, stride in zip(shape, contents.stride, strict=True)]
    lengths = [1] * len(shape)
    for length, stride in zip(view.shape, view.stride, strict=True):
        if length > 1:
            if (dim := dim_of.get(stride)) is None or starts[dim] + length > shape[dim]:
                return view.real()
            lengths[dim] = length
    part = _call_on_box(call, shape, starts, lengths)
    if part is None:
        return view.real()
    part = part.to(view.dtype).expand(lengths)
    return part.as_strided(view.shape, [part.stride(dim_of[each]) if each in dim_of else 0 for each in view.stride])


def _call_on_box(call: Replay, shape: tuple[int, ...], starts: list[int], lengths: list[int]) -> torch.Tensor | None:
    """None for an operator that needs all of its inputs to give any of its result."""

    def part_of(argument: Any) -> Any:
        if not isinstance(argument, Snapshot):
            return argument
        return distinct(_compute(_box(argument, shape, starts, lengths))) if argument.shape else argument.real()

    name = dispatch.name_of(call.op)
    if name in FILLS:
        filled: torch.Tensor = call.op((), *call.args[1:], **call.kwargs)
        return filled
    if name in TRIANGLES:
        diagonal = (call.args[1] if len(call.args) > 1 else 0) + starts[-2] - starts[-1]
        source = part_of(call.args[0])
        return (torch.tril if "tril" in name else torch.triu)(
            source.expand(*source.shape[:-2], *lengths[-2:]), diagonal
        )
    if torch.Tag.pointwise not in call.op.tags and name not in UNMARKED_POINTWISE:
        return None
    args, kwargs = map_aggregate((call.args, call.kwargs), part_of)
    if name.endswith("_"):
        sizes = torch.broadcast_shapes(*(each.shape for each in args if isinstance(each, torch.Tensor)))
        args = (args[0].expand(sizes).clone(), *args[1:])
    result = call.op(*args, **kwargs)
    return result if isinstance(result, torch.Tensor) else None
