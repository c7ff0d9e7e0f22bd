"""Attention that our kernels run faster than torch does, as `scaled_dot_product_attention` or as plain matmuls."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from runner.flops.work import HIDES
from runner.optimize.ops.declaration import Declaration
from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.heads import ropes_in
from runner.optimize.rewrites.match import Builder, Match, SteppedAsideError
from runner.optimize.rewrites.nodes import arguments, is_number, name_of, sizes, source, value
from runner.optimize.rewrites.packed_heads import Packed, packed_in

WIDEST_HEAD = 256
WIDEST_FASTER_THAN_CUDNN = 128
# Fewer queries leave half of each job idle.
LEAST_QUERIES = 65
SMALL_INPUTS = partial(Tensor.mul_, other=0.5)


def beats_cudnn(queries: int, width: int) -> bool:
    """Whether our kernels do on plain attention."""
    return queries >= LEAST_QUERIES and width <= WIDEST_FASTER_THAN_CUDNN and width % 8 == 0


@dataclass
class Attention:
    query: Node
    key: Node
    value: Node
    scale: float = 1.0
    cap: float | None = None
    mask: Any = None
    """Boolean, or a bias."""
    causal: bool = False
    dropout: float = 0.0
    sinks: Node | None = None
    packed: Packed | None = None
    can_be_packed: ClassVar[bool] = True

    @property
    def fits_our_kernels(self) -> bool:
        query, key, values = (sizes(each) for each in (self.query, self.key, self.value))
        if not len(query) == len(key) == len(values) == 4 or key[:3] != values[:3] or not all((*query, *key)):
            return False
        is_whole = query[0] == key[0] and query[1] % key[1] == 0 and not (self.causal and self.mask is not None)
        return is_whole and all(width % 8 == 0 and width <= WIDEST_HEAD for width in (query[3], values[3]))

    @property
    def needs_our_kernels(self) -> bool:
        """Otherwise torch's are as fast."""
        queries, width = sizes(self.query)[-2:]
        # torch's three gradients would have to be copied into a packed one.
        is_faster = sizes(self.value)[-1] == width and beats_cudnn(LEAST_QUERIES if self.packed else queries, width)
        return bool(self.mask or self.dropout or self.cap or self.sinks or is_faster)

    def by_our_kernels(self, ours: Declaration, build: Builder, dtype: torch.dtype) -> Node:
        heads, options = [self.query, self.key, self.value], dict[str, Any](dropout=self.dropout)
        if packed := self.packed:
            heads, options["layout"] = [build("unflatten", packed.rows, -1, (-1, sizes(self.query)[3]))], packed.layout
            if rope := packed.rope:
                options |= {"cos": rope.cos, "sin": rope.sin, "pairs_neighbours": rope.pairs_neighbours}
        heads = [build.cast(each, dtype) for each in heads]
        return build(ours, heads, self.mask, self.sinks, self.causal, self.scale, self.cap, **options)


def find_masked_attention(
    graph: Graph, ours: Declaration, kind: type[Attention] = Attention, with_rope: bool = False
) -> Iterator[Match]:
    ropes = {each.output: each for each in ropes_in(graph)} if with_rope else {}
    for node in nodes.named(graph.nodes, "scaled_dot_product_attention"):
        given = arguments(node, "query", "key", "value", attn_mask=None, dropout_p=0.0, is_causal=False, scale=None)
        query, keys, values = (nodes.skip(given[name], _is_needless_copy) for name in ("query", "key", "value"))
        mask, dropout = given["attn_mask"], given["dropout_p"]
        scale = sizes(query)[-1] ** -0.5 if given["scale"] is None else given["scale"]
        if not (
            is_number(scale) and scale > 0 and is_number(dropout) and dropout < 1 and type(given["is_causal"]) is bool
        ):
            continue
        keys, values = _without_repeats(keys, values)
        found = kind(query, keys, values, float(scale), None, mask, given["is_causal"], float(dropout))
        if not found.fits_our_kernels or type(value(query).shape[3]) is not int:
            continue
        inputs = [query, keys, values]
        packed = packed_in(inputs, ropes) if kind.can_be_packed else None
        if packed and nodes.is_closed(nodes.between([*packed.inputs, mask], [node]), [node]):
            found.packed, inputs = packed, packed.inputs
        rope = found.packed and found.packed.rope
        if found.needs_our_kernels and bool(rope) == with_rope:
            examples = dict.fromkeys(inputs, SMALL_INPUTS) | (rope.examples if rope else {})
            yield Match(
                nodes.between([*inputs, mask], [node]), [node], partial(_call_ours, ours, found, node), examples
            )


def _is_needless_copy(node: Node) -> bool:
    return name_of(node) == "contiguous" and len(node.users) == 1 and nodes.hint(value(source(node)).stride(-1)) == 1


def _call_ours(ours: Declaration, found: Attention, old: Node, build: Builder) -> list[Node]:
    return [found.by_our_kernels(ours, build, value(old).dtype)]


def _without_repeats(key: Node, values: Node) -> tuple[Node, Node]:
    """Our kernels share a key's head among its queries' heads, with no copies."""
    found = []
    for node in (key, values):
        expanded = source(node) if name_of(node) == "reshape" and len(node.users) == 1 else None
        spread = source(expanded) if expanded and name_of(expanded) == "expand" else None
        if not spread or name_of(spread) not in ("getitem", "unsqueeze") or len(sizes(source(spread))) != 4:
            return key, values
        batch, heads, length, width = sizes(source(spread))
        group = sizes(expanded)[2]  # type: ignore[arg-type]
        if (sizes(spread), sizes(node)) != ((batch, heads, 1, length, width), (batch, heads * group, length, width)):
            return key, values
        found.append(source(spread))
    return found[0], found[1]


@dataclass
class Scores:
    """What is done to the products of queries and keys, in the order that our kernels can do it."""

    scale: float = 1.0
    cap: float | None = None
    biases: list[Node] = field(default_factory=list)
    fill: tuple[Node, bool, float] | None = None
    """A boolean tensor, the value of it that hides a pair, and the score that such a pair gets."""

    def take(self, node: Node, scores: Node) -> bool:
        """Whether this next step fits."""
        name, others = name_of(node), [each for each in node.args if each is not scores]
        is_open = not self.biases and not self.fill
        if nodes.is_cast(node) or name == "contiguous":
            return True
        if node.kwargs or sizes(node) != sizes(scores):
            return False
        if name in ("mul", "div") and is_open and len(others) == 1 and is_number(by := others[0]) and by > 0:  # type: ignore[operator]
            factor: float = by if name == "mul" else 1 / by  # type: ignore[assignment, operator]
            self.scale *= factor
            self.cap = self.cap and self.cap * factor
            return name == "mul" or node.args[0] is scores
        if name == "tanh" and is_open and not self.cap:
            self.cap = 1.0
        elif name == "add" and not self.fill and len(others) == 1 and nodes.is_float(others[0]):
            self.biases.append(others[0])  # type: ignore[arg-type]
        elif name in ("masked_fill", "where") and not self.fill and len(others) == 2 and is_number(others[1]):
            hides = name == "masked_fill" or (node.op == "call_function" and node.args[2] is scores)
            self.fill = (others[0], hides, others[1])  # type: ignore[assignment]
            return bool(others[1] <= HIDES)  # type: ignore[operator]
        else:
            return False
        return True


def _product(node: Any, equation: str) -> tuple[Node, Node, bool] | None:
    """The two factors of a batched matmul, and whether `equation` gave them."""
    if (
        name_of(node) in ("matmul", "bmm")
        and len(node.args) == 2
        and len(sizes(node.args[0])) == len(sizes(node.args[1])) > 2
    ):
        return node.args[0], node.args[1], False
    if name_of(node) == "einsum" and len(node.args) == 3 and len(sizes(node)) == 4:
        text = node.args[0].replace(" ", "")
        letters = dict(zip(dict.fromkeys(filter(str.isalpha, text)), "abcde", strict=False))
        return (node.args[1], node.args[2], True) if text.translate(str.maketrans(letters)) == equation else None
    return None


def _steps_from_products(node: Any, depth: int = 12) -> list[Node] | None:
    """The products of queries and keys, and each node from there to this one."""
    if _product(node, "abcd,abed->abce"):
        return [node]
    for each in node.all_input_nodes if depth else ():
        if nodes.is_float(each) and sizes(each) == sizes(node) and (steps := _steps_from_products(each, depth - 1)):
            return [*steps, node]
    return None


def _is_last_dimension(node: Node, position: int = 1) -> bool:
    dim = node.args[position] if len(node.args) > position else node.kwargs.get("dim")
    return dim in (-1, len(sizes(source(node)[0] if name_of(node) == "cat" else source(node))) - 1)


def _without_maximum(node: Node) -> Any:
    """Softmax is the same after each row's maximum is subtracted."""
    if name_of(node) != "sub" or node.kwargs:
        return node
    top = nodes.skip(
        node.args[1],
        lambda each: name_of(each) in ("getattr", "getitem", "detach") and each.args[1:] in ((), (0,), ("values",)),
    )
    is_maximum = name_of(top) in ("max", "amax") and source(top) is node.args[0] and _is_last_dimension(top)
    return node.args[0] if is_maximum and sizes(node.args[1]) == (*sizes(node)[:-1], 1) else node  # type: ignore[arg-type]


def _softmax_of(weights: Node) -> tuple[Node, Node | None] | None:
    """The scores, and the sinks: one more score for each head, whose weight is then dropped."""
    has_sinks = name_of(weights) == "getitem" and weights.args[1] == (..., slice(None, -1, None))
    softmax = nodes.skip(source(weights), nodes.is_cast) if has_sinks else weights
    if name_of(softmax) != "softmax" or not _is_last_dimension(softmax):
        return None
    scores = _without_maximum(nodes.skip(source(softmax), nodes.is_cast))
    if not has_sinks:
        return scores, None
    if name_of(scores) != "cat" or len(source(scores)) != 2 or not _is_last_dimension(scores):
        return None
    scores, spread = source(scores)
    sinks = source(spread) if name_of(spread) == "expand" else spread
    return (scores, sinks) if sizes(sinks) == (1, sizes(scores)[1], 1, 1) else None


def find_plain_attention(graph: Graph, ours: Declaration | None, kind: type[Attention] = Attention) -> Iterator[Match]:
    for node in nodes.named(graph.nodes, "matmul", "bmm", "einsum"):
        if not (mixing := _product(node, "abcd,abde->abce")):
            continue
        weights = nodes.skip(mixing[0], nodes.is_cast, nodes.changes_nothing)
        if dropout := nodes.dropout_of(weights):
            weights = nodes.skip(source(weights), nodes.is_cast)
        softmax = _softmax_of(weights)
        steps, scores = softmax and _steps_from_products(softmax[0]), Scores()
        if not softmax or not steps or not all(map(scores.take, steps[1:], steps)):
            continue
        query, key, is_by_position = _product(steps[0], "abcd,abed->abce")  # type: ignore[misc]
        if (
            value(steps[0]).dtype != value(node).dtype
            or len(sizes(node)) > 4
            or ((scores.cap or softmax[1]) and not ours)
        ):
            continue
        found = kind(query, key, mixing[1], scores.scale, scores.cap, None, False, dropout or 0.0, softmax[1])
        inputs = [query, key, mixing[1], softmax[1], *scores.biases, scores.fill and scores.fill[0]]
        build = partial(_build_plain, found, scores, is_by_position, ours, node)
        yield Match(nodes.between(inputs, [node]), [node], build, dict.fromkeys([query, key], SMALL_INPUTS))


def _build_plain(
    found: Attention, scores: Scores, is_by_position: bool, ours: Declaration | None, old: Node, build: Builder
) -> list[Node]:
    dtype = value(old).dtype
    if not is_by_position:
        found.key = build("transpose", found.key, -2, -1)
    for bias in scores.biases:
        found.mask = build(torch.add, found.mask, bias) if found.mask else bias
    if scores.fill:
        _hide(found, *scores.fill, build)
    if found.sinks:
        found.sinks = build("flatten", found.sinks)
    if len(sizes(old)) == 3:
        found.query, found.key, found.value = (
            build("unsqueeze", each, 0) for each in (found.query, found.key, found.value)
        )
    if ours and found.needs_our_kernels and found.fits_our_kernels:
        return [build.like_result(found.by_our_kernels(ours, build, dtype), old)]
    heads = [build.cast(each, dtype) for each in (found.query, found.key, found.value)]
    if found.cap or found.sinks or (nodes.is_float(found.mask) and value(found.mask).dtype != dtype):
        raise SteppedAsideError("torch's fused attention cannot do all that it does")
    options = {"attn_mask": found.mask, "dropout_p": found.dropout, "scale": found.scale}
    return [build.like_result(build(functional.scaled_dot_product_attention, *heads, **options), old)]


def _hide(found: Attention, test: Node, hides: bool, fill: float, build: Builder) -> None:
    visible = build(torch.logical_not, test) if hides else test
    if not math.isinf(fill) and not found.sinks:
        # Where all of a row is filled with one number, the row attends evenly. So does a query of zeros.
        sees_any = build("any", visible, dim=-1, keepdim=True)
        found.query = build(torch.where, sees_any, found.query, 0.0)
        found.mask = found.mask and build(torch.where, sees_any, found.mask, 0.0)
        visible = build(torch.where, sees_any, visible, True)
    found.mask = build(torch.where, visible, found.mask, -math.inf) if found.mask else visible
