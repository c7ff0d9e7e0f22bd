"""Attention that is written as plain matmuls: scores, a mask, a softmax, and a matmul with the values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import prod
from typing import Any

import torch
from torch import Tensor

from runner.flops.formulas.pairs import HIDES, Hides, Mask, pairs_under, visible_pairs
from runner.flops.operators import Operator
from runner.flops.values import is_known, values_of
from runner.flops.work import Entry

MATMULS = {"aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "aten::baddbmm_"}
# These turn a very low score into a weight of 0.
EXPONENTIALS = {"_softmax", "_safe_softmax", "exp", "exp2", "sigmoid", "relu"}
# A sink joins the scores as one more column.
ALSO_CARRY = EXPONENTIALS | {"cat", "constant_pad_nd", "native_dropout", "tril", "triu"}
KEEP_ZEROS = {"mul", "div", "neg", "clone", "_to_copy", "native_dropout", "tril", "triu", "relu", "pow", "clamp"}
MOST_OPERATORS_BETWEEN = 24


@dataclass(frozen=True, slots=True)
class Applied:
    """A mask, with the shape of the scores that it met. With no mask, a triangle that leaves `pairs`."""

    shape: tuple[int, ...]
    mask: Mask | None
    pairs: int = 0


@dataclass(frozen=True, slots=True)
class Scores:
    """The result of a matmul, some pointwise operators later."""

    matmuls: tuple[Entry, ...]
    shape: torch.Size
    low: tuple[Applied, ...] = ()
    """Masks that have made scores very low."""
    zero: tuple[Applied, ...] = ()
    """Masks whose hidden pairs now hold 0."""
    operators: int = 0


def follow(
    operator: Operator,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    inputs: list[Tensor],
    tags: Sequence[Scores | None],
    output: Tensor,
    entry: Entry | None,
) -> Scores | None:
    """What the call's output is, given which of its inputs are scores."""
    if entry:
        if operator.name not in MATMULS:
            return None
        has_bias = "baddbmm" in operator.name and kwargs.get("beta", 1) != 0
        return Scores((entry,), output.shape, _applied(args[0], Hides.LOW, output) if has_bias else ())
    name = operator.name.removeprefix("aten::").removesuffix("_")
    carried = [tag for tensor, tag in zip(inputs, tags, strict=True) if tag and tensor.numel() >= tag.shape.numel()]
    if not carried or not (operator.is_pointwise or name in ALSO_CARRY):
        return None
    # A second matmul that is added to the scores, as for relative positions, is masked with them.
    scores, *more = sorted(carried, key=lambda tag: -tag.shape.numel()) if len(carried) > 1 else carried
    if scores.operators > MOST_OPERATORS_BETWEEN:
        return None
    more = [tag for tag in more if tag.shape.numel() == scores.shape.numel() and name == "add"]
    others = [tensor for tensor, tag in zip(inputs, tags, strict=True) if tag is not scores and tag not in more]
    low, zero = _masks_of(name, args, others, output, scores)
    low = (*scores.low, *(mask for tag in more for mask in tag.low), *low)
    if name in EXPONENTIALS:
        low, zero = (), (*low, *(scores.zero if name in KEEP_ZEROS else ()))
    elif name in KEEP_ZEROS or zero:
        zero = (*scores.zero, *zero)
    matmuls = (*scores.matmuls, *(each for tag in more for each in tag.matmuls))
    return Scores(matmuls, scores.shape, low, zero, 1 + max(tag.operators for tag in carried))


def _masks_of(
    name: str, args: tuple[Any, ...], others: list[Tensor], output: Tensor, scores: Scores
) -> tuple[tuple[Applied, ...], tuple[Applied, ...]]:
    """The masks by which this call makes scores very low, and those by which it makes them 0."""
    if name in ("add", "sub") and others and (name == "add" or others[0] is args[1]):
        return _applied(others[0], Hides.LOW if name == "add" else Hides.HIGH, output), ()
    # With no softmax, as in linear attention. A linear layer's rows that are zeroed for padding are no pairs.
    may_zero = len(scores.shape) > 2 and output.shape[-2:] == scores.shape[-2:]
    if name in ("tril", "triu") and may_zero:
        return (), (_triangle(name, args[1] if len(args) > 1 else 0, output),)
    if name == "mul" and may_zero and others and _is_a_constant_mask(others[0], output):
        return (), _applied(others[0], Hides.ZERO, output)
    if name == "masked_fill" and any(args[1] is other for other in others):
        mask, hides, fill = args[1], Hides.TRUE, args[2]
    elif name == "where" and len(others) == 2:
        mask, hides, fill = args[0], Hides.TRUE if others[1] is args[1] else Hides.ZERO, others[1]
    else:
        return (), ()
    if isinstance(fill, Tensor):
        fill = values_of(fill) if fill.numel() == 1 else None
    if fill is not None and fill <= HIDES:
        return _applied(mask, hides, output), ()
    return (), _applied(mask, hides, output) if fill is not None and fill == 0 and may_zero else ()


def _is_a_constant_mask(tensor: Tensor, output: Tensor) -> bool:
    """Dropout's noise and a learned decay have a value for each sequence and head."""
    is_shared = tensor.dtype == torch.bool or tensor.numel() == prod(output.shape[-2:]) < output.numel()
    return is_shared and tensor.shape[-2:] == output.shape[-2:] and is_known(tensor)


def _applied(mask: Tensor, hides: Hides, output: Tensor) -> tuple[Applied, ...]:
    """What is the same for every key, such as a row's maximum, hides nothing."""
    varies = output.dim() > 1 and mask.dim() > 0 and mask.shape[-1] == output.shape[-1]
    return (Applied(tuple(output.shape), Mask(mask, hides)),) if varies else ()


def _triangle(name: str, diagonal: int, output: Tensor) -> Applied:
    window = (None, diagonal) if name == "tril" else (-diagonal, None)
    return Applied(tuple(output.shape), None, prod(output.shape[:-2]) * visible_pairs(*output.shape[-2:], *window))


def weighs_values(
    entry: Entry, inputs: list[Tensor], tags: Sequence[Scores | None], routed: Sequence[object], notes: dict[str, None]
) -> bool:
    """Whether this matmul takes masked scores. If so, it and those that made them are given their visible share."""
    for tensor, scores, choice in zip(inputs, tags, routed, strict=True):
        if not (scores and scores.zero and entry.name in MATMULS and tensor.numel() == scores.shape.numel() > 0):
            continue
        if choice and len(scores.shape) == 2:  # a router's weights
            continue
        visible = _visible_share(scores.zero, notes)
        for matmul in (entry, *scores.matmuls):
            matmul.visible = visible
        return True
    return False


def _visible_share(applied: Sequence[Applied], notes: dict[str, None]) -> Fraction:
    hiding: list[Applied] = []
    for each in applied:
        pairs, note = pairs_under([each.mask], each.shape) if each.mask else (each.pairs, None)
        if note:
            notes[note] = None
        if pairs < prod(each.shape):
            hiding.append(replace(each, pairs=pairs))
    if not hiding:
        return Fraction(1)
    tightest = min(hiding, key=lambda each: Fraction(each.pairs, prod(each.shape)))
    together = [each.mask for each in hiding if each.mask and each.shape == tightest.shape]
    pairs = pairs_under(together, tightest.shape)[0] if len(together) > 1 else tightest.pairs
    return Fraction(min(pairs, tightest.pairs), prod(tightest.shape))
