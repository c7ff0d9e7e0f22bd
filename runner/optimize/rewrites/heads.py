"""RoPE, and the norms of heads before it, where queries, keys and values come from one matmul."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from runner.optimize.ops.declaration import Declaration
from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.nodes import name_of, next_step, sizes, source, value
from runner.optimize.rewrites.norms import Norm, norms_in, without_offset

WIDEST_HEAD = 512
STEPS = ("getitem", "chunk", "neg", "cat", "stack", "flatten", "mul", "add")


class Rope(NamedTuple):
    x: Node
    cos: Node
    sin: Node
    output: Node
    pairs_neighbours: bool
    """Otherwise each column of the first half turns with one of the second."""

    @property
    def turn(self) -> tuple[Node, Node, bool]:
        return self.cos, self.sin, self.pairs_neighbours

    @property
    def examples(self) -> dict[Node, Any]:
        return {self.cos: torch.cos, self.sin: torch.sin}


def ropes_in(graph: Graph) -> Iterator[Rope]:
    """x * cos + (-second, first) * sin, by head. The check tells whether the parts are in that order."""
    for swapped in nodes.named(graph.nodes, "cat", "stack"):
        parts, pairs_neighbours = source(swapped), name_of(swapped) == "stack"
        turned, sin = next_step(next_step(swapped, "flatten")[0] if pairs_neighbours else swapped, "mul")
        output, straight = next_step(turned, "add")
        if name_of(straight) != "mul" or len(parts) != 2 or [*map(name_of, parts)] != ["neg", "getitem"]:
            continue
        x = source(source(parts[1])) if name_of(source(parts[1])) == "chunk" else source(parts[1])
        # Each term may have its own cast.
        x = x if x in straight.args else nodes.skip(x, nodes.is_cast)
        others: list[Any] = [each for each in straight.args if x not in (each, nodes.skip(each, nodes.is_cast))]
        if len(others) == 1 and _are_tables(x, others[0], sin):
            inner = nodes.between([x, others[0], sin], [output])
            if all(name_of(each) in STEPS or nodes.is_cast(each) for each in inner):
                yield Rope(x, others[0], sin, output, pairs_neighbours)


def _are_tables(x: Node, *tables: Any) -> bool:
    """Each has a row for each position, of all sequences or of each."""
    if len(sizes(x)) != 4 or not all(nodes.is_float(each) and not value(each).requires_grad for each in tables):
        return False
    batch, _, length, width = sizes(x)
    shapes = {(1,) * (4 - len(sizes(each))) + sizes(each) for each in tables}
    return shapes in ({(1, 1, length, width)}, {(batch, 1, length, width)})


def _is_view(node: Any) -> bool:
    return name_of(node) in ("view", "reshape", "unflatten", "transpose", "permute") or nodes.changes_nothing(node)


def find_heads(graph: Graph, ours: Declaration) -> Iterator[Match]:
    norms = {found.output: found for found in norms_in(graph)}
    by_split: dict[Node, dict[object, tuple[Rope, Norm | None]]] = {}
    for rope in ropes_in(graph):
        norm = norms.get(part := nodes.skip(rope.x, lambda each: each not in norms and _is_view(each)))
        part = nodes.skip(norm.x, _is_view) if norm else part
        if name_of(part) == "getitem" and name_of(source(part)) == "split" and not rope.pairs_neighbours:
            by_split.setdefault(source(part), {})[part.args[1]] = rope, norm
    for split, found in by_split.items():
        values = [each for each in split.users if each.args[1] == 2]
        if found.keys() == {0, 1} and len(values) == 1 and len(value(split)) == 3:
            (query, query_norm), (key, key_norm) = found[0], found[1]
            if match := _match(ours, source(split), query, key, values[0], [query_norm, key_norm]):
                yield match


def _match(ours: Declaration, merged: Node, query: Rope, key: Rope, values: Node, norms: list[Any]) -> Match | None:
    (batch, heads, length, width), key_heads = sizes(query.x), sizes(key.x)[1]
    is_plain = all(
        each and not (each.is_centred or each.bias) and each.weight and sizes(each.weight) == (width,) for each in norms
    )
    stored = [without_offset(each.weight) for each in norms if each]
    if stored and not (is_plain and norms[0].eps == norms[1].eps and stored[0][1] == stored[1][1]):
        return None
    if (
        query.turn != key.turn
        or sizes(merged) != (batch, length, (heads + 2 * key_heads) * width)
        or width > WIDEST_HEAD
    ):
        return None
    # Values are often given their shape before RoPE is done. That can wait.
    views, last = [values], max(query.output, key.output)
    for view in views:
        views += [each for each in view.users if _is_view(each) and each < last]
    if any(each < last and each not in views for view in views for each in view.users):
        return None
    for view in reversed(views[1:]):
        last.append(view)
    weights, outputs = [weight for weight, _ in stored], [query.output, key.output, values]

    def build(add: Builder) -> list[Node]:
        numbers = [norms[0].eps, stored[0][1]] if weights else [0.0, 0.0]
        results = add(ours, merged, heads, value(query.output).dtype, [query.cos, query.sin], weights, numbers)
        return [add(operator.getitem, results, position) for position in range(3)]

    return Match(nodes.between([merged, query.cos, query.sin, *weights], outputs), outputs, build, query.examples)
