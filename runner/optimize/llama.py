"""Recognises the parts of a model whose code is that of transformers' Llama, and computes its loss without logits.

Names prove nothing: Granite's layer scales its branches and Gemma's norm adds 1 to its weight. So code is compared.
"""

import dis
import inspect
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama import modeling_llama
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from runner.torch_private.operators import has_hooks
from runner.workloads.instance import Instance, sum_of_floating_outputs

IGNORED_LABEL = -100
LOGITS_NEEDED = "the step needs the logits"
# They differ in a window that they pass on to the attention function, and Qwen3 in a norm on each head.
ATTENTIONS = (modeling_llama.LlamaAttention, MistralAttention, Qwen2Attention, Qwen3Attention)


@cache
def _behaviour(function: Any) -> tuple[object, ...]:
    """A function's instructions with the names and constants that they use, whatever its docstring."""
    if isinstance(function, nn.Module):
        # Where the `kernels` package is installed, transformers wraps a function in a module.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    code = getattr(inspect.unwrap(function), "__code__", None)
    if not isinstance(code, CodeType):
        return (function,)
    return tuple(
        (each.opname, code.co_consts[each.arg or 0] if each.opcode in dis.hasconst else each.argval)
        for each in dis.get_instructions(code)
    )


def same_code(function: Any, original: Any) -> bool:
    return _behaviour(function) == _behaviour(original)


def is_untouched(module: nn.Module) -> bool:
    """Whether anything would notice that the module is no longer called."""
    return "forward" not in vars(module) and not has_hooks(module)


def acts_as(module: nn.Module, original: Any) -> bool:
    return same_code(type(module).forward, original.forward) and is_untouched(module)


def is_linear(module: Any, may_have_bias: bool = False) -> bool:
    return type(module) is nn.Linear and is_untouched(module) and (may_have_bias or module.bias is None)


def is_norm(module: nn.Module) -> bool:
    return acts_as(module, modeling_llama.LlamaRMSNorm)


def is_mlp(module: Any) -> bool:
    if not acts_as(module, modeling_llama.LlamaMLP):
        return False
    return is_untouched(module.act_fn) and type(module.act_fn) in (nn.SiLU, SiLUActivation)


def attention_kind(module: nn.Module) -> type | None:
    kind = next((kind for kind in ATTENTIONS if acts_as(module, kind)), None)
    names = inspect.unwrap(type(module).forward).__globals__ if kind else {}
    rotation = [(names.get(name), getattr(modeling_llama, name)) for name in ("apply_rotary_pos_emb", "rotate_half")]
    return kind if all(same_code(*pair) for pair in rotation) else None


def why_logits_stay(instance: Instance) -> str | None:
    """None where nothing but the loss needs the logits."""
    model: Any = instance.module
    if not instance.needs_gradients or instance.loss is sum_of_floating_outputs:
        return LOGITS_NEEDED
    if "labels" not in instance.kwargs:
        return "the step passes no labels"
    if not (isinstance(model, nn.Module) and acts_as(model, modeling_llama.LlamaForCausalLM)):
        return "its head and loss are not Llama's"
    if model.loss_function is not ForCausalLMLoss or not is_linear(model.lm_head):
        return "its head and loss are not Llama's"
    if instance.args or not instance.kwargs.keys() <= {"input_ids", "attention_mask", "labels", "use_cache"}:
        return "the step passes arguments that the fused loss does not take"
    return None


def loss_without_logits(model: Any, labels: Tensor, inputs: dict[str, Any], loss_of: Any) -> Any:
    """The model's forward, where `loss_of(head, hidden, targets)` gives the mean loss of a matrix of hidden states."""
    # A rank that has only a part of the sequence is given its own targets.
    if (targets := inputs.pop("shift_labels", None)) is None:
        targets = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)
    hidden = model.model(**inputs).last_hidden_state
    return CausalLMOutputWithPast(loss=loss_of(model.lm_head, hidden.flatten(0, -2), targets.flatten()))
