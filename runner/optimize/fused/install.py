"""Puts the fused forward passes into the parts of a model that match them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from runner.optimize import llama
from runner.optimize.declaration import Function, declaration_of
from runner.optimize.fused import forwards, ops
from runner.optimize.kernels.portable import kernels_for
from runner.optimize.swaps import modules_of, patch_forward
from runner.pipeline import Case
from runner.stages.custom_ops.witness import Witness
from runner.undo import UndoLog
from runner.workloads.blocks import blocks_of
from runner.workloads.instance import Instance

if TYPE_CHECKING:
    from runner.stages.custom_ops.session import Session

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
WIDEST_HEAD = 256


def _layers_in(blocks: list[nn.Module]) -> list[Any]:
    return [module for block in blocks for module in block.modules() if hasattr(module, "self_attn")]


class Installer:
    def __init__(self, session: Session, witness: Witness, provider: str) -> None:
        self._session, self._witness, self._provider = session, witness, provider
        self._used: dict[str, Function] = {}

    def check_what_fits(self, case: Case) -> None:
        run = self._session.run
        # Only a Hugging Face model is sure to build on meta.
        device = "meta" if case.recipe.describe().get("kind") == "hf" else run.device.torch_device
        with case.open(device, "uncompiled"):
            pass
        for name, example in self._used.items():
            self._session.check_on(name, partial(example, float8=run.settings.dtype.math == "fp8"), remember=True)

    def install(self, instance: Instance, undo: UndoLog) -> None:
        name, fuse_from = type(instance.module).__name__, self._session.settings.fuse_from
        layers = _layers_in(blocks_of(instance.module)) or _layers_in(modules_of(instance)[:1])
        if not layers:
            self._witness.pass_over(name, self._provider, "it has no Llama-style layers")
            return
        tokens, head = instance.kwargs.get("input_ids"), getattr(instance.module, "lm_head", None)
        if tokens is not None and isinstance(head, nn.Linear) and tokens.numel() * head.in_features < fuse_from:
            self._witness.pass_over(name, self._provider, "the step is smaller than custom_ops.fuse_from")
            return
        for layer in layers:
            target = type(layer).__name__
            if reason := self._why_not(layer):
                self._witness.pass_over(target, self._provider, reason)
                continue
            original, kind = layer.__class__, llama.attention_kind(layer.self_attn)
            undo.defer(f"the class of a {target}", partial(setattr, layer, "__class__", original))
            layer.__class__ = forwards.fused_layer_class(original, kind, fuse_from)
            if kind is not llama.Qwen3Attention:
                self._expect(target, ops.attention_inputs)
            self._expect(target, ops.feed_forward)
        if reason := llama.why_logits_stay(instance):
            self._witness.pass_over(name, self._provider, reason)
        else:
            patch_forward(instance.module, forwards.model_forward, undo)
            self._expect(name, ops.linear_cross_entropy)

    def _expect(self, target: str, op: Any) -> None:
        declared = declaration_of(op)
        assert declared and declared.example
        self._used[declared.name] = declared.example
        self._witness.expect(target, declared.name, self._provider, lambda: declared.calls)

    def _why_not(self, layer: Any) -> str | None:
        if "forward" in vars(layer) or not llama.same_code(type(layer).forward, LlamaDecoderLayer.forward):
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
        widest = kernels_for(torch.device(self._session.run.device.torch_device)).widest_norm
        if weight.dtype not in DTYPES or len(weight) > widest or attention.head_dim > WIDEST_HEAD:
            return f"the kernels take bf16, fp16 and fp32, hidden sizes to {widest} and heads to {WIDEST_HEAD} wide"
        return None
