"""FlagGems' kernels in place of torch's own, for every aten operator that it implements and the step calls."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

from runner.errors import InputError
from runner.optimize.declaration import Function
from runner.optimize.swaps import AtenSwap, Swap, during_steps
from runner.pipeline import Case, UndoLog
from runner.stages.custom_ops.providers import runs_triton
from runner.stages.custom_ops.witness import Witness
from runner.targets import load_module
from runner.torch_private import operators as internals
from runner.workloads.instance import Instance

if TYPE_CHECKING:
    from runner.stages.custom_ops.session import Session

NAME = "flag_gems"


class _Registrations:
    """Stands in for the library that FlagGems registers into, and keeps what it would register."""

    def __init__(self) -> None:
        self.kernels: dict[str, Function] = {}

    def impl(self, operator: str, kernel: Function, *_: Any, **__: Any) -> None:
        self.kernels[operator] = kernel


class FlagGems:
    def __init__(self, session: Session) -> None:
        if not runs_triton(session.run.device):
            raise InputError("FlagGems' kernels need an accelerator.")
        self._session, self._calls = session, Counter[str]()
        registrations = _Registrations()
        with session.run.importing(NAME):
            load_module(NAME).enable(lib=registrations)
        self._kernels = registrations.kernels

    def prepare(self, case: Case, witness: Witness, requested: list[Swap]) -> bool:
        taken = {swap.overload.name() for swap in requested if isinstance(swap, AtenSwap)}
        offered = [operator for operator in self._kernels if f"aten::{operator}" not in taken]
        # Registering hundreds of kernels around every step would be timed with it, so one step finds those in use.
        before = self._calls.copy()
        with case.open(self._session.run.device.torch_device, "uncompiled") as instance:
            self._install(offered, instance, case.undo)
            instance.evaluate()
        used = sorted(self._calls - before)
        for operator in used:
            op = self._kernels[operator].__name__
            witness.expect(f"aten::{operator}", op, NAME, partial(self._calls.__getitem__, operator))
        case.add_transform("swap", partial(self._install, used))
        return True

    def _install(self, operators: list[str], instance: Instance, undo: UndoLog) -> None:
        def override(step: UndoLog) -> None:
            library = internals.open_library("aten", "IMPL", step)
            for operator in operators:
                library.impl(operator, partial(self._call, operator), key, allow_override=True)

        if instance.device != "meta":
            key = internals.dispatch_key(instance.device)
            during_steps(instance, override)

    def _call(self, operator: str, /, *args: Any, **kwargs: Any) -> Any:
        self._calls[operator] += 1
        return self._kernels[operator](*args, **kwargs)


provide = FlagGems
