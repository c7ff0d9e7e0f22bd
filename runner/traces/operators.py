"""The matrix work of a recorded operator, by the FLOP counter's own formulas."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch

from runner.flops.catalog import NAMED, POSITIONAL, formula_of, holds_no_matrix_work
from runner.flops.formulas.attention import flash_window, length_first
from runner.flops.operators import describe
from runner.flops.registry import REGISTERED
from runner.flops.tally import format_of
from runner.flops.work import UNKNOWN_LENGTHS, UNKNOWN_MASK, Formula, Work
from runner.profiles.breakdown import ATTENTION_KERNELS
from runner.profiles.events import Label
from runner.profiles.spill import LABELS_IN_MEMORY
from runner.tensors import tensors_in
from runner.torch_private import operators
from runner.traces.arguments import UNKNOWN, arguments_of

ATTENTION = "aten::scaled_dot_product_attention"
MATMUL_BACKWARD = "aten::matmul_backward"
HIDDEN_MASK = "A trace does not show which pairs an attention mask hides, so all of them are counted."
HIDDEN_LENGTHS = "A trace does not show the lengths of packed sequences, so each is counted as the longest."
HIDDEN_GROUPS = "A trace does not show the group sizes of a grouped matmul, so every row is counted."
HIDDEN_GRADIENTS = "A trace does not show which gradients a recurrent layer needs, so all of them are counted."
IN_A_TRACE = {UNKNOWN_MASK: HIDDEN_MASK, UNKNOWN_LENGTHS: HIDDEN_LENGTHS}


def _flash_attn(first: int, packed: bool, backward: bool) -> Formula:
    """The operators of flash-attn 2.7 and later. `first` is the place of the argument after the tensors of heads."""

    def formula(*args: Any) -> Work:
        query, key, value = args[backward : backward + 3]
        lengths, rest = (args[first : first + 4], args[first + 4 :]) if packed else ((None, None, 0, 0), args[first:])
        _, _, causal, left, right, *_ = rest
        attention = length_first(query, key, value, flash_window(causal, left, right), packed=lengths)
        return attention.backward() if backward else attention.forward()

    return formula


# The counter hooks the Python functions around these, which a trace does not show.
ONLY_IN_TRACES: dict[str, Formula] = {
    "flash_attn::_flash_attn_forward": _flash_attn(3, packed=False, backward=False),
    "flash_attn::_flash_attn_backward": _flash_attn(9, packed=False, backward=True),
    "flash_attn::_flash_attn_varlen_forward": _flash_attn(3, packed=True, backward=False),
    "flash_attn::_flash_attn_varlen_backward": _flash_attn(9, packed=True, backward=True),
}


def has_formula(name: str) -> bool:
    return name in POSITIONAL or name in NAMED or name in REGISTERED or name in ONLY_IN_TRACES


@cache
def counted_name(name: str) -> str:
    """The counter has one name for torch's attention, whichever kernel serves it."""
    if name.startswith("aten::") and ATTENTION_KERNELS.fullmatch(name):
        return ATTENTION + ("_backward" if "backward" in name else "")
    return name


@lru_cache(maxsize=LABELS_IN_MEMORY)
def work_of(label: Label) -> Work | None:
    """None where the trace holds too little. A note makes it an upper bound."""
    if not label.dims:
        return None
    # Whatever a formula raises, the call is listed as uncounted.
    with suppress(Exception):
        arguments, note = arguments_of(label), None
        if counted_name(label.name).startswith(ATTENTION) and not label.values:
            arguments, note = [None if each is UNKNOWN else each for each in arguments], HIDDEN_MASK
        elif label.name == MATMUL_BACKWARD and not label.values:
            arguments[-1] = [True]  # the work of one gradient
        work = _evaluated(label.name, arguments)
        if "grouped_mm" in label.name:
            note = HIDDEN_GROUPS
        elif "rnn" in label.name and "backward" in label.name:
            note = HIDDEN_GRADIENTS
        note = note or (work.note and IN_A_TRACE.get(work.note, work.note))
        return replace(work, dtype=work.dtype or format_of(tensors_in(arguments)), note=note)
    return None


def _evaluated(name: str, arguments: list[Any]) -> Work:
    keywords: dict[str, Any] = {}
    formula = ONLY_IN_TRACES.get(name)
    if not formula and (overloads := _overloads(name)):
        # The torch that recorded it may have had an argument more or less.
        overload = min(overloads, key=lambda each: abs(len(operators.arguments_of(each)) - len(arguments)))
        given = list(zip(operators.arguments_of(overload), arguments, strict=False))
        arguments = [value for argument, value in given if not argument.kwarg_only]
        keywords = {argument.name: value for argument, value in given if argument.kwarg_only}
        formula = formula_of(overload)
    answer: Any = (formula or REGISTERED.get(name) or POSITIONAL[name])(*arguments, **keywords)
    return answer if isinstance(answer, Work) else Work(int(answer))


@cache
def _overloads(name: str) -> list[Any]:
    namespace, _, short = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace, None), short, None)
    names = packet.overloads() if operators.is_operator(packet) else []  # type: ignore[union-attr]
    return [getattr(packet, each) for each in sorted(names, key=lambda each: each != "default")]


@cache
def is_pointwise(name: str) -> bool:
    return name.startswith("aten::") and any(describe(overload).is_pointwise for overload in _overloads(name))


@lru_cache(maxsize=4096)
def may_hold_matrix_work(name: str) -> bool:
    """Whether the counter would list this operator as uncounted, had it no formula."""
    if holds_no_matrix_work(name):
        return False
    if not name.startswith("aten::"):
        return True
    known = [describe(overload) for overload in _overloads(name)]
    return bool(known) and not any(each.is_matrix_free or each.is_composite for each in known)
