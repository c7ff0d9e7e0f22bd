"""Which rewrites each chip gets. A chip's own kernels are imported only for it."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
import triton
from packaging.version import Version
from torch.fx import Graph

from runner.optimize.rewrites import (
    attention,
    dropout,
    embeddings,
    experts,
    heads,
    layer_scale,
    mlp,
    norms,
    projections,
    query_scale,
    transposed,
)
from runner.optimize.rewrites.match import Match

BF16, HALF, ANY = (torch.bfloat16,), (torch.bfloat16, torch.float16), (torch.bfloat16, torch.float16, torch.float32)
# Gluon's form of warp specialisation, and descriptors made on the host.
LEAST_TRITON = (3, 6)


class Rewrite(NamedTuple):
    name: str
    find: Callable[[Graph], Iterator[Match]]
    dtypes: tuple[torch.dtype, ...]
    worth: int = 1
    """How many times over its largest tensor counts towards `fuse_from`. It is more where few launches are added."""


@cache
def has_hopper_kernels(device: torch.device) -> bool:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and Version(triton.__version__).release >= LEAST_TRITON


def rewrites_on(device: torch.device) -> list[Rewrite]:
    """In their order."""
    if device.type == "npu":
        return on_ascend()
    if has_hopper_kernels(device):
        return on_hopper()
    return _by_torch() if device.type == "cuda" else []


def _by_torch() -> list[Rewrite]:
    return [Rewrite("attention", partial(attention.find_plain_attention, ours=None), HALF)]


def on_hopper() -> list[Rewrite]:
    from runner.optimize.rewrites.ops.attention import attention as ours
    from runner.optimize.rewrites.ops.heads import rotated_heads
    from runner.optimize.rewrites.ops.norms import norm

    return [
        Rewrite("transposed_input", transposed.find_transposed_inputs, HALF, worth=2),
        Rewrite("experts", experts.find_experts, BF16),
        # In fp16, a weight times a small factor would underflow.
        Rewrite("layer_scale", layer_scale.find_layer_scales, BF16, worth=2),
        Rewrite("mlp", mlp.find_mlps, BF16),
        Rewrite("query_scale", query_scale.find_scaled_queries, HALF, worth=4),
        Rewrite("projections", partial(projections.find_projections, with_adapters=True), BF16, worth=2),
        Rewrite("rotary_attention", partial(attention.find_masked_attention, ours=ours, with_rope=True), HALF, worth=4),
        Rewrite("rope", partial(heads.find_heads, ours=rotated_heads), HALF),
        Rewrite("attention", partial(attention.find_masked_attention, ours=ours), HALF, worth=4),
        Rewrite("attention", partial(attention.find_plain_attention, ours=ours), HALF),
        Rewrite("norm", partial(norms.find_norms, ours=norm), ANY, worth=2),
        Rewrite("patches", embeddings.find_patches, HALF),
        Rewrite("small_table", embeddings.find_small_tables, HALF, worth=4),
        Rewrite("dropout", dropout.find_dropout, ANY, worth=4),
    ]


def on_ascend() -> list[Rewrite]:
    from runner.optimize.rewrites import ascend, ascend_attention
    from runner.optimize.rewrites.ops.ascend_experts import ascend_experts

    return [
        Rewrite("experts", partial(experts.find_experts, op=ascend_experts), ANY),
        Rewrite("grouped_matmul", ascend.find_grouped_matmuls, ANY, worth=4),
        Rewrite("mlp", ascend.find_fused_mlps, ANY),
        Rewrite("projections", partial(projections.find_projections, with_adapters=False), ANY, worth=2),
        Rewrite("attention", ascend_attention.find_attention, HALF, worth=4),
        Rewrite("add_norm", ascend.find_added_norms, ANY, worth=4),
        Rewrite("rms_norm", ascend.find_rms_norms, ANY, worth=4),
        Rewrite("rope", ascend.find_ropes, ANY, worth=4),
    ]
