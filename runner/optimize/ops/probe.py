"""Takes the inputs for the checks from the workload itself: the first call of each op and of each swap's target."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from runner.accuracy.samples import Sample
from runner.optimize.ops.declaration import Function
from runner.optimize.ops.namespace import ops
from runner.optimize.ops.swaps import AtenSwap, Swap
from runner.undo import UndoLog
from runner.workloads.instance import Instance

Calls = dict[str | Swap, tuple[Function, Sample]]
"""By op name or by swap: what was called, and with what."""


class _SeenEnough(BaseException):
    """Ends the step early. A model's `except Exception` must not catch it."""


def first_calls(instance: Instance, op_names: Sequence[str], swaps: Sequence[Swap]) -> Calls:
    calls: Calls = {}
    with UndoLog() as undo:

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
