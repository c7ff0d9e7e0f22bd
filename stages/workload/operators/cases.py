"""From selected operators to cases. Those that cannot run here are marked at once, with the reason."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch.utils._pytree import tree_map

from runner.errors import InputError, describe
from runner.pipeline import Case, Run, UndoLog
from runner.pipeline.case import Needs
from runner.tensors import tensors_in
from runner.workloads.instance import Instance
from runner.workloads.operators.declaration import TORCH_DTYPES, Function, Shape
from runner.workloads.operators.recipe import OperatorRecipe, Precision, as_function
from runner.workloads.operators.shape_file import as_lists
from runner.workloads.operators.suite import Selected
from runner.workloads.operators.tensors import Tensors

# The reference and the candidate each hold inputs and outputs; a backward pass adds the gradients of both.
COPIES_OF_THE_INPUTS = {"forward": 4, "backward": 8}
GIB = 2**30


def make_cases(selected: Selected, step: str, run: Run) -> Iterator[Case]:
    operator, free_memory = selected.operator, run.device.free_memory()
    as_function(operator.reference)
    if isinstance(operator.candidate, str) and not _is_custom_op(operator.candidate):
        as_function(operator.candidate)
    needs = Needs("kernel", selected.metrics, profile=False, short_budget=True, fused_layers=False)
    for dtype in selected.dtypes:
        first = OperatorRecipe(operator, selected.shapes[0], _precision(dtype, run), step, seed=run.settings.seed)
        why_unsupported = cache(partial(_why_unsupported, first, run))
        for layout, shape in product(selected.layouts, selected.shapes):
            recipe = replace(first, shape=shape, layout=layout)
            case = Case(_name(recipe), recipe, needs=needs)
            make = Tensors("meta", recipe.precision.tensors, layout=layout)
            try:
                args, kwargs = recipe.arguments(make)
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                form = operator.default_shapes.desc
                reason = f"{operator.name} takes shapes of the form [{form}], not {as_lists(shape)}: {_brief(error)}"
                (case.skip if selected.shapes_are_inherited else case.fail)(reason)
            else:
                case.facts["inputs"] = tree_map(_detail, [list(args), kwargs] if kwargs else list(args))
                if why := _why_too_large((args, kwargs), step, free_memory) or why_unsupported():
                    case.skip(why)
            if operator.candidate is not None:
                _use_candidate(case, operator.candidate)
            if make.has_layout or layout == selected.layouts[0]:
                yield case


def _precision(dtype: str, run: Run) -> Precision:
    if dtype in TORCH_DTYPES:
        is_tf32 = dtype == "fp32" and run.settings.dtype.math == "tf32"
        return Precision("tf32" if is_tf32 else dtype, getattr(torch, TORCH_DTYPES[dtype]))
    chosen = run.settings.dtype
    return Precision(
        dtype, getattr(torch, chosen.weights), getattr(torch, chosen.autocast) if chosen.autocast else None
    )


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


def _why_unsupported(recipe: OperatorRecipe, run: Run) -> str | None:
    """Ask torch, at the smallest shape. Any other failure is left to show when the case runs."""
    operator, dtype = recipe.operator, recipe.precision.name

    def failure(step: str, precision: Precision = recipe.precision) -> Exception | None:
        small = replace(recipe, shape=operator.default_shapes.core[0], step=step, precision=precision)
        try:
            small.build(run.device.torch_device, UndoLog()).evaluate()
        except Exception as error:
            return error
        return None

    if error := failure("forward"):
        usual = (_precision(name, run) for name in operator.default_dtypes if name != dtype)
        if isinstance(error, NotImplementedError) or any(failure("forward", other) is None for other in usual):
            return f"{operator.name} does not support {dtype} on {run.device.kind}: {_brief(error)}"
    elif recipe.step == "backward" and (error := failure("backward")):
        return f"{operator.name} has no backward pass in {dtype}: {_brief(error)}"
    return None


def _is_custom_op(name: str) -> bool:
    return "::" in name or name.removeprefix("ops.").isidentifier()


def _use_candidate(case: Case, candidate: Function) -> None:
    def call_it(instance: Instance, undo: UndoLog) -> None:
        is_custom_op = isinstance(candidate, str) and _is_custom_op(candidate)
        instance.call = _custom_op(str(candidate)) if is_custom_op else as_function(candidate)

    # In the last phase, so that FLOPs are counted on the reference: a user's kernel may not run on `meta`.
    case.add_transform("compile", call_it)
    case.record.candidate = candidate if isinstance(candidate, str) else getattr(candidate, "__name__", "function")


def _custom_op(name: str) -> Callable[..., Any]:
    """Looked up late: the custom_ops stage runs after the workload."""
    from runner.stages.custom_ops import ops

    namespace, _, short = name.removeprefix("ops.").rpartition("::")
    try:
        found: Callable[..., Any] = getattr(getattr(torch.ops, namespace) if namespace else ops, short)
    except AttributeError as error:
        raise InputError(
            f"The candidate '{name}' is no registered op. Load it with custom_ops.modules, "
            "or name a function as module:function."
        ) from error
    return found
