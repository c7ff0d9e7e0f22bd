"""A mixture of experts on grouped matmuls, from the sort of its choices to each token's sum."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph, Node

from runner.optimize.ops.declaration import Declaration
from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.activations import activation_between
from runner.optimize.rewrites.linears import ALIGNMENT
from runner.optimize.rewrites.match import Builder, Match
from runner.optimize.rewrites.nodes import arguments, is_float, name_of, sizes, source, value
from runner.optimize.rewrites.ops.experts import experts

# What may happen to values outside the activation. Each is linear, so random inputs show all that it does.
MOVES = (
    *nodes.CASTS, *nodes.RESHAPES, "getitem", "index_select", "gather", "unsqueeze", "squeeze", "transpose", "mul",
    "sum", "bmm", "matmul", "index_add", "index_copy", "setitem", "empty_like", "new_empty", "zeros_like", "new_zeros",
    "histc",
)  # fmt: skip


def find_experts(graph: Graph, op: Declaration = experts) -> Iterator[Match]:
    for down in nodes.named(graph.nodes, "grouped_mm"):
        if (match := _experts_ending_in(down, op)) and match.dtype == value(down).dtype:
            yield match


def grouped_operands(node: Node) -> tuple[Node, Node, Node] | None:
    """The rows, the weights and the ends of the groups."""
    given = arguments(node, "input", "mat2", "offs", "bias", "out_dtype")
    is_plain = name_of(node) == "grouped_mm" and given["offs"] and not given["bias"] and not given["out_dtype"]
    return (given["input"], given["mat2"], given["offs"]) if is_plain and len(sizes(given["mat2"])) == 3 else None


def _clears_unrouted(node: object, count: int) -> bool:
    """Zeroes the rows whose choice is past the last expert, as expert parallelism needs."""
    if not isinstance(node, Node) or name_of(node) != "masked_fill" or node.args[2:] != (0,):
        return False
    test = nodes.skip(node.args[1], lambda each: name_of(each) == "unsqueeze")
    is_past = name_of(test) == "ge" and test.args[1] == count
    return bool(
        is_past
        and name_of(source(test)) == "getitem"
        and name_of(source(source(test))) == "sort"
        and source(test).args[1] == 0
    )


def _experts_ending_in(down: Node, op: Declaration) -> Match | None:
    if not (second := grouped_operands(down)):
        return None
    hidden, down_weights, ends = second
    ups = [each for each in ends.users if each < down and grouped_operands(each)]
    if len(ups) != 1 or not (first := grouped_operands(ups[0])):
        return None
    count, (rows, up_weights, _) = sizes(down_weights)[0], first
    clears = tuple(node for node in down.graph.nodes if _clears_unrouted(node, count))
    activation = activation_between(ups, hidden, clears)
    gather = nodes.skip(rows, nodes.is_cast, clears.__contains__)
    if not activation or activation.gate != 0 or name_of(gather) not in ("getitem", "index_select"):
        return None
    x = source(gather)
    sorts = [each for each in nodes.between([x], [gather]) if name_of(each) in ("sort", "argsort")]
    output = _first_by_token(down, sizes(x)[0])
    if not sorts or not output or len(sizes(x)) != 2 or any(size % ALIGNMENT for size in sizes(down_weights)[1:]):
        return None
    choices, old = source(sorts[-1]), _dependent_on(sorts[-1], output)
    known = {x, choices, up_weights, down_weights}
    others = [each for each in Match.inputs_of(old) if each not in known and nodes.is_tensor(each)]
    inside = {*nodes.between([*ups, *(each.args[1] for each in clears)], [hidden]), *ups, down, *clears}
    only_moves = all(name_of(each) in MOVES for each in old if is_float(each) and each not in inside)
    slots = sizes(rows)[0]
    if not only_moves or len(others) != 1 or not is_float(others[0]) or sizes(choices) != (slots,):
        return None

    def build(add: Builder) -> list[Node]:
        dtype = value(down).dtype
        matrices = [add("transpose", each, 1, 2) for each in (up_weights, down_weights)]
        return [add.like_result(add(op, add.cast(x, dtype), choices, others[0], *matrices, activation.name), output)]

    examples = {each: partial(Tensor.mul_, other=sizes(each)[1] ** -0.5) for each in (up_weights, down_weights)}
    return Match(old, [output], build, {**examples, choices: partial(_uneven_choices, count)})


def _uneven_choices(count: int, normal: Tensor) -> Tensor:
    """Some experts get far more than their share, so that a limit on their capacity would show."""
    return (torch.sigmoid(2 * normal).pow(4) * count).clamp(max=count - 1)


def _first_by_token(down: Node, tokens: int) -> Node | None:
    """The sum that has a row for each token again, with the casts after it."""
    node: Node
    later, wanted = {down}, (tokens, sizes(down)[1])
    for node in (each for each in down.graph.nodes if each > down):
        if later.isdisjoint(node.all_input_nodes):
            continue
        later |= {node, *nodes.written_by(node)}
        has_summed = any(name_of(each) in ("sum", "bmm", "matmul", "index_add") for each in later)
        if has_summed and is_float(node) and sizes(node) == wanted:
            return nodes.after_casts(node)
    return None


def _dependent_on(sort: Node, output: Node) -> list[Node]:
    """Up to the output, with the nodes that make a tensor from nothing for them."""
    found = {sort}
    for node in sort.graph.nodes:
        if sort < node <= output and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    made = ("arange", "zeros", "empty", "zeros_like", "empty_like", "new_zeros", "new_empty")
    return sorted(found | {each for node in found for each in node.all_input_nodes if name_of(each) in made})
