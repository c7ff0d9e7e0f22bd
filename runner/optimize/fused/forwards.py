"""The forward passes that take the place of a Llama-style layer's and model's. Dynamo traces them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from runner.optimize import llama
from runner.optimize.fused import ops
from runner.optimize.fused.attention import with_our_kernels
from runner.optimize.fused.head import for_matmul
from runner.torch_private.tensors import unsafe_view


def _is_float8(*linears: nn.Module) -> bool:
    """dtype=fp8 converts layers after the swaps are made, so this is asked at each call."""
    return all(type(linear).__name__ == "Float8Linear" for linear in linears)


def _attention_inputs(layer: Any, kind: type, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values by head, and the residual."""
    attention, norm = layer.self_attn, layer.input_layernorm
    linears = [attention.q_proj, attention.k_proj, attention.v_proj]
    by_head = (*hidden.shape[:-1], -1, attention.head_dim)
    if kind is llama.Qwen3Attention:
        normed = norm(hidden)
        query, key, value = (linear(normed).view(by_head) for linear in linears)
        query, key = attention.q_norm(query).transpose(1, 2), attention.k_norm(key).transpose(1, 2)
        return *modeling_llama.apply_rotary_pos_emb(query, key, cos, sin), value.transpose(1, 2), hidden.flatten(0, 1)
    weight = for_matmul(torch.cat([linear.weight for linear in linears]))
    bias = None if linears[0].bias is None else for_matmul(torch.cat([linear.bias for linear in linears]))
    *heads, residual = ops.attention_inputs(
        hidden.flatten(0, 1), norm.weight, norm.variance_epsilon, weight, bias,
        cos.flatten(0, 1), sin.flatten(0, 1), linears[1].out_features, _is_float8(*linears),
    )  # fmt: skip
    return *(each.view(by_head).transpose(1, 2) for each in heads), residual


def _window(layer: Any, kind: type) -> dict[str, int | None]:
    if kind is modeling_llama.LlamaAttention:
        return {}
    owner = layer.self_attn.config if kind is llama.MistralAttention else layer.self_attn
    return {"sliding_window": getattr(owner, "sliding_window", None)}


def _layer_forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return forward_as(type(self), self, hidden_states, *args, **kwargs)


def forward_as(fused: Any, self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The forward of a `fused_layer_class`, for a layer that need not be of that class."""
    # The cache has either name, depending on the version of transformers.
    has_cache = kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None
    is_unusual = args or kwargs.get("output_attentions") or kwargs["position_embeddings"][0].requires_grad
    if has_cache or is_unusual or hidden_states.numel() < fused.fuse_from:
        return fused.unfused_forward(self, hidden_states, *args, **kwargs)
    attention, norm, mlp = self.self_attn, self.post_attention_layernorm, self.mlp
    *heads, residual = _attention_inputs(self, fused.attention_kind, hidden_states, *kwargs["position_embeddings"])
    own = ("position_embeddings", "attention_mask", "cache", "past_key_values")
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(
        attention.config._attn_implementation, modeling_llama.eager_attention_forward
    )
    attended, _ = with_our_kernels(attend)(
        attention, *heads, kwargs.get("attention_mask"),
        dropout=attention.attention_dropout if attention.training else 0.0, scaling=attention.scaling,
        **_window(self, fused.attention_kind), **{name: value for name, value in kwargs.items() if name not in own},
    )  # fmt: skip
    branch = attention.o_proj(attended.reshape(len(residual), -1))
    linears = [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    weights = [for_matmul(linear.weight) for linear in linears]
    result = ops.feed_forward(residual, branch, norm.weight, norm.variance_epsilon, *weights, _is_float8(*linears))
    # A write to a view would drop the hook with which FSDP2 gathers this layer's weights for the backward pass.
    return unsafe_view(result, hidden_states.shape)


@cache
def fused_layer_class(original: Any, attention_kind: type, fuse_from: int) -> type:
    """A subclass rather than a patched forward, which would bypass transformers' checkpointing."""
    members = {
        "unfused_forward": original.forward,
        "attention_kind": attention_kind,
        "fuse_from": fuse_from,
    }
    fused = type(original.__name__, (original,), {"forward": _layer_forward, "__module__": __name__, **members})
    # A saved artifact pickles the class, which must then be found by its name.
    fused.__qualname__ = f"{original.__module__}_{original.__name__}_{fuse_from}".replace(".", "_")
    globals()[fused.__qualname__] = fused
    return fused


def norm_forward(self: Any, hidden_states: Tensor) -> Tensor:
    """One kernel, where Llama's own code has seven."""
    if hidden_states.dtype != self.weight.dtype:
        result: Tensor = type(self).forward(self, hidden_states)
        return result
    return nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


def mlp_forward(self: Any, x: Tensor) -> Tensor:
    weights = [for_matmul(linear.weight) for linear in (self.gate_proj, self.up_proj, self.down_proj)]
    result: Tensor = ops.gated_mlp(for_matmul(x).flatten(0, -2), *weights).view(x.shape)
    # Tensor parallelism leaves this on the last layer, which is not called here.
    return self.down_proj.sum_over_ranks(result) if hasattr(self.down_proj, "sum_over_ranks") else result


def _mean_loss(head: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    hidden, weight = for_matmul(hidden), for_matmul(head.weight)
    scale = 1 / (targets != llama.IGNORED_LABEL).sum()
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in (hidden, weight)]
    loss: Tensor = ops.linear_cross_entropy(
        hidden, weight, targets, scale, llama.IGNORED_LABEL, *wanted, _is_float8(head)
    )
    return loss


def model_forward(self: Any, labels: Tensor, **inputs: Any) -> Any:
    return llama.loss_without_logits(self, labels, inputs, _mean_loss)
