"""From a user's module or function and its inputs to the step that is timed."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from runner.dtypes import TORCH_NAMES, DType, short_name
from runner.tensors import tensors_in
from runner.torch_private.tensors import can_redirect_calls
from runner.workloads.callables.holder import Held, Holder
from runner.workloads.callables.own_step import OwnStep, call_model
from runner.workloads.callables.rewind import Rewind
from runner.workloads.callables.trial import Trial
from runner.workloads.instance import Instance


def assemble(function: Callable[..., Any], inputs: Any, held: Held, device: str, kind: str, trial: Trial) -> Instance:
    """`kind` is the step that was asked for. A function that is a whole step keeps its own."""
    args = () if isinstance(inputs, dict) else tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    kwargs = inputs if isinstance(inputs, dict) else {}
    if kind != "forward" and not trial.own_step:
        held = _with_something_to_train(held, tensors_in(inputs), kind)
    on_device = [tensor for _, tensor in held.tensors if tensor.device.type == torch.device(device).type]
    given: dict[str, Any] = {"args": args, "kwargs": kwargs, "held_inputs": on_device, "rewind": Rewind((args, kwargs))}
    if trial.own_step:
        # The compiler stops at `backward()`, but takes `torch.func.grad` only as a whole.
        calls_models = trial.calls_backward and bool(held.models) and not isinstance(function, nn.Module)
        calls_models = calls_models and can_redirect_calls()
        module = Holder(call_model, held) if calls_models else _as_module(function, held)
        eager = function if calls_models else None
        given |= {"optimizers": held.optimizers, "scalers": held.scalers}
        return OwnStep(module, module, device, trial.own_step, function=eager, **given)
    module = _as_module(function, held)
    for _, model in held.models:
        # A frozen model beside the trained one, such as a teacher, keeps the mode that it was given.
        if model is function or kind == "forward" or any(weight.requires_grad for weight in model.parameters()):
            model.train(kind != "forward")
    return Instance(module, module, device, kind, loss=trial.loss, **given)


def _as_module(function: Callable[..., Any], held: Held) -> Callable[..., Any]:
    others = [model for _, model in held.models if model is not function]
    if isinstance(function, nn.Module):
        # A module may keep a helper unregistered, to hide it from `parameters()`.
        own = set(function.parameters())
        others = [model for model in others if not own.issuperset(model.parameters())]
    return Holder(function, held) if others or held.weights else function


def _with_something_to_train(held: Held, inputs: list[torch.Tensor], kind: str) -> Held:
    """Where nothing takes a gradient, an optimizer trains the tensors that the function holds. Else the inputs do."""
    weights = held.all_weights()
    if any(tensor.requires_grad for tensor in (*weights, *inputs)):
        return held
    given = set(map(id, inputs))
    floats = [(name, each) for name, each in held.tensors if each.is_floating_point() and id(each) not in given]
    has_float_inputs = any(tensor.is_floating_point() for tensor in inputs)
    if floats and not weights and (kind == "train" or not has_float_inputs):
        trained = {id(tensor.requires_grad_()) for _, tensor in floats}
        return replace(held, weights=floats, tensors=[named for named in held.tensors if id(named[1]) not in trained])
    for tensor in inputs:
        tensor.requires_grad_(tensor.is_floating_point())
    return held


def dtype_as_run(instance: Instance, trial: Trial, asked: DType) -> tuple[str, bool]:
    """The label, and whether the workload made any use of the dtype that it was given."""
    wanted, math = short_name(asked.weights), trial.matmul_dtype
    weights, inputs = instance.parameters(), instance.inputs()
    stored = _commonest([each for each in weights if each.is_floating_point()] or inputs)
    others = {short_name(dtype) for dtype in (*trial.output_dtypes, *(each.dtype for each in inputs))}
    if stored is None or (not weights and wanted in others and math in (None, wanted)):
        stored = wanted
    if stored == "fp32" and math in ("bf16", "fp16"):
        return f"amp_{math}", wanted in (stored, math)
    if stored == wanted or math == wanted:
        return asked.name, True
    return stored, stored not in TORCH_NAMES or (not math and wanted in others)


def _commonest(tensors: Iterable[torch.Tensor]) -> str | None:
    """Floats come before integers, which are mostly indices."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        sizes[tensor.dtype] += 0 if nn.parameter.is_lazy(tensor) else tensor.numel()
    most = max(sizes, key=lambda dtype: (dtype.is_floating_point, sizes[dtype]), default=None)
    return None if most is None else short_name(most)
