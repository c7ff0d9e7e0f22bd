"""Puts the fused forward passes into the parts of a model that have the code of transformers' Llama."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

from runner.optimize import llama
from runner.optimize.compile.passes import keep_eager
from runner.optimize.fused import NAME, forwards, ops
from runner.optimize.fused.install import FusedForward, Installer
from runner.optimize.kernels.portable import kernels_for
from runner.optimize.ops.declaration import Example, declaration_of
from runner.optimize.ops.swaps import modules_of, patch_forward
from runner.optimize.stand_ins import is_patched
from runner.undo import UndoLog
from runner.workloads.blocks import blocks_of

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
WIDEST_HEAD = 256


@dataclass
class LlamaInstaller(Installer):
    _examples: dict[str, Example] = field(default_factory=dict)
    """Of the ops in use."""

    def install(self, model: object, undo: UndoLog, why_logits_stay: str | None, tokens: int | None = None) -> None:
        """`why_logits_stay` is None for a Llama whose callers read only its loss."""
        self._install(model, undo, why_logits_stay, tokens)
        self.registry.check_own(self._examples)

    def _install(self, model: object, undo: UndoLog, why_logits_stay: str | None, tokens: int | None) -> None:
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

    def fused_forward(self, module: Any) -> FusedForward | None:
        if llama.same_code(type(module).forward, LlamaRMSNorm.forward) and not is_patched(module):
            return FusedForward(forwards.norm_forward, (), (), is_whole=True)
        if not (fused := self._fused_class(module)):
            return None
        used = _ops_of(fused)
        return FusedForward(forwards.forward_as, (fused,), used, is_whole=ops.attention_inputs in used)

    def _fused_class(self, layer: Any) -> Any:
        """None for a module that is no Llama-style layer, or that is passed over."""
        if "self_attn" not in dict(layer.named_children()):
            return None
        if reason := self._why_not(layer):
            return self.witness.pass_over(type(layer).__name__, NAME, reason)
        return forwards.fused_layer_class(layer.__class__, llama.attention_kind(layer.self_attn), self.fuse_from)

    def _fuse_layer(self, layer: Any, undo: UndoLog) -> None:
        if not (fused := self._fused_class(layer)):
            return
        if self.splits_matrices:
            self._fuse_mlp(layer, undo)
            return
        attention, width = layer.self_attn, layer.mlp.down_proj.out_features
        heads = tuple(each.out_features // attention.head_dim for each in (attention.q_proj, attention.k_proj))
        for op in _ops_of(fused):
            sizes = {"heads": heads, "head_width": attention.head_dim} if op is ops.attention_inputs else {}
            self._use(fused.__name__, op, width=width, **sizes)
        undo.defer(f"the class of a {fused.__name__}", partial(setattr, layer, "__class__", layer.__class__))
        layer.__class__ = fused

    def _fuse_mlp(self, layer: Any, undo: UndoLog) -> None:
        reason = "under tensor parallelism, a collective lies between its norms and its matmuls"
        self.witness.pass_over(type(layer).__name__, NAME, reason)
        if self.registry.dtype.math != "fp8":
            self._use(type(layer.mlp).__name__, ops.gated_mlp)
            patch_forward(layer.mlp, forwards.mlp_forward, undo)

    def _use(self, target: str, op: Any, **sizes: Any) -> None:
        """On an accelerator its example gets the model's sizes, so that the check builds the kernels that will run."""
        declared = declaration_of(op)
        assert declared and declared.example
        example: Any = declared.example
        sizes = sizes if self.registry.device.kind == "cuda" else {}
        self._examples.setdefault(declared.name, partial(example, float8=self.registry.dtype.math == "fp8", **sizes))
        self.note_use(target, op)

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


def _ops_of(fused: Any) -> tuple[Any, ...]:
    is_qwen3 = fused.attention_kind is llama.Qwen3Attention
    return (ops.feed_forward,) if is_qwen3 else (ops.attention_inputs, ops.feed_forward)
