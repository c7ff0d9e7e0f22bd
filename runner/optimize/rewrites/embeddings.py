"""Two embeddings that are better as matmuls: patches of an image or a video, and a small table that is read often."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

from torch.fx import Graph, Node

from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.nodes import arguments, sizes, value
from runner.optimize.rewrites.ops.embeddings import patches, small_table

MOST_TABLE_ROWS = 128
LEAST_READS_A_ROW = 256


def _each(setting: Any, count: int) -> tuple[Any, ...]:
    return tuple(setting) * (count // len(setting)) if isinstance(setting, tuple | list) else (setting,) * count


def find_patches(graph: Graph) -> Iterator[Match]:
    """A convolution whose stride is its kernel's size."""
    for node in nodes.named(graph.nodes, "conv2d", "conv3d"):
        given = arguments(node, "input", "weight", "bias", stride=1, padding=0, dilation=1, groups=1)
        x, patch = given["input"], sizes(given["weight"])[2:]
        stride, padding, dilation = (_each(given[name], len(patch)) for name in ("stride", "padding", "dilation"))
        is_plain = {*padding} <= {0, "valid"} and {*dilation, given["groups"]} == {1}
        if is_plain and stride == patch and prod(patch) > 1 and len(sizes(x)) == len(patch) + 2:
            yield Match([node], [node], partial(_build, patches, (x, given["weight"], given["bias"]), node))


def find_small_tables(graph: Graph) -> Iterator[Match]:
    """Such as T5's position bias. Its gradient would be millions of atomic sums into a few places."""
    for node in nodes.named(graph.nodes, "embedding"):
        options = {
            "padding_idx": None,
            "max_norm": None,
            "norm_type": 2.0,
            "scale_grad_by_freq": False,
            "sparse": False,
        }
        given = arguments(node, "input", "weight", **options)
        index, table = given["input"], given["weight"]
        if any(given[name] != default for name, default in options.items()) or not value(node).requires_grad:
            continue
        rows = sizes(table)[0]
        if rows <= MOST_TABLE_ROWS and prod(sizes(index)) >= LEAST_READS_A_ROW * rows:
            examples = {index: partial(lambda rows, normal: (normal.abs() * rows / 2).clamp(max=rows - 1), rows)}
            yield Match([node], [node], partial(_build, small_table, (index, table), node), examples)


def _build(op: Any, inputs: tuple[Any, ...], old: Node, build: Builder) -> list[Node]:
    return [build(op, *(build.cast(each, value(old).dtype) if nodes.is_float(each) else each for each in inputs))]
