"""Hooks on functions that the dispatcher never sees: Triton launches, extension modules, vendors' wrappers."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial, update_wrapper
from importlib.util import find_spec
from types import ClassMethodDescriptorType
from typing import Any

import torch

from runner.errors import InputError
from runner.flops.aliases import hook_aliases
from runner.flops.calls import STATE, call_as_whole
from runner.flops.catalog import BUILT_IN_HOOKS
from runner.flops.formulas.launches import LAUNCHERS, innermost
from runner.flops.registry import REGISTERED, names_an_operator
from runner.flops.values import forget
from runner.flops.work import Formula
from runner.targets import load_module, load_target
from runner.tensors import tensors_in
from runner.undo import UndoLog


@dataclass
class Hooks:
    installed: dict[str, Formula] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """Built-in targets that are not here, and why."""
    on_every_thread: bool = False
    """Else only the threads that are counted notice them."""
    wrap: Callable[[Any], Any] | None = None
    """What goes round each hook."""


IN_PLACE = Hooks()


@contextmanager
def hooks_installed(on_every_thread: bool = True, only: Callable[[str], bool] = bool) -> Iterator[Hooks]:
    """While it is open, each call of a target opens a profiler range, and adds to the count if one is running."""
    with UndoLog() as undo:
        undo.set_attribute(IN_PLACE, "on_every_thread", on_every_thread or IN_PLACE.on_every_thread)
        swaps: list[tuple[Any, Any]] = []
        users = {target: formula for target, formula in REGISTERED.items() if not names_an_operator(target)}
        for target, formula in (BUILT_IN_HOOKS | users).items():
            if not only(target):
                continue
            is_new = target not in IN_PLACE.installed
            if is_new and target not in users and (reason := IN_PLACE.skipped.get(target) or why_absent(target)):
                undo.set_item(IN_PLACE.skipped, target, reason)
                continue
            undo.set_item(IN_PLACE.installed, target, formula)
            if is_new:
                _install(target, swaps, undo)
        if swaps:
            hook_aliases(swaps, undo)
        yield IN_PLACE


@cache
def _is_installed(package: str) -> bool:
    return find_spec(package) is not None


def why_absent(target: str) -> str | None:
    package = target.partition(":")[0].partition(".")[0]
    if package not in sys.modules and not _is_installed(package):
        return f"{package} is not installed"
    try:
        load_target(target)
    except InputError as error:
        return str(error)
    return None


def _install(target: str, swaps: list[tuple[Any, Any]], undo: UndoLog) -> None:
    module, _, path = target.rpartition(":")
    function = load_target(target)
    parent, _, attribute = path.rpartition(".")
    owner = load_target(f"{module}:{parent}") if parent else load_module(module)
    is_kernel = hasattr(function, "run") and hasattr(function, "__getitem__") and not inspect.isclass(function)
    if inspect.isclass(function) or not (is_kernel or callable(function)):
        way_out = f" Name one of its methods, such as {target}.forward." if inspect.isclass(function) else ""
        raise InputError(f"{target} cannot be hooked: it is not a function or a Triton kernel.{way_out}")
    if is_kernel:
        owner, attribute, function = function, "run", function.run
    hook = _hook(target, function, is_kernel)
    stored = inspect.getattr_static(owner, attribute)
    if inspect.isclass(owner) and isinstance(stored, classmethod | ClassMethodDescriptorType):
        # A subclass that inherits the method must still get its own class.
        placed: Any = classmethod(
            lambda cls, *args, **kwargs: _hook(target, stored.__get__(None, cls))(*args, **kwargs)
        )
    elif inspect.isclass(owner) and (isinstance(stored, staticmethod) or not hasattr(stored, "__get__")):
        placed = staticmethod(hook)
    else:
        placed = hook
    try:
        undo.set_attribute(owner, attribute, placed)
    except (AttributeError, TypeError) as error:
        raise InputError(f"{target} cannot be hooked: {error}. Name a Python function that calls it.") from error
    if not is_kernel and target not in LAUNCHERS:
        swaps.append((function, hook))


def _hook(target: str, function: Callable[..., Any], is_kernel: bool = False) -> Callable[..., Any]:
    name = target.rpartition(":")[2]

    def hook(*args: Any, **kwargs: Any) -> Any:
        # Dynamo traces straight through to the function. An alias that outlived the hook does nothing either.
        if torch.compiler.is_compiling() or (formula := IN_PLACE.installed.get(target)) is None:
            return function(*args, **kwargs)
        if not (IN_PLACE.on_every_thread or STATE.is_observed):
            return function(*args, **kwargs)
        if not is_kernel and target not in LAUNCHERS:
            return call_as_whole(name, formula, function, args, kwargs)
        if kwargs.get("warmup"):  # It only compiles.
            return function(*args, **kwargs)
        label = name if is_kernel else f"triton:{innermost(args[0]).__name__}"
        return call_as_whole(label, partial(_of_launch, formula), partial(_launch, function), args, kwargs)

    return update_wrapper(IN_PLACE.wrap(hook) if IN_PLACE.wrap else hook, function, updated=())


def _of_launch(formula: Formula, *args: Any, grid: object = None, warmup: object = None, **kwargs: Any) -> Any:
    return formula(*args, **kwargs)


def _launch(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Triton would launch on meta's null pointers, and ruin the device's context. A launch returns no tensor."""
    on_meta = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_meta]
    for tensor in on_meta:
        forget(tensor)
    return None if on_meta else run(*args, **kwargs)
