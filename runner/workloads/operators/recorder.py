"""Which operators of the suite a step calls, and at which shapes."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runner.workloads.operators.catalogue import POINTWISE
from runner.workloads.operators.declaration import Shape

log = logging.getLogger(__name__)

Found = tuple[str, Shape]


def _rows(tensor: Tensor, columns: int) -> tuple[int, int]:
    return tensor.numel() // max(1, columns), columns


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Found:
    return "mm" if bias is None else "addmm", (1, math.prod(input.shape[:-1]), *weight.shape)


def _matmul(input: Tensor, other: Tensor, **_: Any) -> Found | None:
    if min(input.dim(), other.dim()) < 2:
        return None
    k, n = other.shape[-2:]
    if other.dim() == 2:
        return "mm", (1, math.prod(input.shape[:-1]), n, k)
    return "bmm", (math.prod(torch.broadcast_shapes(input.shape[:-2], other.shape[:-2])), input.shape[-2], n, k)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **_: Any,
) -> Found | None:
    if query.dim() != 4:
        return None
    kv = tuple(key.shape[1:3])
    plain = "scaled_dot_product_attention" if attn_mask is None else "masked_attention"
    return "causal_attention" if is_causal else plain, (*query.shape, *(() if kv == query.shape[1:3] else kv))


def _convolution(
    input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, _: Any = 1, groups: int = 1
) -> Found:
    step, pad = (value[0] if isinstance(value, list | tuple) else value for value in (stride, padding))
    return f"conv{weight.dim() - 2}d", (*input.shape, len(weight), *weight.shape[2:], step, pad, groups)


def _normalised(name: str) -> Callable[..., Found]:
    return lambda input, normalized_shape, *_, **__: (name, _rows(input, math.prod(normalized_shape)))


def _reduced(name: str) -> Callable[..., Found | None]:
    def shape(input: Tensor, dim: Any = None, *_: Any, **__: Any) -> Found | None:
        if dim is None:
            return name, (input.numel(),)
        return (name, _rows(input, input.shape[dim])) if isinstance(dim, int) else None

    return shape


def _first_tensor(name: str) -> Callable[..., Found | None]:
    def shape(*args: Any, **_: Any) -> Found | None:
        tensors = [arg for arg in (args[0] if isinstance(args[0], list | tuple) else args) if isinstance(arg, Tensor)]
        largest = max(tensors, key=Tensor.numel)
        # Positions and masks are bookkeeping, and a scalar is no work.
        return (name, tuple(largest.shape)) if largest.is_floating_point() and largest.numel() > 1 else None

    return shape


ELEMENTWISE = [*(op.name for op in POINTWISE), "cat", "stack", "group_norm", "batch_norm", "instance_norm"]
SHAPE_OF_CALL: dict[str, Callable[..., Found | None]] = {
    **{name: _first_tensor(name) for name in ELEMENTWISE},
    **{name: _reduced(name) for name in ("softmax", "log_softmax", "mean", "sum", "var", "amax", "argmax", "cumsum")},
    **{name: _normalised(name) for name in ("layer_norm", "rms_norm")},
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    "linear": _linear,
    "addmm": lambda _, mat1, mat2, **__: ("addmm", (1, len(mat1), mat2.shape[1], len(mat2))),
    "scaled_dot_product_attention": _attention,
    "embedding": lambda input, weight, *_, **__: ("embedding", (*weight.shape, input.numel())),
    "cross_entropy": lambda input, *_, **__: ("cross_entropy", _rows(input, input.shape[min(1, input.dim() - 1)])),
}


class ShapeRecorder(TorchFunctionMode):
    """Above the dispatcher, where attention and norms are still whole on every device."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Found] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if shape_of := SHAPE_OF_CALL.get(name) or SHAPE_OF_CALL.get(name.strip("_")):
            try:
                self.found += filter(None, [shape_of(*args, **kwargs)])
            except (IndexError, TypeError, ValueError):
                log.warning("A call of %s is left out of the shape file: the suite has no such form of it.", name)
        return function(*args, **kwargs)
