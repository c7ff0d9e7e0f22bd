"""An MLP, gated or not: its activation, bias and dropout go inside the matmuls."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Graph, Node

from runner.optimize.ops.declaration import Declaration
from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.activations import Activation, activation_between, is_elementwise
from runner.optimize.rewrites.linears import Linear, input_of, linears_in, old_nodes, operands
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.nodes import name_of, sizes, value
from runner.optimize.rewrites.norms import norms_in
from runner.optimize.rewrites.ops.linears import mlp

# cuBLAS has tiles for other widths, and shares a deeper matmul more evenly among the processors.
TILE_COLUMNS, DEEPEST_WITH_RESIDUAL = 256, 4096


@dataclass
class MLP:
    layers: list[Linear]
    """One or two that the activation reads, and down."""
    activation: Activation
    dropout: float
    residual: Node | None = None


def _fits_our_kernels(found: MLP) -> bool:
    has_extras = found.dropout or any(each.bias for each in found.layers[:-1])
    return all(each.is_aligned for each in found.layers) and not (has_extras and found.activation.gate is not None)


def find_mlps(graph: Graph, takes: Callable[[MLP], bool] = _fits_our_kernels, op: Declaration = mlp) -> Iterator[Match]:
    linears = linears_in(graph)
    for output in list(linears):
        if output in linears and (found := _mlp_ending_in(linears[output], linears)) and takes(found):
            examples = {node: make for each in found.layers for node, make in each.examples.items()}
            old, last = old_nodes(found.layers, output), output
            if op is mlp and (after := _up_to_the_sum(found.layers[-1])):
                old, last = [*old, *after], after[-1]
                found.residual = next(each for each in last.all_input_nodes if each not in old)
            yield Match(old, [last], partial(_build, op, found), examples, may_be_written=True)
            # A rewrite changes the inputs of the layers after it.
            linears = linears_in(graph)


def _up_to_the_sum(down: Linear) -> list[Node]:
    """The nodes up to a residual sum that the last matmul can take. One that goes into a norm is left to that."""
    found = [down.output]
    while len(found[-1].users) == 1 and (len(found) == 1 or nodes.changes_nothing(found[-1])):
        found += found[-1].users
    total, width, depth = found[-1], sizes(down.output)[-1], sizes(down.x)[-1]
    is_ours = down.lora_a or (width % TILE_COLUMNS == 0 and depth <= DEEPEST_WITH_RESIDUAL)
    if not is_ours or name_of(total) != "add" or total.kwargs or nodes.written_by(total):
        return []
    terms = [each for each in total.all_input_nodes if nodes.is_float(each) and value(each).is_contiguous()]
    is_plain = len(terms) == 2 and len({(sizes(each), value(each).dtype) for each in terms}) == 1
    return found[1:] if is_plain and all(each.x is not total for each in norms_in(total.graph)) else []


def _mlp_ending_in(down: Linear, linears: dict[Node, Linear]) -> MLP | None:
    hidden, dropout = nodes.skip(down.x, nodes.is_cast, nodes.keeps_rows, nodes.changes_nothing), 0.0
    if probability := nodes.dropout_of(hidden):
        hidden, dropout = nodes.source(hidden), probability
    first = [linears[node] for node in _linears_before(hidden, linears)]
    if not first or len({(input_of(each), sizes(each.output)) for each in first}) > 1:
        return None
    activation = activation_between([each.output for each in first], hidden)
    layers = [*first, down]
    if not activation or len({value(each.output).dtype for each in layers}) > 1:
        return None
    return MLP(layers, activation, dropout)


def _linears_before(hidden: Node, linears: dict[Node, Linear]) -> list[Node]:
    """The outputs of linear layers from which elementwise nodes compute `hidden`. Empty if anything else goes in."""
    seen, found = [hidden], []
    for node in seen:
        if node in linears:
            found.append(node)
        elif is_elementwise(node):
            seen += [each for each in nodes.data_inputs(node) if each not in seen and not nodes.is_size(each)]
        else:
            return []
    return found


def _build(op: Declaration, found: MLP, build: Builder) -> list[Node]:
    layers, activation = found.layers, found.activation
    dtype = value(layers[0].output).dtype
    parts = operands(build, layers, dtype)
    if activation.gate is not None and len(layers) == 2:
        weights, _, _, lora_b, _ = parts = [[part[0], *part] for part in parts]
        for part in (weights, lora_b) if layers[0].lora_b else (weights,):
            halves = build("chunk", part[0], 2)
            part[:2] = [build(operator.getitem, halves, half) for half in range(2)]
    if activation.gate:
        parts = [[part[1], part[0], part[2]] for part in parts]
    x, last_bias = build.cast(input_of(layers[0]), dtype), parts[1].pop()
    if found.residual:
        added = {"residual": found.residual, "last_bias": last_bias}
        result = build(op, x, *parts, activation.name, dropout=found.dropout, **added)
        return [build.like_result(result, layers[-1].output)]
    result = build.like_result(build(op, x, *parts, activation.name, dropout=found.dropout), layers[-1].output)
    # As a node of its own, the bias can go into a norm that follows.
    return [build(torch.add, result, last_bias) if last_bias else result]
