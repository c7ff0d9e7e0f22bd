"""Puts the fused forward passes into the parts of a model that match them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from runner.optimize import llama
from runner.optimize.compile.passes import keep_eager
from runner.optimize.fused import NAME, forwards, ops
from runner.optimize.fused.head import FusedHead, forward_through, heads_of
from runner.optimize.fused.optimizer import AdamWSwap
from runner.optimize.kernels.portable import kernels_for
from runner.optimize.ops.declaration import declaration_of
from runner.optimize.ops.registry import Registry
from runner.optimize.ops.swaps import modules_of, patch_forward
from runner.optimize.ops.witness import Witness
from runner.optimize.stand_ins import is_patched
from runner.torch_private import tensors
from runner.undo import UndoLog
from runner.workloads.blocks import blocks_of

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
WIDEST_HEAD = 256

Place = Callable[[nn.Module, Callable[..., Any]], None]
"""Makes a function of a module and its arguments that module's forward."""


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

    def install(self, model: object, undo: UndoLog, why_logits_stay: str | None, tokens: int | None = None) -> None:
        """`why_logits_stay` is None for a Llama whose callers read only its loss."""
        name, head = type(model).__name__, getattr(model, "lm_head", None)
        if not isinstance(model, nn.Module):
            return self.witness.pass_over(name, NAME, "it has no Llama-style layers")
        self.add_passes(model, undo)
        layers = _layers_in(blocks_of(model)) or _layers_in(modules_of(model)[:1])
        is_small = tokens is not None and isinstance(head, nn.Linear) and tokens * head.in_features < self.fuse_from
        if not layers:
            self.witness.pass_over(name, NAME, "it has no Llama-style layers")
        elif is_small:
            self.witness.pass_over(name, NAME, "the step is smaller than custom_ops.fuse_from")
        for layer in () if is_small else layers:
            self._fuse_layer(layer, undo)
        if why_logits_stay == llama.LOGITS_NEEDED:
            return self.witness.pass_over(name, NAME, why_logits_stay) if layers and not is_small else None
        if why_logits_stay or is_small or not layers:
            return self.fuse_heads(model, undo, partial(patch_forward, undo=undo), tokens)
        # This form of the same op can be traced, which the strategies other than `regional` need.
        self._use(name, ops.linear_cross_entropy)
        keep_eager(model.get_submodule("lm_head"), undo)
        return patch_forward(model, forwards.model_forward, undo)

    def add_passes(self, model: nn.Module, undo: UndoLog) -> None:
        """What is done to the model's traced graphs."""

    def fuse_heads(self, model: nn.Module, undo: UndoLog, place: Place, tokens: int | None = None) -> None:
        for head in heads_of(model) if tensors.can_defer() and self.registry.dtype.math != "fp8" else ():
            if is_patched(head) or (tokens is not None and tokens * head.out_features < self.fuse_from):
                continue
            place(head, forward_through(FusedHead(type(model).__name__, self.witness, self.fuse_from)))
            keep_eager(head, undo)

    def fuse_optimizer(self, owns: Callable[[torch.Tensor], bool], undo: UndoLog) -> None:
        """On Ascend, torch_npu has a fused AdamW of its own."""
        if self.registry.device.kind != "npu":
            self._adamw.install(owns, undo)

    def fused_class(self, layer: Any) -> Any:
        """None for a module that is no Llama-style layer, or that is passed over."""
        if "self_attn" not in dict(layer.named_children()):
            return None
        if reason := self._why_not(layer):
            return self.witness.pass_over(type(layer).__name__, NAME, reason)
        return forwards.fused_layer_class(layer.__class__, llama.attention_kind(layer.self_attn), self.fuse_from)

    def note_use_of(self, fused: Any) -> None:
        if fused.attention_kind is not llama.Qwen3Attention:
            self._use(fused.__name__, ops.attention_inputs)
        self._use(fused.__name__, ops.feed_forward)

    def _fuse_layer(self, layer: Any, undo: UndoLog) -> None:
        if not (fused := self.fused_class(layer)):
            return
        if self.splits_matrices:
            self._fuse_mlp(layer, undo)
            return
        self.note_use_of(fused)
        undo.defer(f"the class of a {fused.__name__}", partial(setattr, layer, "__class__", layer.__class__))
        layer.__class__ = fused

    def _fuse_mlp(self, layer: Any, undo: UndoLog) -> None:
        reason = "under tensor parallelism, a collective lies between its norms and its matmuls"
        self.witness.pass_over(type(layer).__name__, NAME, reason)
        if self.registry.dtype.math != "fp8":
            self._use(type(layer.mlp).__name__, ops.gated_mlp)
            patch_forward(layer.mlp, forwards.mlp_forward, undo)

    def _use(self, target: str, op: Any) -> None:
        """An op is checked before its first use."""
        declared = declaration_of(op)
        assert declared and declared.example
        example: Any = declared.example
        self.registry.check_on(declared.name, partial(example, float8=self.registry.dtype.math == "fp8"), remember=True)
        self.witness.expect(target, declared.name, NAME, lambda: declared.calls)

    def _why_not(self, layer: Any) -> str | None:
        if is_patched(layer) or not llama.same_code(type(layer).forward, LlamaDecoderLayer.forward):
            return "its forward is not that of Llama's layer"
        attention, mlp = layer.self_attn, layer.mlp
        if not (llama.is_norm(layer.input_layernorm) and llama.is_norm(layer.post_attention_layernorm)):
            return "its norms are not Llama's, or have hooks or swaps"
        if not (llama.is_mlp(mlp) and all(map(llama.is_linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj)))):
            return "its MLP is not SwiGLU of plain linear layers without bias, or has hooks or swaps"
        if not llama.attention_kind(attention):
            return "its attention is not that of Llama, Mistral or Qwen, or has hooks or swaps"
        merged = (attention.q_proj, attention.k_proj, attention.v_proj)
        if not all(llama.is_linear(each, may_have_bias=merged[0].bias is not None) for each in merged):
            return "its projections are not plain linear layers, or have hooks or swaps"
        weight = mlp.down_proj.weight
        widest = kernels_for(torch.device(self.registry.device.torch_device)).widest_norm
        if weight.dtype not in DTYPES or len(weight) > widest or attention.head_dim > WIDEST_HEAD:
            return f"the kernels take bf16, fp16 and fp32, hidden sizes to {widest} and heads to {WIDEST_HEAD} wide"
        return None


def _layers_in(blocks: list[nn.Module]) -> list[Any]:
    return [module for block in blocks for module in block.modules() if "self_attn" in dict(module.named_children())]
