"""Bounds on the values in a tile of a mask on meta, by interval arithmetic through the calls that made it.

A range is a tensor of the least and the greatest value, and of zero if that lies between. An operator that is
monotonic in each argument, on either side of zero, takes its own extremes at those values.
"""

import torch

from runner.flops.mask_rows import TRIANGLES, Box, box_in_result, call_on_parts, compute, distinct, is_at_hand
from runner.flops.values import Certainty, Replay, Snapshot, values_of
from runner.torch_private import dispatch

MONOTONIC = {"lt", "le", "gt", "ge", "where", "masked_fill", "clone", "minimum", "maximum"}
MONOTONIC |= {"logical_and", "logical_or", "logical_not"}
BITWISE = {"bitwise_and", "bitwise_or", "bitwise_not"}
SUMS = {"add", "sub", "rsub", "neg", "abs"}
MOST_VALUES_READ = 2**20
LARGEST_SAFE_INTEGER = 2**29
"""Sums of two cannot overflow 32 bits."""


class _UnboundedError(Exception):
    pass


def range_of_tile(mask: torch.Tensor, shape: tuple[int, ...], rows: slice, columns: slice) -> torch.Tensor | None:
    """Of the mask as broadcast to `shape`. None where no bounds are known."""
    try:
        return values_of(mask, Certainty.ASSUMED, lambda whole: _range(Box.of_tile(shape, rows, columns).of(whole)))
    except _UnboundedError:
        return None


def _range(view: Snapshot) -> torch.Tensor:
    try:
        return _extremes(_values_around(view), view.dtype)
    except _UnboundedError:
        if view.dtype is not torch.bool:
            raise
        return torch.tensor([False, True], device="cpu")


def _extremes(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if values.dtype is not dtype or values.is_complex():
        raise _UnboundedError
    least, most = (each.item() for each in values.aminmax())
    # It does not hold of a NaN.
    if not least <= most:
        raise _UnboundedError
    return torch.tensor([*dict.fromkeys((least, most)), *[0] * (least < 0 < most)], dtype=dtype, device="cpu")


def _values_around(view: Snapshot) -> torch.Tensor:
    """The least and the greatest of them enclose the view's."""
    if is_at_hand(view):
        if (values := distinct(compute(view))).numel() > MOST_VALUES_READ:
            raise _UnboundedError
        return values
    if not ((box := box_in_result(view)) and (call := view.contents.made_by)):
        raise _UnboundedError
    if dispatch.name_of(call.op) in TRIANGLES:
        return _of_triangle(call, box)
    ranges: list[torch.Tensor] = []

    def on_an_axis_of_its_own(argument: Snapshot) -> torch.Tensor:
        ranges.append(_range(box.of(argument)).view(-1, *[1] * len(ranges)))
        return ranges[-1]

    corners = call_on_parts(call, on_an_axis_of_its_own)
    if corners is None or not (corners.numel() == 1 or _has_its_extremes_at_corners(call, ranges, corners.dtype)):
        raise _UnboundedError
    return corners


def _of_triangle(call: Replay, box: Box) -> torch.Tensor:
    source, diagonal, (height, width) = _range(box.of(call.args[0])), box.diagonal_of(call), box.lengths[-2:]
    is_lower = "tril" in dispatch.name_of(call.op)
    # Of the bottom left corner, and of the top right one.
    is_kept = [offset <= diagonal if is_lower else offset >= diagonal for offset in (1 - height, width - 1)]
    return torch.cat([source if each else source.new_zeros(1) for each in is_kept])


def _has_its_extremes_at_corners(call: Replay, ranges: list[torch.Tensor], result: torch.dtype) -> bool:
    name = dispatch.name_of(call.op).removeprefix("aten::").removesuffix("_")
    if name in BITWISE:
        return result is torch.bool
    if name in ("eq", "ne"):
        # Ranges that do not meet are unequal throughout.
        one, other = ranges if len(ranges) == 2 else (ranges[0], _other_operand(call))
        return bool((one < other).all() or (one > other).all())
    if name == "_to_copy":
        return result is torch.bool or result.is_floating_point or ranges[0].dtype is torch.bool
    if name in SUMS and not result.is_floating_point:
        operands = ranges if len(ranges) == len(call.args) else [*ranges, _other_operand(call)]
        is_small = all(bool(each.double().abs().max() <= LARGEST_SAFE_INTEGER) for each in operands)
        return result in (torch.int32, torch.int64) and is_small and len(call.args) <= 2 and not call.kwargs
    return name in MONOTONIC or (name in (*SUMS, "mul") and result.is_floating_point)


def _other_operand(call: Replay) -> torch.Tensor:
    """Beside one with dimensions: a number, or a tensor with none."""
    other = next(each for each in call.args if not (isinstance(each, Snapshot) and each.shape))
    return other.real() if isinstance(other, Snapshot) else torch.tensor(other, dtype=_widest(other), device="cpu")


def _widest(number: object) -> torch.dtype | None:
    return torch.float64 if isinstance(number, float) else None
