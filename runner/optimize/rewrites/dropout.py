"""Dropout of a large tensor draws a number for each row and each column, and not for each element."""

from collections.abc import Iterator
from functools import partial

from torch.fx import Graph, Node

from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.ops.dropout import dropped

LEAST_WIDTH = 32


def find_dropout(graph: Graph) -> Iterator[Match]:
    for node in nodes.named(graph.nodes, "dropout"):
        if nodes.dropout_of(node) and len(nodes.sizes(node)) > 1 and nodes.sizes(node)[-1] >= LEAST_WIDTH:
            # Two draws of random numbers have nothing to compare.
            yield Match([node], [node], partial(_build, node), is_checked=False)


def _build(node: Node, build: Builder) -> list[Node]:
    return [build(dropped, nodes.source(node), dropout=nodes.dropout_of(node))]
