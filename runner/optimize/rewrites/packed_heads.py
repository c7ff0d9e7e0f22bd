"""Finds queries, keys and values that lie in one matmul's result, in any order, with RoPE between or without.

Attention then reads them where they lie, and writes one gradient for all three.
"""

from collections.abc import Mapping
from typing import NamedTuple

from torch.fx import Node

from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.heads import Rope
from runner.optimize.rewrites.nodes import hint, name_of, sizes, source, value

VIEWS = (*nodes.REARRANGEMENTS, "getitem", "split", "chunk", "unbind")


class Packed(NamedTuple):
    rows: Node
    """(batch, length, all heads x width)"""
    layout: list[int]
    """As kernels/flash.py's `Layout`."""
    rope: Rope | None
    """That of the queries. The keys have the same."""

    @property
    def inputs(self) -> list[Node]:
        return [self.rows, self.rope.cos, self.rope.sin] if self.rope else [self.rows]


def packed_in(heads: list[Node], ropes: Mapping[Node, Rope]) -> Packed | None:
    """With `ropes`, by their outputs, the queries and the keys must have one."""
    (batch, count, length, width), key_count = sizes(heads[0]), sizes(heads[1])[1]
    views, rope = heads, None
    if ropes:
        rope, of_keys = (_rope_giving(each, ropes) for each in heads[:2])
        if not (rope and of_keys and rope.turn == of_keys.turn):
            return None
        views = [nodes.skip(each, nodes.is_cast) for each in (rope.x, of_keys.x, heads[2])]
    rows = views[0]
    while not (nodes.is_tensor(rows) and sizes(rows) == (batch, length, (count + 2 * key_count) * width)):
        if name_of(rows) not in VIEWS and not nodes.changes_nothing(rows):
            return None
        rows = source(rows)
    if not (value(rows).is_contiguous() and type(value(rows).shape[2]) is int and sizes(heads[2])[3] == width):
        return None
    step, starts = hint(value(views[0]).stride(1)) // width if count > 1 else 1, list[int]()
    wanted = (length * sizes(rows)[2], step * width, sizes(rows)[2], 1)
    for view in views:
        start, within = divmod(hint(value(view).storage_offset()) - hint(value(rows).storage_offset()), width)
        strides = zip(sizes(view), value(view).stride(), wanted, strict=True)
        is_regular = all(size == 1 or hint(stride) == usual for size, stride, usual in strides)
        if within or not is_regular or nodes.storage(view) is not nodes.storage(rows) or sizes(view)[2] != length:
            return None
        starts.append(start)
    counts = (count, key_count, key_count)
    taken = [start + step * head for start, each in zip(starts, counts, strict=True) for head in range(each)]
    return Packed(rows, [*starts, count, key_count, step], rope) if sorted(taken) == [*range(sum(counts))] else None


def _rope_giving(head: Node, ropes: Mapping[Node, Rope]) -> Rope | None:
    """Of all its columns, or of the first. The check tells whether the others are passed on."""
    head = nodes.skip(head, nodes.is_cast)
    if name_of(head) == "cat" and len(source(head)) == 2 and name_of(source(head)[1]) in VIEWS:
        head = nodes.skip(source(head)[0], nodes.is_cast)
    return ropes.get(head)
