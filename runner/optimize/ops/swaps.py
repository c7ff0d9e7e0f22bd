"""The kinds of swap: a module's forward, a function and an aten operator."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

from runner.optimize.ops.declaration import Function
from runner.optimize.ops.entries import ENTRIES, note_entry
from runner.torch_private import operators as internals
from runner.undo import UndoLog
from runner.workloads.instance import Instance

Spy = Callable[[Function], Function]
"""Given the target as it was, gives what to put in its place."""


def noting(key: str, function: Function) -> Function:
    def swapped(*args: Any, **kwargs: Any) -> Any:
        note_entry(key)
        return function(*args, **kwargs)

    return swapped


def modules_of(model: object) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else []


def patch_forward(module: object, function: Function, undo: UndoLog) -> None:
    # A saved artifact pickles the method, which is looked up on its module by this name.
    function.__name__ = "forward"
    undo.set_attribute(module, "forward", MethodType(function, module))


def during_steps(instance: Instance, change: Callable[[UndoLog], None]) -> None:
    """A change to the whole process holds only while this instance runs: another form may be open beside it."""

    @contextmanager
    def changed() -> Iterator[None]:
        with UndoLog() as undo:
            change(undo)
            yield

    instance.around_step.append(changed)


@dataclass(eq=False)
class Swap(ABC):
    target: str
    op: str
    replacement: Function

    def __post_init__(self) -> None:
        # Made once: compiled code is tied to the function, and must serve every build of the case.
        self.noted = noting(self.target, self.replacement)

    @abstractmethod
    def install(self, instance: Instance, undo: UndoLog, spy: Spy | None = None) -> None:
        """Put in the replacement, or else what `spy` gives."""

    def entries(self) -> int:
        return ENTRIES[self.target]

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """The process as the replacement will find it."""
        yield


@dataclass(eq=False)
class ModuleSwap(Swap):
    """The replacement takes the module first. Each instance is patched: compiled code would miss a patched class."""

    matches: Callable[[nn.Module], bool]

    def install(self, instance: Instance, undo: UndoLog, spy: Spy | None = None) -> None:
        for module in filter(self.matches, modules_of(instance.module)):
            patch_forward(module, spy(type(module).forward) if spy else self.noted, undo)


@dataclass(eq=False)
class FunctionSwap(Swap):
    owner: object
    name: str

    def install(self, instance: Instance, undo: UndoLog, spy: Spy | None = None) -> None:
        function = spy(getattr(self.owner, self.name)) if spy else self.noted
        during_steps(instance, lambda step: step.set_attribute(self.owner, self.name, function))

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with UndoLog() as undo:
            undo.set_attribute(self.owner, self.name, self.noted)
            yield


@dataclass(eq=False)
class AtenSwap(Swap):
    """Replaces the kernel, so the operator keeps its own gradient formula."""

    overload: Any

    def install(self, instance: Instance, undo: UndoLog, spy: Spy | None = None) -> None:
        if instance.device == "meta":
            return
        key = internals.dispatch_key(instance.device)
        original = torch.library.get_kernel(self.overload, key)
        function = spy(self.overload) if spy else self.noted
        # Inside the replacement, the operator means its own kernel again.
        state = threading.local()

        @torch.compiler.disable
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(state, "inside", False):
                return original.call_boxed(keys, *args, **kwargs)
            state.inside = True
            try:
                return function(*args, **kwargs)
            finally:
                state.inside = False

        def override(step: UndoLog) -> None:
            library = internals.open_library("aten", "IMPL", step)
            library.impl(self.overload, kernel, key, with_keyset=True, allow_override=True)
            internals.keep_from_inductor(self.overload, step)

        during_steps(instance, override)
