"""Liger's kernels in the places where its own patch for Llama puts them, but undone at teardown."""

import sys
from functools import partial
from importlib.util import find_spec

from runner.errors import InputError
from runner.optimize.fused.references import loss_example
from runner.optimize.ops.registry import Registry
from runner.optimize.ops.swaps import FunctionSwap, ModuleSwap, Swap, modules_of
from runner.optimize.providers import Workload, runs_triton
from runner.undo import UndoLog
from runner.workloads.instance import Instance

NAME = "liger"


def provide(registry: Registry, workload: Workload) -> None:
    if find_spec("liger_kernel") is None:
        raise InputError("The provider liger needs Liger: pip install liger-kernel.")
    if not runs_triton(registry.device):
        raise InputError("Liger's kernels need an accelerator.")
    registry.load_own(f"{__name__}_ops")
    from runner.optimize import llama
    from runner.optimize.providers import liger_ops

    with workload.open(registry.device.torch_device) as instance:
        modules = modules_of(instance.module)
        swaps: list[Swap] = [
            ModuleSwap(name, op, getattr(liger_ops, op), matches)
            for op, matches in (("liger_rms_norm", llama.is_norm), ("liger_swiglu", llama.is_mlp))
            for name in sorted({type(module).__name__ for module in modules if matches(module)})[:1]
        ]
        for home in sorted({type(module).__module__ for module in modules if llama.attention_kind(module)}):
            owner, name = sys.modules[home], "apply_rotary_pos_emb"
            if not any(isinstance(swap, FunctionSwap) and swap.owner is owner for swap in workload.requested):
                swaps.append(FunctionSwap(f"{home}:{name}", "liger_rope", liger_ops.liger_rope, owner, name))
        root, why_logits_stay = type(instance.module), llama.why_logits_stay(instance)
    workload.check_in_step(swaps)
    if why_logits_stay:
        workload.witness.pass_over(root.__name__, NAME, why_logits_stay)
    else:
        op = "liger_linear_cross_entropy"
        registry.check_on(op, lambda device, dtype: loss_example(device, dtype)[:3])
        swaps.append(ModuleSwap(root.__name__, op, liger_ops.model_forward, lambda module: type(module) is root))
    for swap in swaps:
        workload.witness.expect(swap.target, swap.op, NAME, swap.entries)
        workload.add(partial(_install_on_real_tensors, swap))


def _install_on_real_tensors(swap: Swap, instance: Instance, undo: UndoLog) -> None:
    """Liger has no fake kernels. It does the same matrix work as the model's own code, which is counted instead."""
    if instance.device != "meta":
        swap.install(instance, undo)
