"""Makes the weights of q, k and v, and of gate and up, views of one matrix, for the chips that use torch's matmul.

Our own kernels take the matrices apart, and on a CPU a launch costs too little to matter.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.optimize.decoding.structure import Mlp, Stack, is_plain
from runner.undo import UndoLog

MERGING_DEVICES = ("npu",)


def merge_weights(stack: Stack, undo: UndoLog) -> None:
    """The parameters stay the same objects, and each old matrix is freed as soon as it is copied."""
    if stack.device.type not in MERGING_DEVICES:
        return
    for layer in stack.layers:
        for linears in (layer.attention.inputs, *([layer.mlp.inputs] if isinstance(layer.mlp, Mlp) else [])):
            if len(linears) > 1 and all(map(is_plain, linears)) and merged_weight(linears) is None:
                weights = [linear.weight for linear in linears]
                parts = torch.cat([weight.data for weight in weights]).split([len(weight) for weight in weights])
                undo.defer("merged weights", partial(_separate, weights))
                for weight, part in zip(weights, parts, strict=True):
                    weight.data = part


def _separate(weights: list[Tensor]) -> None:
    for weight in weights:
        weight.data = weight.data.clone()


def merged_weight(linears: Sequence[Any]) -> Tensor | None:
    """The one matrix, if the linears' weights still follow each other in one storage."""
    if not all(map(is_plain, linears)):
        return None
    first: Tensor = linears[0].weight.data
    end = first.storage_offset()
    for weight in (linear.weight for linear in linears):
        is_in_storage = weight.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not (is_in_storage and weight.is_contiguous() and weight.storage_offset() == end):
            return None
        end += weight.numel()
    return first.as_strided(((end - first.storage_offset()) // first.shape[1], first.shape[1]), first.stride())
