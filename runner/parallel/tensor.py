"""Tensor parallelism with sequence parallelism, as Megatron does it, by the plan in the model's config.

Attention and the MLP each gather the sequence, work on their part of the weights, and scatter the sum. The weights
stay plain tensors, so no operator pays for DTensor's dispatch.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from runner.parallel.exchange import gather, keep_own_part, own_part, sum_and_scatter
from runner.parallel.meshes import Axis
from runner.parallel.sequence import on_input
from runner.parallel.structure import ROWS, Structure


def split_matrices(found: Structure, axis: Axis) -> list[nn.Parameter]:
    """Gives the weights that are now parts."""
    parts = []
    for owner in (module for layer in found.layers for module in layer.modules()):
        if not (linears := [child for child in owner.children() if child in found.styles]):
            continue
        # An MLP does not mind the order of the tokens, and along the first dimension nothing has to be copied.
        dim = 1 if owner in found.attentions else 0
        on_input(owner, partial(gather, dim=dim, axis=axis))
        for linear in linears:
            style = found.styles[linear]
            parts += _split_rows(linear, dim, axis) if style in ROWS else _split_columns(linear, axis)
            if style == "colwise_gather_output":
                linear.register_forward_hook(partial(_gather_features, axis))
            elif style == "rowwise_split_input":
                on_input(linear, partial(own_part, dim=-1, parts=axis.size, index=axis.index))
    return parts


def _split_columns(linear: Any, axis: Axis) -> list[nn.Parameter]:
    layers = _with_adapters(linear, "lora_B")
    for layer in layers:
        layer.out_features //= axis.size
    return [keep_own_part(layer, name, 0, axis) for layer in layers for name, _ in list(layer.named_parameters())]


def _split_rows(linear: Any, dim: int, axis: Axis) -> list[nn.Parameter]:
    linear.sum_over_ranks = partial(sum_and_scatter, dim=dim, axis=axis)
    linear.register_forward_hook(partial(_sum_output, axis))
    layers = _with_adapters(linear, "lora_A")
    for layer in layers:
        layer.in_features //= axis.size
    return [keep_own_part(layer, "weight", 1, axis) for layer in layers]


def _with_adapters(linear: Any, side: str) -> list[Any]:
    return [linear.base_layer, *getattr(linear, side).values()] if hasattr(linear, "base_layer") else [linear]


def _gather_features(axis: Axis, linear: nn.Module, args: object, output: Tensor) -> Tensor:
    return gather(output, -1, axis)


def _sum_output(axis: Axis, linear: Any, args: object, output: Tensor) -> Tensor:
    total: Tensor = linear.sum_over_ranks(output)
    # Every rank has added the bias.
    return total if linear.bias is None else total.sub(linear.bias.to(total.dtype), alpha=axis.size - 1)
