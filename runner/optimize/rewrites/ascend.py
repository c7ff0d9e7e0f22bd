"""On Ascend, RMSNorm, RoPE and SwiGLU go to torch_npu's fused operators, however a model writes them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from runner.optimize.kernels.npu import ROTARY_MUL_LIMIT
from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.heads import ropes_in
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.mlp import MLP, find_mlps
from runner.optimize.rewrites.nodes import sizes, value
from runner.optimize.rewrites.norms import norms_in
from runner.optimize.rewrites.ops.ascend import rms_norm, rope, swiglu_mlp

# From npu_rotary_mul's documentation.
WIDEST_ROTARY_HEAD = 894


def find_rms_norms(graph: Graph) -> Iterator[Match]:
    for found in norms_in(graph):
        x, weight, output = found.x, found.weight, found.output
        if found.is_centred or found.bias or not weight or len(sizes(weight)) != 1:
            continue
        # The operator's result has the dtype of x.
        dtype = value(x).dtype
        if value(output).dtype.itemsize <= dtype.itemsize and value(weight).dtype in (dtype, torch.float32):
            build = partial(_build, rms_norm, (x, weight, found.eps), output)
            yield Match(nodes.between([x, weight], [output]), [output], build)


def _build(op: Any, arguments: tuple[Any, ...], old: Node, build: Builder) -> list[Node]:
    return [build.like_result(build(op, *arguments), old)]


def find_ropes(graph: Graph) -> Iterator[Match]:
    for found in ropes_in(graph):
        (batch, heads, _, width), inputs = sizes(found.x), found[:3]
        is_small = max(batch, heads) < ROTARY_MUL_LIMIT and width <= WIDEST_ROTARY_HEAD
        if is_small and len({value(each).dtype for each in inputs}) == 1:
            build = partial(_build, rope, inputs, found.output)
            yield Match(nodes.between(inputs, [found.output]), [found.output], build, found.examples)


def _is_plain_swiglu(found: MLP) -> bool:
    is_plain = not (found.dropout or any(layer.bias or layer.lora_a for layer in found.layers))
    return is_plain and found.activation.name == "silu" and found.activation.gate is not None


find_swiglus = partial(find_mlps, takes=_is_plain_swiglu, op=swiglu_mlp)
