"""Our own kernels. Where they do not apply, the model's own code runs, and the result says why."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from runner.optimize.swaps import ModuleSwap, Swap
from runner.pipeline import Case
from runner.stages.custom_ops.providers import runs_triton
from runner.stages.custom_ops.requests import ModuleRequest
from runner.stages.custom_ops.witness import Witness

if TYPE_CHECKING:
    from runner.stages.custom_ops.session import Session

NAME = "fused"


class Fused:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._loaded = False

    def prepare(self, case: Case, witness: Witness, requested: list[Swap]) -> bool:
        if reason := self._why_not(case, requested):
            witness.pass_over(case.name, NAME, reason)
            return False
        run = self._session.run
        with run.importing("the fused kernels"):
            from runner.optimize.fused.install import Installer
        if not self._loaded:
            self._session.load(ModuleRequest("runner.optimize.fused.ops", optional=False, rename={}))
            self._loaded = True
        installer = Installer(self._session, witness, NAME)
        case.add_transform("swap", installer.install)
        installer.check_what_fits(case)
        return True

    def _why_not(self, case: Case, requested: list[Swap]) -> str | None:
        run, work = self._session.run, case.recipe.describe()
        if not runs_triton(run.device):
            return "on a CPU the model's own code runs"
        if not case.needs.fused_layers:
            return "it is a single operator"
        if work.get("step") == "decode":
            return "a decode step is too small for these kernels, and reads a cache"
        if find_spec("triton") is None:
            return "Triton is not installed"
        if not all(isinstance(swap, ModuleSwap) for swap in requested):
            return "it would bypass the functions and operators in custom_ops.swaps"
        return None


provide = Fused
