"""LayerNorm and RMSNorm, with what modulates their result and the residual sum before them."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from runner.optimize.ops.declaration import Declaration
from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.linears import Linear, plain_linear
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.nodes import is_cast, is_number, name_of, next_step, sizes, skip, source, value

# The registers do not hold a wider row.
WIDTHS = range(64, 8193)
NARROW_ROWS_ARE_HEADS = 256


@dataclass
class Norm:
    x: Node
    eps: float
    is_centred: bool
    output: Node
    weight: Node | None = None
    bias: Node | None = None


def _is_parameter(node: object, x: Node) -> bool:
    """One row for all of x, or one for each sample."""
    if not isinstance(node, Node) or not nodes.is_float(node):
        return False
    ones, width = (1,) * (len(sizes(x)) - 2), sizes(x)[-1]
    shape = (1,) * (len(sizes(x)) - len(sizes(node))) + sizes(node)
    return shape == (1, *ones, width) or (prod(sizes(x)[1:-1]) > 1 and shape == (sizes(x)[0], *ones, width))


def _rms_norm_by_hand(mean: Node) -> Norm | None:
    squares = source(mean)
    if name_of(squares) != "square" and (name_of(squares), squares.args[1:]) not in (
        ("pow", (2,)),
        ("mul", squares.args[:1]),
    ):
        return None
    x, (shifted, eps) = skip(source(squares), is_cast), next_step(mean, "add")
    unit, scaled = next_step(next_step(shifted, "rsqrt")[0], "mul")
    if not unit:
        unit, scaled = next_step(next_step(shifted, "sqrt")[0], "div")
    is_norm = unit and is_number(eps) and eps >= 0 and skip(scaled, is_cast) is x and sizes(mean) == (*sizes(x)[:-1], 1)
    return Norm(x, float(eps), False, unit) if is_norm else None


def _torchs_norm(node: Node) -> Norm | None:
    is_centred = name_of(node) == "layer_norm"
    defaults = {"bias": None, "eps": 1e-5} if is_centred else {"eps": None}
    given = nodes.arguments(node, "input", "normalized_shape", "weight", **defaults)
    if (
        not is_number(given["eps"])
        or not isinstance(given["normalized_shape"], tuple | list)
        or len(given["normalized_shape"]) != 1
    ):
        return None
    return Norm(
        skip(given["input"], is_cast), float(given["eps"]), is_centred, node, given["weight"], given.get("bias")
    )


def norms_in(graph: Graph) -> Iterator[Norm]:
    """Each with the scale, the shift and the casts that follow it."""
    for node in nodes.named(graph.nodes, "mean", "layer_norm", "rms_norm"):
        found = _rms_norm_by_hand(node) if name_of(node) == "mean" else _torchs_norm(node)
        if not found or len(sizes(found.x)) < 2:
            continue
        scaled, weight = next_step(found.output, "mul")
        if not (found.weight or found.bias) and _is_parameter(weight, found.x):
            found.output, found.weight = scaled, weight
        shifted, bias = next_step(found.output, "add")
        if not found.bias and _is_parameter(bias, found.x):
            found.output, found.bias = shifted, bias
        found.output = nodes.after_casts(found.output)
        yield found


@dataclass
class Residual:
    x: Node
    branch: Any = None
    """With `linear`, that layer gives it, without its bias."""
    linear: Linear | None = None
    bias: Node | None = None
    gate: Node | None = None
    dropout: float = 0.0


def _is_passed_on(node: Any) -> bool:
    return (nodes.keeps_rows(node) or nodes.changes_nothing(node)) and len(node.users) == 1


def _peeled(node: Node, name: str, total: Node) -> tuple[Node, Node | None]:
    """The node without an operation with a parameter, and that parameter."""
    node = skip(node, _is_passed_on)
    if name_of(node) == name and len(node.users) == 1 and len(node.args) == 2 and not node.kwargs:
        for rows, parameter in (node.args, node.args[::-1]):
            if _is_parameter(parameter, total) and nodes.is_float(rows) and sizes(rows) == sizes(node):
                return skip(rows, _is_passed_on), parameter
    return node, None


def _residual_of(total: Node) -> Residual | None:
    terms: Any = total.args
    if name_of(total) != "add" or total.kwargs or nodes.written_by(total) or not all(map(nodes.is_float, terms)):
        return None
    x, branch = sorted(terms)
    if not sizes(x) == sizes(branch) == sizes(total) or value(x).dtype != value(total).dtype or x is branch:
        return None
    found = Residual(x)
    branch, found.gate = _peeled(branch, "mul", total)
    if len(branch.users) == 1 and (probability := nodes.dropout_of(branch)):
        branch, found.dropout = source(branch), probability
    found.branch, found.bias = _peeled(branch, "add", total)
    linear = plain_linear(found.branch)
    if not found.bias and linear and linear.bias and len(found.branch.users) == 1:
        found.linear, found.bias = linear, linear.bias
    return found


def _carried_past(found: Norm, inner: list[Node]) -> list[Node]:
    """Later readers of x get it from the norm's op, whose backward pass then adds their gradient to its own."""
    later = [each for each in found.x.users if each > found.output and each.op != "output" and each not in inner]
    if not later or not value(found.x).requires_grad:
        return []
    with found.x.graph.inserting_after(found.output):
        alias = Builder(found.x.graph, found.output)("view_as", found.x, found.x)
    for each in later:
        each.replace_input_with(found.x, alias)
    return [alias]


def without_offset(weight: Node | None) -> tuple[Node | None, float]:
    """A weight as it is stored, and the number that is added to it, as in Gemma's and AdaLN's 1 + weight."""
    if (
        weight
        and name_of(weight) == "add"
        and len(weight.users) == 1
        and not (weight.kwargs or nodes.written_by(weight))
    ):
        stored, offset = sorted(weight.args, key=is_number)
        if is_number(offset) and nodes.is_float(stored):
            return skip(stored, _widens), float(offset)  # type: ignore[arg-type]
    return weight, 0.0


def _widens(node: Any) -> bool:
    return is_cast(node) and value(node).dtype == torch.float32 and len(node.users) == 1


def find_norms(graph: Graph, ours: Declaration) -> Iterator[Match]:
    for found in norms_in(graph):
        width = value(found.x).shape[-1]
        is_by_head = len(sizes(found.x)) > 3 and sizes(found.x)[-1] <= NARROW_ROWS_ARE_HEADS
        if type(width) is not int or width not in WIDTHS or is_by_head or not value(found.x).is_contiguous():
            continue
        found.weight, offset = without_offset(found.weight)
        inner = nodes.between([found.x, found.weight, found.bias], [found.output])
        is_read_early = any(each < found.output and each not in inner for each in found.x.users)
        residual = None if is_read_early else _residual_of(found.x)
        totals = [found.x] if residual else _carried_past(found, inner)
        residual = residual or Residual(found.x)
        linear = residual.linear
        before = [linear.x, linear.weight] if linear else [residual.branch]
        inputs = [residual.x, *before, residual.bias, residual.gate, found.weight, found.bias]
        outputs = [found.output, *totals]
        build = partial(_build, ours, found, residual, offset, len(outputs))
        yield Match(nodes.between(inputs, outputs), outputs, build, linear.examples if linear else {})


def _build(ours: Declaration, found: Norm, residual: Residual, offset: float, count: int, build: Builder) -> list[Node]:
    branch = residual.branch
    if linear := residual.linear:
        operands = [build.cast(each, value(branch).dtype) for each in (linear.x, linear.weight)]
        branch = build(torch.matmul if linear.is_transposed else functional.linear, *operands)
    parameters = [residual.bias, residual.gate, found.weight, found.bias]
    settings = (value(found.output).dtype, found.eps, found.is_centred, offset)
    results = build(ours, residual.x, branch, parameters, *settings, dropout=residual.dropout)
    return [build(operator.getitem, results, position) for position in (1, 0)[:count]]
