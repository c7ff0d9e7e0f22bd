"""What a model has done to its head's logits, in a form that the fused loss can compute from the head's input."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.torch_private import dispatch, tensors

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten.reshape.default, aten.squeeze.default, aten.squeeze.dim, aten.unsqueeze.default)
COPIES = (aten.clone.default, aten.alias.default)
SCALINGS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}


@dataclass(frozen=True)
class Formula:
    """outer * tanh(inner * (rows(hidden) @ weight.T + bias)), with no tanh where `outer` is None."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    axis: int
    """That of the classes."""
    rows: tuple[Callable[[Tensor], Tensor], ...] = ()
    """What was done to the logits' other axes, as it would be done to `hidden`."""
    inner: float = 1.0
    outer: float | None = None
    is_followed: bool = True
    """Whether the gradient is this formula's. After `detach` or a user's own autograd Function it is not."""

    def after(self, op: Any, logits: Tensor, *args: Any, **kwargs: Any) -> "Formula | None":
        """None where the result is no longer of this form."""
        if op in COPIES:
            return self
        if op is tensors.to_copy:
            is_cast = kwargs.get("device", logits.device) == logits.device
            return self if is_cast and kwargs.get("dtype") in (None, torch.float32, self.hidden.dtype) else None
        if op in SCALINGS and type(args[0]) in (int, float) and 0 < args[0] < math.inf:
            factor = args[0] ** SCALINGS[op]
            return replace(self, outer=self.outer * factor) if self.outer else replace(self, inner=self.inner * factor)
        if op is aten.tanh.default and not self.outer:
            return replace(self, outer=1.0)
        if op in RESHAPES or op is tensors.unsafe_view:
            shape = op(torch.empty(logits.shape, device="meta"), *args).shape
            keeps_classes = self.axis == logits.dim() - 1 and shape[-1:] == logits.shape[-1:]
            return self._with_rows(lambda x: x.reshape(*shape[:-1], -1), len(shape) - 1) if keeps_classes else None
        if op is aten.slice.Tensor and args:
            if args[0] % logits.dim() != self.axis:
                return self._with_rows(lambda x: op(x, *args), self.axis)
            return self if run_on_meta(op, logits, *args).shape == logits.shape else None
        if op is aten.select.int and (dropped := args[0] % logits.dim()) != self.axis:
            return self._with_rows(lambda x: op(x, *args), self.axis - (dropped < self.axis))
        if op is aten.index.Tensor and self.axis == logits.dim() - 1 >= len(args[0]) and _are_positions(args[0]):
            return self._with_rows(lambda x: op(x, *args), run_on_meta(op, logits, *args).dim() - 1)
        if op in (aten.transpose.int, aten.permute.default):
            marked = torch.empty([2 if axis == self.axis else 1 for axis in range(logits.dim())], device="meta")
            return self._with_rows(lambda x: op(x, *args), op(marked, *args).shape.index(2))
        return None

    def plus(self, bias: object, logits: Tensor) -> "Formula | None":
        """None unless `bias` has one value for each class."""
        if self.outer or self.axis != logits.dim() - 1 or type(bias) not in (Tensor, nn.Parameter):
            return None
        assert isinstance(bias, Tensor)
        fits = 0 < bias.dim() <= logits.dim() and bias.numel() == bias.shape[-1] == len(self.weight)
        if not fits or bias.device != logits.device or bias.dtype not in (torch.float32, self.hidden.dtype):
            return None
        total = bias.flatten().float() / self.inner + (0 if self.bias is None else self.bias)
        return replace(self, bias=total.to(self.hidden.dtype))

    def _with_rows(self, change: Callable[[Tensor], Tensor], axis: int) -> "Formula":
        return replace(self, rows=(*self.rows, change), axis=axis)

    def inputs(self) -> Tensor:
        """The head's input, with a row for each label."""
        hidden = self.hidden
        for change in self.rows:
            hidden = change(hidden)
        return hidden.movedim(self.axis, -1).flatten(0, -2)


def as_positions(logits: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    """Copies, which the caller cannot change later. A mask that fits becomes the positions that it selects."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool and index.shape == logits.shape[len(found) :][: index.dim()]:
            found += index.nonzero().unbind(1)
        else:
            found.append(None if index is None else index.clone())
    return found


def _are_positions(indices: list[Tensor | None]) -> bool:
    return all(index is None or index.dtype in (torch.int32, torch.int64) for index in indices)


def run_on_meta(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """For the shape, strides and dtype of the result."""
    kwargs.pop("device", None)
    result: Tensor = op(*dispatch.tree_map(lambda x: _on_meta(x) if isinstance(x, Tensor) else x, args), **kwargs)
    return result


def _on_meta(tensor: Tensor) -> Tensor:
    nothing = torch.empty(2**40, dtype=tensor.dtype, device="meta")
    return nothing.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
