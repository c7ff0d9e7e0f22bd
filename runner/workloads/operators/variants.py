"""A selected operator at each of its dtypes, layouts and shapes, and why one cannot run on a device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch

from runner.devices.base import Device
from runner.dtypes import DType
from runner.errors import describe
from runner.tensors import tensors_in
from runner.torch_private import dispatch
from runner.undo import UndoLog
from runner.workloads.instance import autocast_of
from runner.workloads.operators.declaration import TORCH_DTYPES, Shape
from runner.workloads.operators.recipe import OperatorRecipe, Precision
from runner.workloads.operators.shape_file import as_lists
from runner.workloads.operators.suite import Selected
from runner.workloads.operators.tensors import Tensors

# The reference and the candidate each hold inputs and outputs; a backward pass adds the gradients of both.
COPIES_OF_THE_INPUTS = {"forward": 4, "backward": 8}
GIB = 2**30


@dataclass
class Variant:
    name: str
    recipe: OperatorRecipe
    inputs: list[Any] | None = None
    """The arguments, with each tensor as its shape. None where the operator does not take the shape."""
    why_not: str | None = None


def variants(selected: Selected, step: str, device: Device, chosen: DType, seed: int = 0) -> Iterator[Variant]:
    """`chosen` says how to compute: in TF32, or under autocast."""
    operator, free_memory = selected.operator, device.free_memory()
    for dtype in selected.dtypes:
        first = OperatorRecipe(operator, selected.shapes[0], _precision(dtype, chosen), step, seed=seed)
        why_unsupported = cache(partial(_why_unsupported, first, device, chosen))
        for layout, shape in product(selected.layouts, selected.shapes):
            recipe = replace(first, shape=shape, layout=layout)
            variant, make = Variant(_name(recipe), recipe), Tensors("meta", recipe.precision.tensors, layout=layout)
            try:
                args, kwargs = recipe.arguments(make)
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                takes = f"{operator.name} takes shapes of the form [{operator.default_shapes.desc}]"
                variant.why_not = f"{takes}, not {as_lists(shape)}: {_brief(error)}"
            else:
                variant.inputs = dispatch.tree_map(_detail, [list(args), kwargs] if kwargs else list(args))
                variant.why_not = _why_too_large((args, kwargs), step, free_memory) or why_unsupported()
            if make.has_layout or layout == selected.layouts[0]:
                yield variant


def _precision(dtype: str, chosen: DType) -> Precision:
    if dtype in TORCH_DTYPES:
        is_tf32 = dtype == "fp32" and chosen.math == "tf32"
        return Precision("tf32" if is_tf32 else dtype, getattr(torch, TORCH_DTYPES[dtype]))
    return Precision(dtype, getattr(torch, chosen.weights), autocast_of(chosen))


def _name(recipe: OperatorRecipe) -> str:
    def spelt(shape: Shape) -> str:
        nested = any(isinstance(part, tuple) for part in shape)
        return ("," if nested else "x").join(f"({spelt(p)})" if isinstance(p, tuple) else str(p) for p in shape)

    layout = "" if recipe.layout == "row_major" else f" {recipe.layout}"
    return f"{recipe.operator.name} {recipe.precision.name} {spelt(recipe.shape)}{layout}"


def _detail(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return list(value.shape)
    return value if isinstance(value, int | float | str | None) else str(value)


def _brief(error: Exception) -> str:
    return describe(error).splitlines()[0]


def _why_too_large(arguments: object, step: str, free_memory: int) -> str | None:
    needed = COPIES_OF_THE_INPUTS[step] * sum(tensor.nbytes for tensor in tensors_in(arguments))
    if needed <= free_memory:
        return None
    return f"Out of memory: it needs about {needed / GIB:,.1f} GiB, and {free_memory / GIB:,.1f} GiB are free."


def _why_unsupported(recipe: OperatorRecipe, device: Device, chosen: DType) -> str | None:
    """Ask torch, at the smallest shape. Any other failure is left to show when the case runs."""
    operator, dtype = recipe.operator, recipe.precision.name

    def failure(step: str, precision: Precision = recipe.precision) -> Exception | None:
        small = replace(recipe, shape=operator.default_shapes.core[0], step=step, precision=precision)
        try:
            small.build(device.torch_device, UndoLog()).evaluate()
        except Exception as error:
            return error
        return None

    if error := failure("forward"):
        usual = (_precision(name, chosen) for name in operator.default_dtypes if name != dtype)
        if isinstance(error, NotImplementedError) or any(failure("forward", other) is None for other in usual):
            return f"{operator.name} does not support {dtype} on {device.kind}: {_brief(error)}"
    elif recipe.step == "backward" and (error := failure("backward")):
        return f"{operator.name} has no backward pass in {dtype}: {_brief(error)}"
    return None
