"""A block whose input lies in memory with its features apart, as a convolution leaves it.

Each residual sum passes that order on, so every norm reads across rows. The block runs on a contiguous copy instead,
and its results get their old strides back.
"""

from collections.abc import Iterator
from functools import partial

from torch.fx import Graph, Node

from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.nodes import hint, name_of, value
from runner.optimize.rewrites.norms import norms_in


def find_transposed_inputs(graph: Graph) -> Iterator[Match]:
    for x in dict.fromkeys(each.x for each in norms_in(graph) if each.x.op == "placeholder"):
        if hint(value(x).stride(-1)) == 1:
            continue
        reached = {x}
        for node in graph.nodes:
            if node.op != "output" and not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
        old = sorted(reached - {x})
        outputs = [node for node in old if graph.output_node() in node.users]
        if outputs and all(map(nodes.is_tensor, outputs)) and not any(map(_may_depend_on_strides, old)):
            yield Match(old, outputs, partial(_build, x, old, outputs), is_checked=False)


def _may_depend_on_strides(node: Node) -> bool:
    """They also decide whether a reshape copies, and so what a write reaches."""
    return nodes.runs_a_graph(node) or "stride" in name_of(node) or bool(nodes.written_by(node))


def _build(x: Node, old: list[Node], outputs: list[Node], build: Builder) -> list[Node]:
    new = build.again(old, {x: build("contiguous", x)})
    return [_with_strides_of(node, new[node], build) for node in outputs]


def _with_strides_of(old: Node, new: Node, build: Builder) -> Node:
    strides = [*map(hint, value(old).stride())]
    if strides == [*map(hint, value(new).stride())]:
        return new
    order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    return build("permute", build("contiguous", build("permute", new, order)), [*map(order.index, range(len(order)))])
