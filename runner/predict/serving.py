"""A model as a server divides it: each rank keeps its part of the weights, and sees every token.

No run has this layout. It is Megatron's tensor parallelism without the divided sequence, which a decode step lacks.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import ImpossibleError
from runner.layout import Layout
from runner.parallel.exchange import gather, keep_own_part
from runner.parallel.experts import split_experts
from runner.parallel.meshes import Axes, Axis
from runner.parallel.structure import COLUMNS, ROWS, structure_of
from runner.tensors import mark_stored, stored_format
from runner.torch_private import collectives
from runner.undo import UndoLog
from runner.workloads.hf.recipe import PREPARE
from runner.workloads.instance import Instance
from runner.workloads.recipe import Recipe


def build_served(recipe: Recipe, layout: Layout, undo: UndoLog) -> Instance:
    """Rank 0's, on meta. Its KV cache has only its own heads."""
    if layout.context > 1 or min(layout.tensor, layout.expert) > 1:
        raise ImpossibleError(
            "Inference supports distributed.tensor or distributed.expert, but not distributed.context."
        )
    instance, axes = recipe.build_without_cache("meta", undo), Axes(layout)
    model: Any = instance.module
    any_length = {"input_ids": torch.empty(1, 2 * layout.tensor, device="meta")}
    found = structure_of(replace(instance, kind="forward", kwargs=any_length), layout)
    if {*found.styles.values()} - {COLUMNS[0], ROWS[0]}:
        raise ImpossibleError(
            f"The plan of {type(model).__name__} does not divide its heads, so tensor parallelism cannot serve it."
        )
    formats = {name: stored_format(weight) for name, weight in model.named_parameters()}
    for linear, style in found.styles.items():
        _split(linear, axes.tensor, by_rows=style in ROWS)
    for experts in found.experts:
        if layout.expert > 1:
            split_experts(experts, axes.expert)
        else:
            _split_each_expert(experts, axes.tensor)
    head = model.get_output_embeddings()
    if found.styles and isinstance(head, nn.Linear) and head.weight is not model.get_input_embeddings().weight:
        _split(head, axes.tensor, by_rows=False)
        head.register_forward_hook(lambda _, __, logits: gather(logits, -1, axes.tensor))
    for name, weight in model.named_parameters():
        if stored := formats[name]:
            mark_stored(weight, stored)
    PREPARE[instance.kind](instance)
    return instance


def _split(linear: nn.Module, axis: Axis, *, by_rows: bool) -> None:
    for name, weight in list(linear.named_parameters(recurse=False)):
        if weight.dim() > by_rows:
            keep_own_part(linear, name, int(by_rows), axis)
    if by_rows:
        linear.register_forward_hook(partial(_summed, axis))


def _split_each_expert(experts: nn.Module, axis: Axis) -> None:
    """Along its inner width: the outputs of its first matrices, and the inputs of its last."""
    for name, weight in list(experts.named_parameters()):
        is_last = name.startswith("down")
        if weight.dim() == 3:
            keep_own_part(experts, name, 2 if is_last != getattr(experts, "is_transposed", False) else 1, axis)
        elif not is_last:
            keep_own_part(experts, name, 1, axis)
    experts.register_forward_hook(partial(_summed, axis))


def _summed(axis: Axis, module: nn.Module, args: object, output: Tensor) -> Tensor:
    total: Tensor = collectives.wait(collectives.all_reduce(output, "sum", axis.group))
    return total
