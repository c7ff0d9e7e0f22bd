"""On Ascend, RMSNorm, RoPE and SwiGLU go to torch_npu's fused operators, however a model writes them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from runner.optimize.kernels.npu import ROTARY_MUL_LIMIT
from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.mlp import MLP, find_mlps
from runner.optimize.rewrites.nodes import name_of, next_step, sizes, source, value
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
    """x * cos + cat(-second half, first half) * sin. The check tells whether the halves are in that order."""
    for swapped in nodes.named(graph.nodes, "cat"):
        (turned, sin), parts = next_step(swapped, "mul"), source(swapped)
        output, straight = next_step(turned, "add")
        if name_of(straight) != "mul" or len(parts) != 2 or name_of(parts[0]) != "neg":
            continue
        x: Any = source(parts[1]) if name_of(parts[1]) == "getitem" else None
        x = source(x) if x and name_of(x) == "chunk" else x
        cos: Any = next((each for each in straight.args if each is not x), None)
        if x in straight.args and _fits_rotary_mul(x, cos, sin):
            old = nodes.between([x, cos, sin], [output])
            if all(name_of(each) in ("getitem", "chunk", "neg", "cat", "mul", "add") for each in old):
                yield Match(
                    old, [output], partial(_build, rope, (x, cos, sin), output), {cos: torch.cos, sin: torch.sin}
                )


def _fits_rotary_mul(x: Node, *tables: Any) -> bool:
    if len(sizes(x)) != 4 or not all(nodes.is_float(each) and not value(each).requires_grad for each in tables):
        return False
    batch, heads, length, width = sizes(x)
    shapes = {(1,) * (4 - len(sizes(each))) + sizes(each) for each in tables}
    is_small = max(batch, heads) < ROTARY_MUL_LIMIT and width <= WIDEST_ROTARY_HEAD
    is_table = shapes in ({(1, 1, length, width)}, {(batch, 1, length, width)})
    return is_small and is_table and all(value(each).dtype == value(x).dtype for each in tables)


def _is_plain_swiglu(found: MLP) -> bool:
    is_plain = not (found.dropout or any(layer.bias or layer.lora_a for layer in found.layers))
    return is_plain and found.activation.name == "silu" and found.activation.gate is not None


find_swiglus = partial(find_mlps, takes=_is_plain_swiglu, op=swiglu_mlp)
