"""Compares a function with its reference on one call: a custom op, or a compiled piece."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from runner.accuracy.check import Rule, Sketches, compare, compare_sketches, is_sound, output_error
from runner.accuracy.fp64 import HOST_AGREES_WITHIN, has_fp64
from runner.accuracy.norms import tensor_max
from runner.accuracy.samples import Sample, coarsest_format, device_of
from runner.accuracy.sketch import Sketch
from runner.accuracy.tolerances import ROUNDING, Tolerance
from runner.dtypes import short_name
from runner.errors import RunError, describe
from runner.results.records import Check
from runner.torch_private import dispatch

Function = Callable[..., Any]

# The fourth test compiles the op. The compile stage does that, with the whole workload, and checks the result.
OPCHECKS = ("test_schema", "test_autograd_registration", "test_faketensor")
TORCH_NAMESPACES = ("aten", "prims", "profiler")
# With no higher precision to measure the reference's own error against, this many rounding steps are allowed.
ROUNDINGS_WITHOUT_TRUTH = 4


def check_piece(compiled: Function, eager: Function, sample: Sample, tolerances: Mapping[str, Tolerance]) -> Check:
    """Against eager alone, since a graph names its dtypes. What it leaves in its inputs counts too."""
    # Activation checkpointing around this call counts the tensors that are saved inside it.
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        expected, actual = (
            sample.copied().observe(each, torch.Tensor.detach, inputs_too=True) for each in (eager, compiled)
        )
    tolerance = tolerances[coarsest_format(list(expected.values()), sample.autocast)]
    return compare(actual, expected, Rule({tensor_max: 1.0}, tolerance.rtol, tolerance.atol))


@torch.enable_grad()
def check_op(what: str, function: Function, reference: Function, sample: Sample, factor: float, against: str) -> Check:
    """Raises `RunError` for a function that is wrong, or that breaks torch's rules for an operator."""
    dtypes = [tensor.dtype for tensor in sample.tensors().values() if tensor.is_floating_point()]
    coarsest = max([*dtypes, sample.autocast or torch.float64], key=lambda dtype: torch.finfo(dtype).eps)
    dtype, wider = short_name(coarsest), torch.float32 if coarsest.itemsize < 4 else torch.float64
    rtol = ROUNDING.get(dtype, torch.finfo(coarsest).eps)
    expected = sample.copied().observe(reference, Sketch.of)
    if not (truth := _in_higher_precision(reference, sample, wider, expected)):
        truth, rtol = expected, rtol * ROUNDINGS_WITHOUT_TRUTH
    try:
        found = sample.copied().observe(function, Sketch.of)
    except RecursionError as error:
        raise RunError(
            f"{what} calls the function that it replaces. Bind the original first: `from module import function`."
        ) from error
    except Exception as error:
        raise RunError(f"{what} fails where {against} does not: {describe(error)}") from error
    if found.keys() != expected.keys():
        raise RunError(f"{what} returns a different number of tensors than {against} does.")
    check = compare_sketches(found, [expected], truth, factor, rtol)
    if not check.conclusive:
        raise RunError(
            f"{what} cannot be checked at {dtype}: from {against}, {check.reason}. "
            "Give it inputs on which the result is finite and well conditioned."
        )
    if check.passed is False:
        raise RunError(f"{what} disagrees with {against} at {dtype}: {check.reason}.")
    return replace(check, against=against, dtype=dtype, opcheck=_opcheck(what, function, sample))


def _in_higher_precision(reference: Function, sample: Sample, dtype: torch.dtype, eager: Sketches) -> Sketches | None:
    on_host = dtype == torch.float64 and not has_fp64(device_of(sample.tensors().values()))
    with suppress(Exception):
        truth = sample.copied(dtype, on_host=on_host).observe(reference, Sketch.of)
        if is_sound(truth, eager) and (not on_host or output_error(eager, truth) < HOST_AGREES_WITHIN):
            return truth
    return None


def _opcheck(what: str, function: Function, sample: Sample) -> list[str]:
    calls: dict[Any, Sample] = {}

    class OperatorWatch(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func.namespace not in TORCH_NAMESPACES:
                calls.setdefault(func, Sample(args, kwargs or {}))
            return func(*args, **(kwargs or {}))

    with torch.random.fork_rng(devices=[]):
        with OperatorWatch():
            sample.copied().call(function)
        for operator, call in calls.items():
            results = torch.library.opcheck(
                operator, tuple(call.copied().args), call.kwargs, test_utils=OPCHECKS, raise_exception=False
            )
            for test, result in results.items():
                # One test refuses any device but torch's own.
                is_refusal = test == OPCHECKS[1] and isinstance(result, NotImplementedError)
                if isinstance(result, Exception) and not is_refusal:
                    raise RunError(f"{what} fails opcheck's {test} in {operator.name()}: {describe(result)}")
    return [operator.name() for operator in calls]
