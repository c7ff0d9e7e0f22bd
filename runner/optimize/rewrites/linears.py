"""Finds linear layers however they are written, each with its LoRA adapter if it has one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.match import Builder
from runner.optimize.rewrites.nodes import arguments, name_of, sizes, value

# The rows of a matrix that TMA reads are multiples of 16 bytes.
ALIGNMENT = 8
MOST_RANK = 256


@dataclass(frozen=True)
class Linear:
    x: Node
    weight: Node
    bias: Node | None
    is_transposed: bool
    """Whether the weight is (inputs, outputs)."""
    output: Node
    lora_a: Node | None = None
    lora_b: Node | None = None
    scale: float = 1.0

    @property
    def parameters(self) -> list[Node]:
        return [each for each in (self.weight, self.bias, self.lora_a, self.lora_b) if each]

    @property
    def is_aligned(self) -> bool:
        return all(type(size) is int and size % ALIGNMENT == 0 for size in value(self.weight).shape)

    @property
    def examples(self) -> dict[Node, Any]:
        """Weights that keep values near 1, and a smaller bias."""
        widths: dict[Any, float] = {self.weight: sizes(self.x)[-1], self.bias: 100, self.lora_a: sizes(self.x)[-1]}
        widths[self.lora_b] = sizes(self.lora_b)[1] * max(self.scale**2, 1) if self.lora_b else 1
        return {node: partial(Tensor.mul_, other=width**-0.5) for node, width in widths.items() if node}


def plain_linear(node: object) -> Linear | None:
    if not isinstance(node, Node) or not nodes.is_float(node):
        return None
    if name_of(node) == "linear":
        given = arguments(node, "input", "weight", "bias")
        found = Linear(given["input"], given["weight"], given["bias"], False, node)
    elif name_of(node) == "addmm" and len(node.args) == 3 and not node.kwargs:
        bias, x, weight = node.args
        found = Linear(x, weight, bias, True, node)  # type: ignore[arg-type]
    elif name_of(node) in ("matmul", "mm") and len(node.args) == 2 and not node.kwargs:
        found = Linear(node.args[0], node.args[1], None, True, node)  # type: ignore[arg-type]
    else:
        return None
    if name_of(found.weight) == "t" or (name_of(found.weight), found.weight.args[1:]) == ("getattr", ("T",)):
        found = replace(found, weight=nodes.source(found.weight), is_transposed=not found.is_transposed)
    is_usual = len(sizes(found.weight)) == 2 <= len(sizes(found.x)) and (
        not found.bias or sizes(found.bias) == sizes(node)[-1:]
    )
    return found if is_usual else None


def _with_adapter(node: Node) -> Linear | None:
    """base(x) + B(A(x)) * scale, where all three multiply in one dtype."""
    if name_of(node) != "add" or len(node.args) != 2 or node.kwargs:
        return None
    for left, right in (node.args, node.args[::-1]):
        scale, base = 1.0, plain_linear(nodes.skip(left, nodes.changes_nothing))
        if isinstance(right, Node) and name_of(right) == "mul" and any(map(nodes.is_number, right.args)):
            right, scale = sorted(right.args, key=nodes.is_number)  # type: ignore[assignment]
        second = plain_linear(nodes.skip(right, nodes.changes_nothing))
        first = second and plain_linear(second.x)
        if not (base and first and second) or any(each.bias or each.is_transposed for each in (first, second)):
            continue
        same_input = nodes.skip(first.x, nodes.changes_nothing, nodes.is_cast) is nodes.skip(
            base.x, nodes.changes_nothing, nodes.is_cast
        )
        dtypes = {value(each).dtype for each in (node, base.output, first.output, second.output)}
        if (
            same_input
            and len(dtypes) == 1
            and sizes(second.output) == sizes(base.output)
            and sizes(first.weight)[0] <= MOST_RANK
        ):
            return replace(base, output=node, lora_a=first.weight, lora_b=second.weight, scale=float(scale))
    return None


def linears_in(graph: Graph) -> dict[Node, Linear]:
    """By their output. An adapter's own layers are not among them."""
    found = {node: linear for node in graph.nodes if (linear := plain_linear(node) or _with_adapter(node))}
    for linear in [each for each in found.values() if each.lora_a]:
        for inner in old_nodes([linear], linear.output)[:-1]:
            found.pop(inner, None)
    return found


def input_of(linear: Linear) -> Node:
    x: Node = nodes.skip(linear.x, lambda each: nodes.changes_nothing(each) and len(each.users) == 1)
    return x


def old_nodes(linears: Sequence[Linear], *outputs: Node) -> list[Node]:
    """From the input of the first of them."""
    x = input_of(linears[0])
    boundary = {x, nodes.skip(x, nodes.is_cast), *(each for linear in linears for each in linear.parameters)}
    return nodes.between(boundary, outputs)


def operands(build: Builder, linears: Sequence[Linear], dtype: torch.dtype) -> list[list[Any]]:
    """Weights, biases, both parts of the adapters and their scales, as our ops take them."""
    weights = [build("t", each.weight) if each.is_transposed else each.weight for each in linears]
    parts = [weights, *([getattr(each, name) for each in linears] for name in ("bias", "lora_a", "lora_b"))]
    return [*([build.cast(each, dtype) for each in part] for part in parts), [each.scale for each in linears]]
