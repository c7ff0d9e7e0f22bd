"""Puts into a model what serves any architecture: the graph passes, the fused loss and the optimizer's kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from runner.optimize.compile.passes import add_pass, keep_eager
from runner.optimize.fused import NAME, ops
from runner.optimize.fused.head import FusedHead, forward_through, start_building
from runner.optimize.fused.optimizer import AdamWSwap
from runner.optimize.ops.declaration import declaration_of
from runner.optimize.ops.registry import Registry
from runner.optimize.ops.witness import Witness
from runner.optimize.rewrites.rewriter import Rewriter
from runner.optimize.stand_ins import is_patched
from runner.torch_private import tensors
from runner.undo import UndoLog
from runner.workloads.blocks import heads_of

Place = Callable[[nn.Module, Callable[..., Any]], None]
"""Makes a function of a module and its arguments that module's forward."""


@dataclass(frozen=True)
class FusedForward:
    """Another forward for a module, which keeps its class. FSDP2 may build on that."""

    function: Callable[..., Any]
    """Of `bound`, the module, and its arguments."""
    bound: tuple[Any, ...]
    ops: tuple[Any, ...]
    is_whole: bool
    """Whether it leaves nothing for a compiler to fuse, in a call with no mask."""


@dataclass
class Installer:
    registry: Registry
    witness: Witness
    fuse_from: int
    splits_matrices: bool = False
    """Whether tensor parallelism will put a collective between each norm and its matmul."""

    def __post_init__(self) -> None:
        self.registry.load_own(ops.__name__)
        self._adamw = AdamWSwap(self.witness)
        self._rewriter = Rewriter(self.registry, self.witness, self.fuse_from)

    def add_passes(self, model: nn.Module, undo: UndoLog) -> None:
        """What is done to the model's traced graphs."""
        add_pass(model, self._rewriter, undo)

    def fuse_heads(self, model: nn.Module, undo: UndoLog, place: Place, tokens: int | None = None) -> None:
        for head in heads_of(model) if tensors.can_defer() and self.registry.dtype.math != "fp8" else ():
            if is_patched(head) or (tokens is not None and tokens * head.out_features < self.fuse_from):
                continue
            place(head, forward_through(FusedHead(type(model).__name__, self.witness, self.fuse_from)))
            keep_eager(head, undo)

    def start_building(self, model: nn.Module) -> None:
        for head in heads_of(model):
            start_building(head, torch.device(self.registry.device.torch_device))
        if trained := [weight for weight in model.parameters() if weight.requires_grad]:
            self._adamw.start_building(trained[0].dtype, torch.device(self.registry.device.torch_device))

    def fuse_optimizer(self, owns: Callable[[torch.Tensor], bool], undo: UndoLog) -> None:
        """On Ascend, torch_npu has a fused AdamW of its own."""
        if self.registry.device.kind != "npu":
            self._adamw.install(owns, undo)

    def fused_forward(self, module: nn.Module) -> FusedForward | None:
        return None

    def note_use(self, target: str, op: Any) -> None:
        declared = declaration_of(op)
        assert declared
        self.witness.expect(target, declared.name, NAME, lambda: declared.calls)
