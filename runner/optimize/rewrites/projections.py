"""Linear layers with one input, such as queries, keys and values, become one matmul. An adapter goes inside it."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from torch.fx import Graph, Node

from runner.optimize.rewrites.linears import Linear, input_of, linears_in, old_nodes, operands
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.nodes import sizes, value
from runner.optimize.rewrites.ops.linears import projections


def find_projections(graph: Graph, with_adapters: bool) -> Iterator[Match]:
    groups: dict[object, list[Node]] = defaultdict(list)
    linears = linears_in(graph)
    for output, linear in linears.items():
        if linear.is_aligned and (with_adapters or not linear.lora_a):
            # A frozen weight would get a gradient with the others.
            groups[input_of(linear), value(output).dtype, value(linear.weight).requires_grad].append(output)
    for outputs in groups.values():
        group = [linears[each] for each in outputs]
        if len(group) > 1 or group[0].lora_a:
            examples = {node: make for each in group for node, make in each.examples.items()}
            # Without an adapter, the new nodes are torch's own.
            is_checked = any(each.lora_a for each in group)
            yield Match(old_nodes(group, *outputs), outputs, partial(_build, group), examples, is_checked)
            linears = linears_in(graph)


def _build(group: list[Linear], build: Builder) -> list[Node]:
    dtype = value(group[0].output).dtype
    merged = build(projections, build.cast(input_of(group[0]), dtype), *operands(build, group, dtype))
    results = build("split", merged, [sizes(each.output)[-1] for each in group], -1)
    return [build(operator.getitem, results, position) for position in range(len(group))]
