"""FlagGems' kernels in place of torch's own, for every aten operator that it implements and the step calls."""

from collections import Counter
from functools import cache, partial
from inspect import signature
from types import SimpleNamespace
from typing import Any

from torch.library import Library

from runner.errors import InputError
from runner.optimize.ops.declaration import Function
from runner.optimize.ops.registry import Registry
from runner.optimize.ops.swaps import AtenSwap, during_steps
from runner.optimize.providers import Workload, runs_triton
from runner.targets import load_module
from runner.torch_private import operators as internals
from runner.undo import UndoLog
from runner.workloads.instance import Instance

NAME = "flag_gems"
# A torch that lacks this argument still replaces its own kernels, though none from Python.
OVERRIDING = {"allow_override": True} if "allow_override" in signature(Library.impl).parameters else {}


def provide(registry: Registry, workload: Workload) -> None:
    if not runs_triton(registry.device):
        raise InputError("FlagGems' kernels need an accelerator.")
    with registry.importing(NAME):
        kernels, calls = _kernels_of(load_module(NAME).enable), Counter[str]()

    def call(operator: str, /, *args: Any, **kwargs: Any) -> Any:
        calls[operator] += 1
        return kernels[operator](*args, **kwargs)

    def install(operators: list[str], instance: Instance, undo: UndoLog) -> None:
        def override(step: UndoLog) -> None:
            library = internals.open_library("aten", "IMPL", step)
            for operator in operators:
                library.impl(operator, partial(call, operator), key, **OVERRIDING)

        if instance.device != "meta":
            key = internals.dispatch_key(instance.device)
            during_steps(instance, override)

    taken = {swap.overload.name() for swap in workload.requested if isinstance(swap, AtenSwap)}
    # Registering hundreds of kernels around every step would be timed with it, so one step finds those in use.
    with workload.open(registry.device.torch_device) as instance:
        install([operator for operator in kernels if f"aten::{operator}" not in taken], instance, registry.undo)
        instance.evaluate()
    for operator in sorted(calls):
        count = partial(calls.__getitem__, operator)
        workload.witness.expect(f"aten::{operator}", kernels[operator].__name__, NAME, count)
    workload.add(partial(install, sorted(calls)))


@cache
def _kernels_of(enable: Function) -> dict[str, Function]:
    """What FlagGems would register, taken from a stand-in for the library that it registers into."""
    kernels: dict[str, Function] = {}
    enable(lib=SimpleNamespace(impl=lambda operator, kernel, *_, **__: kernels.update({operator: kernel})))
    return kernels
