"""A mixture of experts that runs every expert on every token, and then weighs most of the results by 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from runner.flops.operators import Operator
from runner.flops.values import Certainty, certainty_of, values_of
from runner.flops.work import ASSUMED_ROUTING, UNKNOWN_ROUTING

CHOOSERS = {"aten::topk", "aten::argmax", "aten::max"}
# These turn a list of chosen experts into a value for each expert.
SPREAD = {"scatter", "scatter_add", "index_put", "eq", "ne", "lt", "le", "gt", "ge"}
CARRY = SPREAD | {"_softmax", "sum", "any", "amax", "cumsum", "cat", "stack", "repeat"}
SELECT = {"index", "index_select", "gather"}
KEEP_ZERO_ROWS = {"mul", "clone", "_to_copy", "silu", "gelu", "relu", "tanh", "pow", "clamp", "sigmoid"}


@dataclass(frozen=True, slots=True)
class Choice:
    """A router's choice, or what was made of it."""

    most_elements: int
    """Anything larger holds activations."""
    is_spread: bool = False


@dataclass(frozen=True, slots=True)
class Routed:
    """Activations in which only the rows of routed tokens matter."""

    share: Fraction
    width: int
    """The elements in a row."""


@dataclass(frozen=True, eq=False, slots=True)
class Gate:
    """A router's weights, as they multiply the experts' outputs."""

    operand: int
    """Which input of the call holds those outputs."""
    rows: int
    share: Fraction
    """Of the rows, those that are kept."""


class Found(NamedTuple):
    output: Choice | Routed | None = None
    own_share: Fraction | int = 1
    gate: Gate | None = None


def choices(operator: Operator, scores: Tensor, outputs: list[Tensor]) -> list[Choice | None]:
    choice = Choice(scores.numel() * (outputs[0].shape[-1] if operator.name == "aten::topk" and scores.dim() else 1))
    return [choice if operator.name == "aten::topk" or each.dtype == torch.int64 else None for each in outputs]


def follow(
    operator: Operator,
    inputs: list[Tensor],
    tags: Sequence[Choice | Routed | None],
    output: Tensor,
    is_matmul: bool,
    notes: dict[str, None],
) -> Found:
    name = operator.name.removeprefix("aten::").removesuffix("_")
    chosen = [tag for tag in tags if isinstance(tag, Choice)]
    routed = next((tag for tag in tags if isinstance(tag, Routed)), None)
    gate = next((at for at, tag in enumerate(tags) if isinstance(tag, Choice) and tag.is_spread), None)
    if gate is not None and len(inputs) == 2 and len(chosen) == 1:
        if name in ("mm", "bmm"):
            return _combined(inputs[gate], gate, notes)
        if name == "mul" and inputs[gate].numel() < output.numel():
            return _weighed(inputs, gate, output, notes)
    if routed and is_matmul and name in ("mm", "bmm", "addmm", "baddbmm"):
        # A matmul over several experts' rows at once sums them, and its result is dense.
        keeps_rows = tags[-2] is routed and routed.width % inputs[-2].shape[-1] == 0
        return Found(Routed(routed.share, output.shape[-1]) if keeps_rows else None, routed.share)
    if routed:
        return Found(routed if name in KEEP_ZERO_ROWS else None)
    carries = operator.is_pointwise or name in CARRY or (name in SELECT and tags[0] is not None)
    most = max(tag.most_elements for tag in chosen)
    if is_matmul or not carries or output.numel() > most:
        return Found()
    return Found(Choice(most, name in SPREAD or any(tag.is_spread for tag in chosen)))


def _nonzero(gate: Tensor, notes: dict[str, None]) -> Tensor | None:
    values = values_of(gate, Certainty.ASSUMED)
    if values is None:
        notes[UNKNOWN_ROUTING] = None
    if values is None or not values.numel():
        return None
    if certainty_of(gate) == Certainty.ASSUMED and not values.all():
        notes[ASSUMED_ROUTING] = None
    return values != 0


def _share(kept: Tensor) -> Fraction:
    return Fraction(int(kept.count_nonzero()), kept.numel())


def _weighed(inputs: list[Tensor], gate: int, output: Tensor, notes: dict[str, None]) -> Found:
    """The weights multiply the experts' inputs, as in Llama 4, or their outputs."""
    if (kept := _nonzero(inputs[gate], notes)) is None or kept.all():
        return Found()
    is_each_experts_own = inputs[1 - gate].numel() == output.numel()
    routed = Routed(_share(kept), output.numel() // kept.numel())
    return Found(routed, 1, Gate(1 - gate, kept.numel(), routed.share) if is_each_experts_own else None)


def _combined(gate: Tensor, position: int, notes: dict[str, None]) -> Found:
    """A matmul sums the experts' outputs. One of those is needed if any token takes it."""
    if (kept := _nonzero(gate, notes)) is None:
        return Found()
    taken = kept.any(-1 if position else -2)
    return Found(None, _share(kept), Gate(1 - position, taken.numel(), _share(taken)))
