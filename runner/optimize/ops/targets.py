"""Turns an entry of `custom_ops.swaps` into a swap."""

import inspect
from typing import Any

import torch
from torch import nn

from runner.errors import InputError, unknown
from runner.optimize.ops.declaration import Function
from runner.optimize.ops.requests import Argument, SwapRequest
from runner.optimize.ops.swaps import AtenSwap, FunctionSwap, ModuleSwap, Swap, modules_of
from runner.targets import load_module, load_target
from runner.torch_private import dispatch, needed_for, process
from runner.torch_private import operators as internals


def resolve(request: SwapRequest, op: Function, model: object) -> Swap:
    """A bare class name is looked up among the modules of `model`."""
    target = request.target
    if request.aten_operator:
        with needed_for("swapping aten operators"):
            overload = _aten_overload(request.aten_operator)
            internals.require_overriding()
            parameters = {each.name: each.default_value for each in internals.arguments_of(overload)}
        return AtenSwap(target, request.op, _caller(request, op, parameters), overload)
    path = target.removesuffix(".forward")
    if path.isidentifier():
        classes = {type(module).__name__: type(module) for module in modules_of(model)}
        if path not in classes:
            raise unknown("module class in the workload", path, classes)
        found: Any = classes[path]
    else:
        found = load_target(path)
    if inspect.isclass(found) and issubclass(found, nn.Module):
        takes_module = next(iter(_parameters(op)), None) in ("self", "module")
        replacement = _caller(request, op, _parameters(found.forward), skipped=int(not takes_module))
        return ModuleSwap(target, request.op, replacement, lambda module: _inherits_forward(module, found))
    if inspect.isclass(found) or not callable(found):
        raise InputError(f"The swap target {target} is not a module class, a function or an aten operator.")
    module, _, attributes = target.rpartition(":" if ":" in target else ".")
    inner, _, name = attributes.rpartition(".")
    owner = load_target(f"{module}:{inner}") if inner else load_module(module)
    return FunctionSwap(target, request.op, _caller(request, op, _parameters(getattr(owner, name))), owner, name)


def _inherits_forward(module: nn.Module, wanted: Any) -> bool:
    return isinstance(module, wanted) and inspect.unwrap(type(module).forward) is inspect.unwrap(wanted.forward)


def _aten_overload(name: str) -> Any:
    operator, _, overload = name.partition(".")
    if not hasattr(torch.ops.aten, operator):
        known = (each.removeprefix("aten::").partition(".")[0] for each in process.operator_names())
        raise unknown("aten operator", operator, known)
    packet = getattr(torch.ops.aten, operator)
    # Where there is a `Tensor` overload, `default` is the one for Python numbers.
    overload = overload or ("Tensor" if "Tensor" in packet.overloads() else "default")
    if overload not in packet.overloads():
        raise unknown(f"overload of aten::{operator}", overload, packet.overloads())
    if getattr(packet, overload).has_kernel_for_dispatch_key(dispatch.COMPOSITE):
        raise InputError(
            f"aten::{name} has no kernel to replace: torch writes it as other operators. "
            f"Swap one of those, or the function, such as torch.nn.functional:{operator}."
        )
    return getattr(packet, overload)


def _parameters(function: Function) -> dict[str, Any]:
    """Their defaults by name. A built-in function may not tell."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {each.name: None if each.default is each.empty else each.default for each in named}


def _caller(request: SwapRequest, op: Function, parameters: dict[str, Any], skipped: int = 0) -> Function:
    """Takes the target's arguments and calls the op, in code that Dynamo can trace."""
    if request.arguments is None:
        return lambda *args, **kwargs: op(*args[skipped:], **kwargs)
    getters = [(keyword, _getter(request, argument, parameters)) for keyword, argument in request.arguments]

    def call(*args: Any, **kwargs: Any) -> Any:
        positional = [get(args, kwargs) for keyword, get in getters if keyword is None]
        return op(*positional, **{keyword: get(args, kwargs) for keyword, get in getters if keyword is not None})

    return call


def _getter(request: SwapRequest, argument: Argument, parameters: dict[str, Any]) -> Function:
    source, attributes, constant = argument.source, argument.attributes, argument.constant
    if source is None:
        return lambda args, kwargs: constant
    names = list(parameters)
    if isinstance(source, str) and source not in names:
        raise InputError(f"{unknown(f'argument of {request.target}:', source, names)} args[0] takes one by position.")
    position = source if isinstance(source, int) else names.index(source)
    name = names[position] if position < len(names) else ""
    default = parameters.get(name)

    def get(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = args[position] if position < len(args) else kwargs.get(name, default)
        for attribute in attributes:
            value = getattr(value, attribute)
        return value

    return get
