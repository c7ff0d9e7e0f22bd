"""Our own kernels. Where they do not apply, the model's own code runs, and the witness says why."""

import sys
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from torch import nn

from runner.accuracy.samples import device_of
from runner.devices.detect import device_class
from runner.dtypes import DType
from runner.errors import first_cause
from runner.optimize.compile.passes import allow_replays
from runner.optimize.fused import FUSE_FROM, NAME
from runner.optimize.kernels.toolchain import wait_for_triton
from runner.optimize.ops.registry import Registry
from runner.optimize.ops.swaps import ModuleSwap, during_steps
from runner.optimize.ops.witness import Witness
from runner.optimize.providers import Workload, runs_triton
from runner.undo import UndoLog
from runner.versions import why_unsupported
from runner.workloads.instance import Instance

if TYPE_CHECKING:
    from runner.optimize.fused.install import Installer


def fuse_model(model: nn.Module, undo: UndoLog, *, dtype: DType | None = None, fuse_from: int = FUSE_FROM) -> Witness:
    """Until `undo` unwinds. Each kernel is checked first, at `dtype` or else at that of the weights."""
    where, weights = device_of(model.parameters()), (str(weight.dtype) for weight in model.parameters())
    dtype = dtype or DType(weights=next(weights, "float32").removeprefix("torch."))
    registry, witness = Registry(device_class(where.type)(where.index or 0), dtype, undo), Witness()
    if reason := why_no_kernels(registry):
        witness.pass_over(type(model).__name__, NAME, reason)
    else:
        from runner.optimize.fused.layers import LlamaInstaller

        LlamaInstaller(registry, witness, fuse_from).install(model, undo, "its callers may need the logits")
    return witness


def installer_for(model: nn.Module, registry: Registry, witness: Witness, fuse_from: int) -> "Installer | None":
    if reason := why_no_kernels(registry):
        witness.pass_over(type(model).__name__, NAME, reason)
        return None
    # Importing transformers' models takes seconds.
    if "transformers" in sys.modules and any(hasattr(each, "post_attention_layernorm") for each in model.modules()):
        from runner.optimize.fused.layers import LlamaInstaller

        return LlamaInstaller(registry, witness, fuse_from)
    from runner.optimize.fused.install import Installer

    return Installer(registry, witness, fuse_from)


def provide(registry: Registry, workload: Workload) -> None:
    bypasses = not all(isinstance(swap, ModuleSwap) for swap in workload.requested)
    why_bypassed = "it would bypass the functions and operators in custom_ops.swaps" if bypasses else None
    if reason := why_no_kernels(registry) or workload.why_no_layers or why_bypassed:
        workload.witness.pass_over(workload.name, NAME, reason)
        return
    with registry.importing("the fused kernels"):
        from runner.optimize.fused.layers import LlamaInstaller
        from runner.optimize.llama import why_logits_stay
    installer = LlamaInstaller(registry, workload.witness, workload.fuse_from, workload.splits_matrices)

    def install(instance: Instance, undo: UndoLog) -> None:
        tokens = instance.kwargs.get("input_ids")
        installer.install(instance.module, undo, why_logits_stay(instance), None if tokens is None else tokens.numel())
        if workload.graphs and instance.device.startswith("cuda") and isinstance(instance.module, nn.Module):
            allow_replays(instance.module, workload.witness, undo)
        if instance.kind == "train" and instance.device != "meta":
            during_steps(instance, partial(installer.fuse_optimizer, lambda _: True))

    workload.add(install)
    # One build finds the ops that fit, and has them checked. On meta it is free, but some models fail there.
    with suppress(Exception), workload.open("meta"):
        return
    with workload.open(registry.device.torch_device):
        return


def why_no_kernels(registry: Registry) -> str | None:
    if not runs_triton(registry.device):
        return "on a CPU the model's own code runs"
    if not find_spec("triton"):
        return "Triton is not installed"
    with registry.importing("Triton"):
        try:
            from runner.optimize.kernels.trial import launch_trial

            wait_for_triton()
            launch_trial(registry.device.torch_device)
        except Exception as error:
            return f"Triton cannot run a kernel here ({first_cause(error)})"
    return why_unsupported("transformers")
