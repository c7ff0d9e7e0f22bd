"""On Ascend, norms, RoPE, activations and experts go to torch_npu's fused operators, however a model writes them."""

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from runner.optimize.kernels.npu import ROTARY_MUL_LIMIT
from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.experts import grouped_operands
from runner.optimize.rewrites.heads import ropes_in
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.mlp import MLP, find_mlps
from runner.optimize.rewrites.nodes import sizes, value
from runner.optimize.rewrites.norms import Norm, norms_in
from runner.optimize.rewrites.ops.ascend import add_norm, rms_norm, rope
from runner.optimize.rewrites.ops.ascend_experts import ascend_grouped
from runner.optimize.rewrites.ops.ascend_mlps import GELUS, ascend_mlp

# From npu_rotary_mul's documentation.
WIDEST_ROTARY_HEAD = 894


def find_added_norms(graph: Graph) -> Iterator[Match]:
    """The residual sum with the norm after it. The operators take one dtype and one row of each parameter."""
    for found in norms_in(graph):
        total, terms = found.x, [each for each in found.x.all_input_nodes if nodes.is_float(each)]
        parameters = [each for each in (found.weight, found.bias) if each]
        is_sum = nodes.name_of(total) == "add" and len(terms) == 2 and not (total.kwargs or nodes.written_by(total))
        if not (is_sum and found.weight and found.is_centred == bool(found.bias)):
            continue
        inner = nodes.between([*terms, *parameters], outputs := [found.output, total])
        if (
            len({value(each).dtype for each in (*terms, *parameters, found.output)}) == 1
            and {*map(sizes, terms)} == {sizes(total)}
            and {*map(sizes, parameters)} == {sizes(total)[-1:]}
            and not any(each < found.output and each not in inner for each in total.users)
        ):
            yield Match(inner, outputs, partial(_build_added, found, terms))


def _build_added(found: Norm, terms: list[Node], build: Builder) -> list[Node]:
    results = build(add_norm, *terms, found.weight, found.bias, found.eps)
    return [build(operator.getitem, results, position) for position in range(2)]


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
        if is_small and len({value(each).dtype for each in found[:4]}) == 1 and not found.pairs_neighbours:
            build = partial(_build, rope, inputs, found.output)
            yield Match(nodes.between(inputs, [found.output]), [found.output], build, found.examples)


def _has_an_operator(found: MLP) -> bool:
    if found.dropout or any(layer.lora_a for layer in found.layers):
        return False
    name, is_gated = found.activation.name, found.activation.gate is not None
    # torch_npu's own GELU always takes the form with tanh, and in fp32 the other form would differ from it.
    is_gelu = name in GELUS and (name == "gelu_tanh" or value(found.layers[0].output).element_size() == 2)
    return (is_gelu or name == "silu") and not any(each.bias for each in found.layers[:-1]) if is_gated else is_gelu


find_fused_mlps = partial(find_mlps, takes=_has_an_operator, op=ascend_mlp)


def find_grouped_matmuls(graph: Graph) -> Iterator[Match]:
    """Of experts with a bias or another activation. torch_npu has no kernel for `grouped_mm`."""
    for node in nodes.named(graph.nodes, "grouped_mm"):
        if (found := grouped_operands(node)) and len(sizes(found[0])) == 2:
            examples = {found[2]: partial(_uneven_ends, sizes(found[0])[0])}
            yield Match([node], [node], partial(_build, ascend_grouped, found, node), examples, may_be_written=True)


def _uneven_ends(rows: int, normal: Tensor) -> Tensor:
    """The first group is empty, where there are several."""
    position = torch.arange(1, len(normal) + 1, device=normal.device)
    return (rows * (position / len(normal)).square()).masked_fill(position < min(2, len(normal)), 0)
