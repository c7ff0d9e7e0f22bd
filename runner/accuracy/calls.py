"""Compares a function with its reference on one call: outputs, gradients, and torch's own `opcheck`."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from runner.devices.dtypes import short_name
from runner.errors import RunError, describe
from runner.optimize.declaration import Function
from runner.pipeline import Facts
from runner.stages import compile as verdicts
from runner.tensors import tensors_in

# The fourth test compiles the op. The compile stage does that, with the whole workload, and checks the result.
OPCHECKS = ("test_schema", "test_autograd_registration", "test_faketensor")
TORCH_NAMESPACES = ("aten", "prims", "profiler")
# With no higher precision to measure the reference's own error against, this many rounding steps are allowed.
ROUNDINGS_WITHOUT_TRUTH = 4


@dataclass
class Sample:
    """The arguments of one call."""

    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    autocast: torch.dtype | None = None

    def copied(self, widen: Callable[[torch.dtype], torch.dtype] | None = None) -> Self:
        """With tensors and modules of its own, since a call may write to them."""
        copies: dict[int, Any] = {}

        def copy_of(value: Any) -> Any:
            if isinstance(value, Tensor):
                dtype = widen(value.dtype) if widen and value.is_floating_point() else value.dtype
                copies.setdefault(id(value), _same_layout(value, dtype).requires_grad_(value.requires_grad))
            elif isinstance(value, nn.Module):
                module = copies.setdefault(id(value), copy.deepcopy(value))
                for tensor in [*module.parameters(), *module.buffers()]:
                    if widen and tensor.is_floating_point():
                        tensor.data = tensor.data.to(widen(tensor.dtype))
            return copies.get(id(value), value)

        args, kwargs = tree_map(copy_of, (tuple(self.args), self.kwargs))
        return type(self)(args, kwargs, None if widen else self.autocast)

    def writable(self) -> Self:
        """An op may write to its input, which autograd forbids for a leaf."""
        args, kwargs = tree_map(_branch, (self.args, self.kwargs))
        return type(self)(args, kwargs, self.autocast)

    def tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, value in [*enumerate(self.args), *self.kwargs.items()]:
            if isinstance(value, nn.Module):
                found |= dict(value.named_parameters())
            for index, tensor in enumerate(tensors_in(value)):
                found[f"argument {name}" + (f"[{index}]" if index else "")] = tensor
        return found


def _same_layout(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A kernel that ignores strides must meet them in the check too."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor.to(dtype, copy=True)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).to(dtype, copy=True).as_strided(tensor.shape, tensor.stride())


class _OperatorWatch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Any, Sample] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace not in TORCH_NAMESPACES and func not in self.calls:
            self.calls[func] = Sample(args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _call(function: Function, sample: Sample) -> Any:
    device = next((tensor.device.type for tensor in sample.tensors().values()), "cpu")
    torch.manual_seed(0)
    with torch.enable_grad(), torch.autocast(device, sample.autocast, enabled=sample.autocast is not None):
        return function(*sample.args, **sample.kwargs)


def _observe(function: Function, sample: Sample) -> dict[str, Any]:
    leaves = {name: tensor for name, tensor in sample.tensors().items() if tensor.requires_grad}
    given = sample.writable()
    outputs = tensors_in(_call(function, given))
    found = {f"output {index}": output for index, output in enumerate(outputs)}
    if not outputs:
        found = {f"{name} after the call": tensor for name, tensor in given.tensors().items()}
    sketches = {name: verdicts.Sketch.of(tensor) for name, tensor in found.items()}
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(output.shape, generator=generator).bfloat16() for output in outputs]
    pairs = [
        (output, weight.to(output)) for output, weight in zip(outputs, weights, strict=True) if output.requires_grad
    ]
    if pairs and leaves:
        roots, incoming = zip(*pairs, strict=True)
        torch.autograd.backward(roots, incoming, inputs=list(leaves.values()))
    for name, leaf in leaves.items():
        gradient = verdicts.Sketch.zeros_like(leaf) if leaf.grad is None else verdicts.Sketch.of(leaf.grad)
        sketches[verdicts.GRADIENT + name] = gradient
    return sketches


def _branch(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) and value.requires_grad and value.is_contiguous() else value


def check(what: str, function: Function, reference: Function, sample: Sample, factor: float, against: str) -> Facts:
    """Raises `RunError` for a function that is wrong, or that breaks torch's rules for an operator."""
    dtypes = [tensor.dtype for tensor in sample.tensors().values() if tensor.is_floating_point()]
    coarsest = max([*dtypes, sample.autocast or torch.float64], key=lambda dtype: torch.finfo(dtype).eps)
    floor = verdicts.ROUNDING.get(short_name(coarsest), torch.finfo(coarsest).eps)
    wider = torch.float32 if coarsest.itemsize < 4 else torch.float64
    with torch.random.fork_rng(devices=[]):
        expected = _observe(reference, sample.copied())
        truth = None
        with suppress(Exception):
            truth = _observe(reference, sample.copied(lambda dtype: torch.promote_types(dtype, wider)))
        if truth is None or not verdicts.is_sound(truth, expected):
            truth, floor = expected, floor * ROUNDINGS_WITHOUT_TRUTH
        try:
            found = _observe(function, sample.copied())
        except RecursionError as error:
            raise RunError(
                f"{what} calls the function that it replaces. Bind the original first: `from module import function`."
            ) from error
        except Exception as error:
            raise RunError(f"{what} fails where {against} does not: {describe(error)}") from error
        if found.keys() != expected.keys():
            raise RunError(f"{what} returns another number of tensors than {against} does.")
        verdict = verdicts.judge(found, [expected], truth, factor, floor)
        if not verdict.get("conclusive", True):
            raise RunError(
                f"{what} cannot be checked at {short_name(coarsest)}: from {against}, {verdict['reason']}. "
                "Give it inputs on which the result is finite and well conditioned."
            )
        if verdict["passed"] is False:
            raise RunError(f"{what} disagrees with {against} at {short_name(coarsest)}: {verdict['reason']}.")
        operators = _opcheck(what, function, sample)
    return verdict | {"against": against, "dtype": short_name(coarsest), "opcheck": operators}


def _opcheck(what: str, function: Function, sample: Sample) -> list[str]:
    with _OperatorWatch() as watch:
        _call(function, sample.copied().writable())
    for operator, call in watch.calls.items():
        results = torch.library.opcheck(
            operator, tuple(call.copied().args), call.kwargs, test_utils=OPCHECKS, raise_exception=False
        )
        for test, result in results.items():
            # One test refuses any device but torch's own.
            if isinstance(result, Exception) and not (test == OPCHECKS[1] and isinstance(result, NotImplementedError)):
                raise RunError(f"{what} fails opcheck's {test} in {operator.name()}: {describe(result)}")
    return [operator.name() for operator in watch.calls]
