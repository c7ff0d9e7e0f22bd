"""Takes the inputs for the checks from the workload itself: the first call of each op and of each swap's target."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from runner.accuracy.calls import Sample
from runner.errors import is_out_of_memory
from runner.optimize.declaration import Function
from runner.optimize.swaps import AtenSwap, Swap
from runner.pipeline import Case
from runner.stages.custom_ops.namespace import ops

Calls = dict[str | Swap, tuple[Function, Sample]]
"""By op name or by swap: what was called, and with what."""


class _SeenEnough(BaseException):
    """Ends the step early. A model's `except Exception` must not catch it."""


def first_calls(case: Case, device: str, op_names: Sequence[str], swaps: Sequence[Swap]) -> Calls:
    while True:
        try:
            return _watch_one_step(case, device, op_names, swaps)
        except Exception as error:
            smaller = case.recipe.smaller() if is_out_of_memory(error) else None
            if smaller is None:
                raise
            case = replace(case, recipe=smaller)


def _watch_one_step(case: Case, device: str, op_names: Sequence[str], swaps: Sequence[Swap]) -> Calls:
    calls: Calls = {}
    with case.open(device, "reference") as instance, case.undo.scope() as undo:

        def spy(key: str | Swap, original: Function) -> Function:
            def record(*args: Any, **kwargs: Any) -> Any:
                if key not in calls:
                    # An aten kernel runs below autograd and autocast.
                    is_kernel = isinstance(key, AtenSwap)
                    sample = Sample(args, kwargs, None if is_kernel else instance.autocast).copied()
                    for tensor in sample.tensors().values() if is_kernel or not torch.is_grad_enabled() else ():
                        tensor.requires_grad_(False)
                    calls[key] = original, sample
                # An exception cannot pass through the dispatcher's or the backward pass's C++ as itself.
                if len(calls) == len(op_names) + len(swaps) and torch.is_grad_enabled() and can_stop:
                    raise _SeenEnough
                return original(*args, **kwargs)

            return record

        can_stop = not any(isinstance(swap, AtenSwap) for swap in swaps)
        for name in op_names:
            undo.set_attribute(ops, name, spy(name, getattr(ops, name)))
        for swap in swaps:
            swap.install(instance, undo, partial(spy, swap))
        with suppress(_SeenEnough):
            instance.evaluate()
    return calls
