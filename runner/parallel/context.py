"""Context parallelism as in DeepSpeed-Ulysses: in attention, a rank trades part of the sequence for part of the heads.

torch's ring attention has kernels only for CUDA. This needs nothing but an all-to-all, and any attention kernel.
"""

import copy
import inspect
from functools import partial
from math import gcd
from typing import Any

from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from runner.parallel.exchange import own_part, repartition
from runner.parallel.meshes import Axis
from runner.parallel.structure import Structure

NAME = "context_parallel"


def split_context(model: Any, found: Structure, axis: Axis, tensor: int) -> None:
    model.base_model.rotary_emb.register_forward_hook(partial(_own_positions, axis))
    heads = model.config.num_attention_heads // (tensor if found.splits_heads else 1)
    # Only attention gets this config. The model's own still decides what mask is made.
    config, name = copy.copy(model.config), model.config._attn_implementation
    config._attn_implementation = NAME
    for attention in found.attentions:
        eager = inspect.unwrap(type(attention).forward).__globals__.get("eager_attention_forward")
        attention.register_forward_pre_hook(partial(_own_position_ids, axis), with_kwargs=True)
        groups = getattr(attention, "num_key_value_groups", 1)
        copies = axis.size // gcd(axis.size, heads // groups)
        attention.config, attention.num_key_value_groups = config, groups // copies
        attention.attend_in_context = partial(_attend, ALL_ATTENTION_FUNCTIONS.get_interface(name, eager), axis, copies)


def _own_positions(axis: Axis, rotary: nn.Module, args: object, tables: Any) -> Any:
    own = partial(own_part, dim=1, parts=axis.size, index=axis.index)
    return own(tables) if isinstance(tables, Tensor) else tuple(map(own, tables))


def _own_position_ids(axis: Axis, attention: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if (whole := kwargs.get("position_ids")) is None:
        return args, kwargs
    return args, {**kwargs, "position_ids": whole.chunk(axis.size, -1)[axis.index]}


def _attend(
    attend: Any,
    axis: Axis,
    copies: int,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """`copies` of each key-value head are needed where there are too few to go round."""
    if copies > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    # In memory, tokens come before heads.
    heads = [repartition(each.transpose(1, 2), 2, 1, axis).transpose(1, 2) for each in (query, key, value)]
    attended, _ = attend(module, *heads, *args, **kwargs)
    return repartition(attended, 1, 2, axis), None


def _attend_in_context(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.attend_in_context(module, *args, **kwargs)


AttentionInterface.register(NAME, _attend_in_context)
