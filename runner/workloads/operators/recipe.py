"""One operator at one shape and dtype, as a case."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from runner.accuracy.check import GRADIENT
from runner.accuracy.operators import check_operator, device_for_wider, widen
from runner.errors import RunError
from runner.results.records import Check
from runner.targets import load_target
from runner.tensors import tensors_in
from runner.torch_private import dispatch
from runner.undo import UndoLog
from runner.workloads.instance import Instance
from runner.workloads.operators.declaration import Function, Operator, Shape, family_name
from runner.workloads.operators.shape_file import as_lists
from runner.workloads.operators.tensors import Tensors
from runner.workloads.recipe import Recipe


def as_function(function: Function) -> Callable[..., Any]:
    found: Callable[..., Any] = load_target(function) if isinstance(function, str) else function
    return found


@dataclass
class OperatorInstance(Instance):
    """Runs the operator's kernels and no others: a loss, or adding to `.grad`, would be timed with them."""

    calls_are_alike: bool = True
    cotangents: list[torch.Tensor] = field(default_factory=list)
    """The gradients of the outputs, made at the first backward pass."""

    def _differentiate(self, inspect: Callable[[Any], None], loss_scale: float | None) -> Any:
        outputs = self._forward(inspect)
        self._backward([output for output in tensors_in(outputs) if output.requires_grad])
        return outputs

    def _backward(self, outputs: list[torch.Tensor]) -> None:
        if not outputs:
            raise RunError("No output depends on an input that has a gradient.")
        if not self.cotangents:
            make = Tensors(self.device, outputs[0].dtype, self.seed + 1)
            self.cotangents += [make(output.shape, output.dtype) for output in outputs]
        self.drop_gradients()
        gradients = torch.autograd.grad(outputs, self.leaves, self.cotangents, allow_unused=True)
        for leaf, gradient in zip(self.leaves, gradients, strict=True):
            leaf.grad = gradient


@dataclass(frozen=True)
class Precision:
    name: str
    tensors: torch.dtype
    autocast: torch.dtype | None = None


@dataclass(frozen=True)
class OperatorRecipe(Recipe):
    operator: Operator
    shape: Shape
    precision: Precision
    step: str = "forward"
    layout: str = "row_major"
    seed: int = 0

    def arguments(self, make: Tensors) -> tuple[tuple[Any, ...], dict[str, Any]]:
        made = self.operator.inputs(make, self.shape)
        arguments = (made,) if isinstance(made, torch.Tensor) else tuple(made)
        has_keywords = bool(arguments) and isinstance(arguments[-1], dict)
        return (arguments[:-1], dict(arguments[-1])) if has_keywords else (arguments, {})

    def build(self, device: str, undo: UndoLog) -> OperatorInstance:
        return self._build(device, lambda tensor: tensor)

    def _build(self, device: str, convert: Callable[[torch.Tensor], torch.Tensor]) -> OperatorInstance:
        make = Tensors(device, self.precision.tensors, self.seed, self.layout)

        def prepare(tensor: torch.Tensor) -> torch.Tensor:
            if not (tensor.is_floating_point() or tensor.is_complex()):
                return convert(tensor)
            is_constant = any(tensor is constant for constant in make.constants)
            return convert(tensor).detach().requires_grad_(self.step == "backward" and not is_constant)

        args, kwargs = dispatch.tree_map_only(torch.Tensor, prepare, self.arguments(make))
        function = as_function(self.operator.reference)
        autocast = self.precision.autocast
        return OperatorInstance(function, function, device, self.step, args, kwargs, autocast=autocast, seed=self.seed)

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "operator",
            "op": self.operator.name,
            "family": family_name(self.operator.family),
            "step": self.step,
            "dtype": self.precision.name,
            "shape": as_lists(self.shape),
            "layout": self.layout,
        }

    def verify(self, reference: Instance, candidate: Instance) -> Check:
        assert isinstance(reference, OperatorInstance)

        def wider() -> dict[str, torch.Tensor]:
            device = device_for_wider(self.precision.tensors, reference.device)
            instance = self._build(reference.device, lambda tensor: widen(tensor, device))
            instance.device, instance.autocast = device, None
            instance.cotangents = [widen(cotangent, device) for cotangent in reference.cotangents]
            return self._results(instance)

        expected, actual = self._results(reference), self._results(candidate)
        return check_operator(actual, expected, wider, self.precision.name, self.operator.tolerance)

    def _results(self, instance: Instance) -> dict[str, torch.Tensor]:
        outputs = instance.evaluate()
        checked = self.operator.checked(outputs) if self.operator.checked else outputs
        # A function that returns nothing has written to its inputs.
        tensors = tensors_in(checked) or tensors_in((instance.args, instance.kwargs))
        results = {f"output {position}": tensor.detach() for position, tensor in enumerate(tensors)}
        for position, leaf in enumerate(instance.leaves):
            results[f"{GRADIENT}input {position}"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        return results
