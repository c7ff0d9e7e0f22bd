"""LayerScale: one factor for each output of a linear layer. It goes into the weight, which is far smaller.

The factors' gradient then comes from the weight's, so the layer's result need not be kept.
"""

from collections.abc import Iterator
from functools import partial
from math import prod

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.linears import Linear, plain_linear
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.nodes import sizes, value


def find_layer_scales(graph: Graph) -> Iterator[Match]:
    for node in nodes.named(graph.nodes, "mul"):
        for rows, factors in (node.args, node.args[::-1]) if len(node.args) == 2 and not node.kwargs else ():
            linear = plain_linear(nodes.skip(rows, nodes.changes_nothing))
            if linear and isinstance(factors, Node) and _pays(linear, factors) and sizes(node) == sizes(linear.output):
                old = nodes.between([linear.x, *linear.parameters, factors], [node])
                if nodes.is_closed(old, [node]):
                    build = partial(_build, linear, factors, node)
                    yield Match(old, [node], build, is_checked=False, may_be_written=True)
                    break


def _pays(linear: Linear, factors: Node) -> bool:
    *rows, inputs = sizes(linear.x)
    if not (nodes.is_float(factors) and sizes(factors)[-1:] == (prod(sizes(factors)),) == sizes(linear.output)[-1:]):
        return False
    # A frozen weight has no gradient to take the factors' from.
    needs_a_matmul = value(factors).requires_grad and not value(linear.weight).requires_grad
    return prod(rows) >= inputs and not needs_a_matmul


def _build(linear: Linear, factors: Node, old: Node, build: Builder) -> list[Node]:
    dtype, factors = value(linear.output).dtype, build("flatten", factors)
    weight = build("t", linear.weight) if linear.is_transposed else linear.weight
    weight = build(torch.mul, weight, build("unsqueeze", factors, 1))
    bias = linear.bias and build(torch.mul, linear.bias, factors)
    scaled = build(functional.linear, *(build.cast(each, dtype) for each in (linear.x, weight, bias)))
    return [build.like_result(scaled, old)]
