"""Reads a transformers model as a stack of norms, projections, attention and experts.

A part counts as known if its code equals that of the same part in a family below, whatever its name. What is read
holds modules and no tensors, so it sees weights that change.
"""

import inspect
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

import torch
from torch import Tensor, nn

from runner.optimize.llama import same_code
from runner.optimize.stand_ins import is_patched
from runner.torch_private.operators import has_hooks

Activation = Literal["silu", "gelu_tanh"]
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FAMILIES = {
    "Llama": "llama", "Mistral": "mistral", "Ministral": "ministral", "Mixtral": "mixtral", "Qwen2": "qwen2",
    "Qwen3": "qwen3", "Qwen3Moe": "qwen3_moe", "Gemma": "gemma", "Gemma3": "gemma3", "Phi3": "phi3",
    "SmolLM3": "smollm3",
}  # fmt: skip
ACTIVATIONS: dict[str, Activation] = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}
# With "dynamic" and "longrope" a position's angles depend on how long the sequence has become.
FIXED_ROPES = {"default", "linear", "llama3", "yarn"}
ATTENTION_FUNCTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
NO_ROPE = "none"


class UnknownModelError(Exception):
    """The message says which part is not known."""


@dataclass(frozen=True)
class Norm:
    module: Any
    eps: float
    offset: float
    """Gemma multiplies by 1 + weight."""


@dataclass(frozen=True)
class Attention:
    inputs: tuple[Any, ...]
    """Linears whose outputs, side by side, are queries, keys and values."""
    output: Any
    heads: int
    key_heads: int
    width: int
    scale: float
    window: int | None
    rope: str | None
    """The type of layer, where each has its own angles."""
    query_norm: Norm | None
    key_norm: Norm | None


@dataclass(frozen=True)
class Mlp:
    inputs: tuple[Any, ...]
    """Linears whose outputs, side by side, are gate and up."""
    output: Any
    activation: Activation


@dataclass(frozen=True)
class Moe:
    router: Any
    experts: Any
    top_k: int
    normalises: bool
    activation: Activation


@dataclass(frozen=True)
class Layer:
    before_attention: Norm
    attention: Attention
    after_attention: Norm | None
    before_mlp: Norm
    mlp: Mlp | Moe
    after_mlp: Norm | None


@dataclass(frozen=True)
class Stack:
    embedding: Any
    rotary: Any
    layers: tuple[Layer, ...]
    norm: Norm
    head: Any
    logit_cap: float | None
    dtype: torch.dtype
    device: torch.device

    def angles(self, rope: str | None, positions: int) -> tuple[Tensor, Tensor]:
        """cos and sin as [positions, head width], by the model's own code."""
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        layer_type = () if rope in (None, NO_ROPE) else (rope,)
        cos, sin = self.rotary(like, torch.arange(positions, device=self.device)[None], *layer_type)
        if rope == NO_ROPE:
            cos, sin = torch.ones_like(cos), torch.zeros_like(sin)
        return cos[0].contiguous(), sin[0].contiguous()


def is_plain(linear: Any) -> bool:
    return type(linear) is nn.Linear and type(linear.weight) is nn.Parameter


def why_touched(model: nn.Module) -> str | None:
    """None where nothing would notice that the modules are no longer called."""
    touched = (name for name, module in model.named_modules() if has_hooks(module) or is_patched(module))
    return next((f"{name or 'the model'} has hooks or a replaced forward" for name in touched), None)


def read_stack(model: Any) -> Stack:
    """Raises `UnknownModelError`."""
    if reason := why_touched(model):
        raise UnknownModelError(reason)
    try:
        return _stack(model)
    except AttributeError as error:
        raise UnknownModelError(f"it is not built as the known families are ({error})") from error


def _modeling(family: str) -> Any:
    return import_module(f"transformers.models.{FAMILIES[family]}.modeling_{FAMILIES[family]}")


def _stack(model: Any) -> Stack:
    if _acts_as(model, "Gemma3", "ForConditionalGeneration"):
        _family(model.model, "Model", "Gemma3")
        body, logit_cap = model.model.language_model, None
    else:
        family = _family(model, "ForCausalLM", "Llama", "Gemma3", "Mixtral", "Qwen3Moe", *FAMILIES)
        body, logit_cap = model.model, model.config.final_logit_softcapping if family == "Gemma3" else None
    config, windows = body.config, _windows(body)
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise UnknownModelError("its attention is not causal")
    if config._attn_implementation not in ATTENTION_FUNCTIONS:
        raise UnknownModelError(f"its attention is '{config._attn_implementation}'")
    ropes = body.rotary_emb.rope_type
    if changing := set(ropes.values() if isinstance(ropes, dict) else [ropes]) - FIXED_ROPES:
        raise UnknownModelError(f"its RoPE is of the type '{min(changing)}'")
    layers = tuple(_layer(layer, window) for layer, window in zip(body.layers, windows, strict=False))
    norm = _norm(body.norm)
    dtype, device = norm.module.weight.dtype, norm.module.weight.device
    if dtype not in DTYPES or any(weight.device != device for weight in model.parameters()):
        raise UnknownModelError("its weights are not on one device, in bf16, fp16 or fp32")
    stack = Stack(body.embed_tokens, body.rotary_emb, layers, norm, model.lm_head, logit_cap, dtype, device)
    if stack.angles(layers[0].attention.rope, 1)[0].shape[1] != layers[0].attention.width:
        raise UnknownModelError("its RoPE rotates only a part of each head")
    return stack


def _acts_as(module: nn.Module, family: str, part: str) -> bool:
    original = getattr(_modeling(family), family + part, None)
    return original is not None and same_code(type(module).forward, original.forward)


def _family(module: nn.Module, part: str, *families: str) -> str:
    for family in families or FAMILIES:
        if _acts_as(module, family, part):
            return family
    raise UnknownModelError(f"the code of {type(module).__name__} matches no known model family")


def _windows(body: Any) -> list[int | None]:
    """The body makes the masks, so its code says which layers have a window."""
    config = body.config
    is_gemma3 = _acts_as(body, "Gemma3", "TextModel")
    family = "Gemma3" if is_gemma3 else _family(body, "Model", *(f for f in FAMILIES if f != "Gemma3"))
    if family in ("Llama", "Gemma"):
        return [None] * int(config.num_hidden_layers)
    if family in ("Mistral", "Mixtral", "Qwen3Moe", "Phi3"):
        return [config.sliding_window] * int(config.num_hidden_layers)
    kinds = config.layer_types[: config.num_hidden_layers]
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def _layer(layer: Any, window: int | None) -> Layer:
    family = _family(layer, "DecoderLayer")
    first, second = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
    attention = _attention(layer.self_attn, window)
    mlp = _moe(layer.mlp) if hasattr(layer.mlp, "experts") else _mlp(layer.mlp)
    if family != "Gemma3":
        return Layer(first, attention, None, second, mlp, None)
    if isinstance(mlp, Moe):
        raise UnknownModelError("it has a norm after its experts")
    third, fourth = _norm(layer.pre_feedforward_layernorm), _norm(layer.post_feedforward_layernorm)
    return Layer(first, attention, second, third, mlp, fourth)


def _norm(norm: Any) -> Norm:
    if _family(norm, "RMSNorm", "Llama", "Gemma3", *FAMILIES).startswith("Gemma"):
        if not same_code(type(norm)._norm, _modeling("Gemma3").Gemma3RMSNorm._norm):
            raise UnknownModelError(f"{type(norm).__name__} is no RMSNorm")
        return Norm(norm, norm.eps, 1.0)
    return Norm(norm, norm.variance_epsilon, 0.0)


def _attention(module: Any, window: int | None) -> Attention:
    family = _family(module, "Attention")
    names = inspect.unwrap(type(module).forward).__globals__
    for name in ("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward"):
        if not same_code(names.get(name), getattr(_modeling(family), name)):
            raise UnknownModelError(f"the {name} of {type(module).__name__} matches no known model family")
    inputs = (module.qkv_proj,) if family == "Phi3" else (module.q_proj, module.k_proj, module.v_proj)
    has_norms = family in ("Qwen3", "Qwen3Moe", "Gemma3")
    norms = [_norm(module.q_norm), _norm(module.k_norm)] if has_norms else [None, None]
    rope = module.layer_type if family == "Gemma3" else None
    if family == "SmolLM3" and not module.use_rope:
        rope = NO_ROPE
    heads = module.config.num_attention_heads
    key_heads = heads // module.num_key_value_groups
    return Attention(inputs, module.o_proj, heads, key_heads, module.head_dim, module.scaling, window, rope, *norms)


def _mlp(mlp: Any) -> Mlp:
    if _family(mlp, "MLP") == "Phi3":
        return Mlp((mlp.gate_up_proj,), mlp.down_proj, _activation(mlp.activation_fn))
    return Mlp((mlp.gate_proj, mlp.up_proj), mlp.down_proj, _activation(mlp.act_fn))


def _moe(block: Any) -> Moe:
    families = ("Mixtral", "Qwen3Moe")
    _family(block, "SparseMoeBlock", *families)
    _family(block.experts, "Experts", *families)
    normalises = _family(block.gate, "TopKRouter", *families) == "Mixtral" or block.gate.norm_topk_prob
    return Moe(block.gate, block.experts, block.gate.top_k, normalises, _activation(block.experts.act_fn))


def _activation(module: nn.Module) -> Activation:
    kind = type(module)
    if kind.__name__ not in ACTIVATIONS or not kind.__module__.startswith(("torch.", "transformers.")):
        raise UnknownModelError(f"its activation is {kind.__name__}")
    return ACTIVATIONS[kind.__name__]
