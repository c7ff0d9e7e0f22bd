"""From selected operators to cases. Those that cannot run here are marked at once, with the reason."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from runner.errors import InputError
from runner.pipeline import Case, Run, UndoLog
from runner.pipeline.case import Needs
from runner.workloads.instance import Instance
from runner.workloads.operators.declaration import Function
from runner.workloads.operators.recipe import as_function
from runner.workloads.operators.suite import Selected
from runner.workloads.operators.variants import variants


def make_cases(selected: Selected, step: str, run: Run) -> Iterator[Case]:
    operator = selected.operator
    as_function(operator.reference)
    if isinstance(operator.candidate, str) and not _is_custom_op(operator.candidate):
        as_function(operator.candidate)
    needs = Needs("kernel", selected.metrics, profile=False, short_budget=True, fused_layers=False)
    for variant in variants(selected, step, run.device, run.settings.dtype, run.settings.seed):
        case = Case(variant.name, variant.recipe, needs=needs)
        case.record.inputs = variant.inputs
        if variant.why_not:
            is_misshapen = variant.inputs is None and not selected.shapes_are_inherited
            (case.fail if is_misshapen else case.skip)(variant.why_not)
        if operator.candidate is not None:
            _use_candidate(case, operator.candidate)
        yield case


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
    from runner.optimize.ops.namespace import ops

    namespace, _, short = name.removeprefix("ops.").rpartition("::")
    try:
        found: Callable[..., Any] = getattr(getattr(torch.ops, namespace) if namespace else ops, short)
    except AttributeError as error:
        raise InputError(
            f"The candidate '{name}' is not a registered op. Load it with custom_ops.modules, "
            "or name a function as module:function."
        ) from error
    return found
