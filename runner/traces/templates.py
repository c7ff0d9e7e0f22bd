"""Inductor's own matmul kernels, which max-autotune may choose. A trace has only the buffers that each was given."""

import re
from functools import lru_cache
from math import isqrt, prod

import torch

from runner.flops.tally import format_of
from runner.flops.work import Work
from runner.profiles.events import Dims, Label
from runner.traces.arguments import arguments_of

TEMPLATE = re.compile(r"triton_tem_(?!.*(attention|conv|grouped))\w*mm")


def buffers_of(label: Label) -> tuple[Dims, Dims, Dims] | None:
    """The two operands and the result. A bias comes before them, and what is fused in comes between."""
    shapes = [shape for shape in label.dims or () if shape]
    shapes = shapes[1:] if shapes and len(shapes[0]) == 1 else shapes
    return (shapes[0], shapes[1], shapes[-1]) if len(shapes) > 2 else None


@lru_cache(maxsize=4096)
def template_work(label: Label) -> Work | None:
    """None unless the sizes are those of one whole product: an operand may be only a slice of its buffer."""
    if not (buffers := buffers_of(label)):
        return None
    left, right, result = buffers
    try:
        batch = left[0] if "bmm" in label.name and len(left) == 3 else 1
        # Matrices of M x K, K x N and M x N numbers.
        first, second, third = (prod(shape) // batch for shape in (left, right, result))
        inner = isqrt(first * second // third)
        fits = inner in (left[-1], first // left[-1]) and inner in (right[-1], second // right[-1])
        if not fits or inner**2 * third != first * second:
            return None
        operands = [each for each in arguments_of(label) if isinstance(each, torch.Tensor) and each.dim() > 1]
    except (TypeError, ValueError, ZeroDivisionError, RuntimeError):
        return None
    return Work(2 * batch * third * inner, dtype=format_of(operands[:1]))
