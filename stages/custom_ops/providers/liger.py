"""Liger's kernels in the places where its own patch for Llama puts them, but undone at teardown."""

from __future__ import annotations

import sys
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from runner.errors import InputError
from runner.optimize.fused.references import loss_example
from runner.optimize.swaps import FunctionSwap, ModuleSwap, Swap, modules_of
from runner.pipeline import Case, UndoLog
from runner.stages.custom_ops.namespace import ops
from runner.stages.custom_ops.providers import runs_triton
from runner.stages.custom_ops.requests import ModuleRequest
from runner.stages.custom_ops.witness import Witness
from runner.workloads.instance import Instance

if TYPE_CHECKING:
    from runner.stages.custom_ops.session import Session

NAME = "liger"


class Liger:
    def __init__(self, session: Session) -> None:
        if find_spec("liger_kernel") is None:
            raise InputError("The provider liger needs Liger: pip install liger-kernel.")
        if not runs_triton(session.run.device):
            raise InputError("Liger's kernels need an accelerator.")
        session.load(ModuleRequest(f"{__name__}_ops", optional=False, rename={}))
        self._session = session

    def prepare(self, case: Case, witness: Witness, requested: list[Swap]) -> bool:
        from runner.optimize import llama
        from runner.stages.custom_ops.providers import liger_ops

        with case.open(self._session.run.device.torch_device, "uncompiled") as instance:
            modules = modules_of(instance)
            swaps: list[Swap] = [
                ModuleSwap(name, op, getattr(ops, op), matches)
                for op, matches in (("liger_rms_norm", llama.is_norm), ("liger_swiglu", llama.is_mlp))
                for name in sorted({type(module).__name__ for module in modules if matches(module)})[:1]
            ]
            for home in sorted({type(module).__module__ for module in modules if llama.attention_kind(module)}):
                owner, name = sys.modules[home], "apply_rotary_pos_emb"
                if not any(isinstance(swap, FunctionSwap) and swap.owner is owner for swap in requested):
                    swaps.append(FunctionSwap(f"{home}:{name}", "liger_rope", ops.liger_rope, owner, name))
            root, why_logits_stay = type(instance.module), llama.why_logits_stay(instance)
        if swaps:
            self._session.check_in_step(case, witness, swaps, [])
        if why_logits_stay:
            witness.pass_over(root.__name__, NAME, why_logits_stay)
        else:
            op = "liger_linear_cross_entropy"
            self._session.check_on(op, lambda device, dtype: loss_example(device, dtype)[:3])
            swaps.append(ModuleSwap(root.__name__, op, liger_ops.model_forward, lambda module: type(module) is root))
        for swap in swaps:
            witness.expect(swap.target, swap.op, NAME, swap.entries)
            case.add_transform("swap", partial(_install_on_real_tensors, swap))
        return bool(swaps)


def _install_on_real_tensors(swap: Swap, instance: Instance, undo: UndoLog) -> None:
    """Liger has no fake kernels. It does the same matrix work as the model's own code, which is counted instead."""
    if instance.device != "meta":
        swap.install(instance, undo)


provide = Liger
