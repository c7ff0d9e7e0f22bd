"""Queries that are multiplied by a number before attention, which has a scale of its own for that."""

from collections.abc import Iterator
from functools import partial

from torch.fx import Graph, Node

from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.nodes import is_number, name_of, source, value


def find_scaled_queries(graph: Graph) -> Iterator[Match]:
    for node in nodes.named(graph.nodes, "scaled_dot_product_attention"):
        scaled = nodes.skip(source(node), lambda each: name_of(each) in nodes.REARRANGEMENTS and len(each.users) == 1)
        if name_of(scaled) != "mul" or scaled.kwargs or len(scaled.users) > 1 or nodes.written_by(scaled):
            continue
        (query, factor), scale = sorted(scaled.args, key=is_number), node.kwargs.get("scale")
        others = [*node.args[1:], *node.kwargs.values()]
        if scale is None and type(width := value(source(node)).shape[-1]) is int:
            scale = width**-0.5
        if is_number(factor) and factor > 0 and is_number(scale) and source(node) not in others:
            old = [*nodes.between([query], [source(node)]), node]
            yield Match(old, [node], partial(_build, old, query, scale * factor), is_checked=False)


def _build(old: list[Node], query: Node, scale: float, build: Builder) -> list[Node]:
    attended = build.again(old[1:], {old[0]: query})[old[-1]]
    attended.update_kwarg("scale", scale)
    return [attended]
