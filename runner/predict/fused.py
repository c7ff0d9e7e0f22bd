"""Runs the code of `custom_ops=fused` on meta as a chip would, with each launch noted and none made."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from runner.dtypes import short_name
from runner.flops.operators import plain_tensors
from runner.optimize.ops.declaration import NAMESPACE, declaration_of
from runner.predict.kernels import Matmul
from runner.predict.recorder import Recorder
from runner.results.presets import Preset
from runner.undo import UndoLog

KERNELS = "runner.optimize.kernels"
FUSED = "runner.optimize.fused"
TRITON = ("triton", "triton.language")
# Only Hopper has this much shared memory a multiprocessor and this few of them.
HOPPER_SHARED_BYTES, MOST_HOPPER_MULTIPROCESSORS = 233472, 144


def import_kernels(undo: UndoLog) -> None:
    """A laptop has no Triton. The kernels' modules are then imported around a stand-in, until `undo` unwinds."""
    if not find_spec("triton"):
        from unittest.mock import MagicMock

        import_module("runner.optimize.llama")
        undo.defer("the kernels' modules", lambda: _forget(before))
        before = set(sys.modules)
        with UndoLog() as importing:
            for name in TRITON:
                importing.set_item(sys.modules, name, MagicMock())
            import_module(f"{FUSED}.install")
    import_module(f"{FUSED}.install")


def _forget(before: set[str]) -> None:
    for name in [name for name in sys.modules if name.startswith((KERNELS, FUSED)) and name not in before]:
        package, _, own = name.rpartition(".")
        vars(sys.modules.get(package, lambda: None)).pop(own, None)
        del sys.modules[name]


def use_kernels_of(preset: Preset, launch: Callable[..., None], undo: UndoLog) -> None:
    """`launch` is a recorder's."""
    kernels = _kernels_of(preset, launch)

    def swiglu(both: Tensor) -> Tensor:
        hidden = both.new_empty((len(both), both.shape[1] // 2))
        launch("npu_swiglu", [both, hidden])
        return hidden

    def swiglu_backward(grad_out: Tensor, both: Tensor) -> Tensor:
        grads = torch.empty_like(both)
        launch("npu_swiglu_backward", [grad_out, both, grads])
        return grads

    def for_matmul(tensor: Tensor, *, copy: bool = False) -> Tensor:
        return tensor.to(
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else tensor.dtype, copy=copy
        )

    twins = {
        (f"{FUSED}.head", "for_matmul"): for_matmul,
        (f"{KERNELS}.portable", "kernels_for"): lambda _: kernels,
        (f"{KERNELS}.launch", "launch"): lambda _, __, *arguments, **___: launch("triton", plain_tensors(arguments)),
        (f"{KERNELS}.npu", "swiglu"): swiglu,
        (f"{KERNELS}.npu", "swiglu_backward"): swiglu_backward,
    }
    modules = [module for name, module in sys.modules.items() if name.startswith((KERNELS, FUSED))]
    for (home, name), twin in twins.items():
        original = getattr(sys.modules[home], name)
        for module in (each for each in modules if vars(each).get(name) is original):
            undo.set_attribute(module, name, twin)
    # Only so does the loss walk through its chunks.
    undo.set_attribute(sys.modules[f"{FUSED}.blocks"], "holds_data", lambda _: True)


def follow_operators(recorder: Recorder) -> None:
    declared = filter(None, map(declaration_of, vars(sys.modules[f"{FUSED}.ops"]).values()))
    recorder.inner_kernels = {f"{NAMESPACE}::{each.name}": each.fake for each in declared}


def _kernels_of(preset: Preset, launch: Callable[..., None]) -> Any:
    from runner.optimize.kernels.npu import AscendKernels
    from runner.optimize.kernels.portable import Kernels

    @dataclass(frozen=True)
    class Hopper(Kernels):
        """The buffers and the work of the matmuls that do their own elementwise work."""

        widest_norm: int = field(default=16384)

        def gated_matmul(self, x: Tensor, gate_weight: Tensor, up_weight: Tensor, *rest: Any) -> list[Tensor]:
            if not _suits_hopper(x):
                return super().gated_matmul(x, gate_weight, up_weight, *rest)
            kept = [x.new_empty((len(x), len(gate_weight)), dtype=torch.bfloat16) for _ in range(2)]
            launch("triton", [x, gate_weight, up_weight, *kept], [_product(x, 2 * len(gate_weight), "nt")])
            return kept

        def gated_grads(self, grad_out: Tensor, down_weight: Tensor, kept: list[Tensor]) -> tuple[Tensor, Tensor]:
            if not _suits_hopper(grad_out):
                return super().gated_grads(grad_out, down_weight, kept)
            grads = torch.empty_like(kept[0]), torch.empty_like(kept[0])
            launch("triton", [grad_out, down_weight, *kept, *grads], [_product(grad_out, down_weight.shape[1], "nn")])
            return grads

        def copies_of_logits(self, x: Tensor, weight: Tensor) -> int:
            return 1 if _suits_hopper(x) else 2

        def logit_grads(self, x: Tensor, weight: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
            if not _suits_hopper(x):
                return super().logit_grads(x, weight, labels, *rest)
            grads = x.new_empty((len(x), len(weight)), dtype=torch.bfloat16)
            launch("triton", [x, weight, grads], [_product(x, len(weight), "nt")])
            return grads, x.new_empty(len(x), dtype=torch.float32)

    if preset.kind == "npu":
        return AscendKernels()
    return Hopper() if is_hopper(preset) else Kernels(widest_norm=Hopper.widest_norm)


def is_hopper(preset: Preset) -> bool:
    shared, cores = preset.buffers.get("shared"), preset.cores.get("multiprocessors")
    return bool(shared and cores and shared.value == HOPPER_SHARED_BYTES and cores.value <= MOST_HOPPER_MULTIPROCESSORS)


def _suits_hopper(x: Tensor) -> bool:
    return x.dtype in (torch.bfloat16, torch.float8_e4m3fn)


def _product(x: Tensor, columns: int, layout: str) -> Matmul:
    return Matmul(len(x), columns, x.shape[1], short_name(x.dtype), layout=layout)
