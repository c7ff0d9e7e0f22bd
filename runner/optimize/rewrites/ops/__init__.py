"""What a rewrite puts into a graph: one composite op, whose torch code and kernels the compiler then traces."""

from collections.abc import Callable
from typing import Any

import torch

from runner.optimize.ops.declaration import ANY_DEVICE, Declaration, Function, declaration_of, declare, taped

DECLARED: list[Declaration] = []


def kernel(
    fake: Function, flops: Function | None = None, tags: tuple[torch.Tag, ...] = (), writes: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """An op that the compiler does not look into. It has no gradient, and depends on its arguments alone."""

    def declared(function: Function) -> Function:
        kernels, schema = {ANY_DEVICE: function}, torch.library.infer_schema(function, mutates_args=writes)
        op = declare(function.__name__, kernels=kernels, fake=fake, flops=flops or _no_work, schema=schema)
        DECLARED.append(declaration_of(op))  # type: ignore[arg-type]
        DECLARED[-1].tags = tags
        return taped(op)

    return declared


def composite(function: Function) -> Declaration:
    kernel(function)(function)
    DECLARED[-1].is_composite, DECLARED[-1].is_taped = True, False
    return DECLARED[-1]


def _no_work(*_: Any) -> int:
    return 0
