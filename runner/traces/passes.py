"""Which calls of a backward pass are recomputation. Only a call that the forward pass made can be."""

from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any

from runner.profiles.events import HostEvent, Label, Phase
from runner.traces.templates import TEMPLATE, buffers_of

MOST_REMEMBERED = 1 << 16
OPERANDS = {"aten::mm": slice(0, 2), "aten::addmm": slice(1, 3)}
HIDDEN_RECOMPUTATION = "Some recomputed matmuls of compiled code look like gradients, and count as the model's work."


def remember(known: dict[Any, Any], key: Any, value: Any) -> None:
    if len(known) >= MOST_REMEMBERED:
        for oldest in list(known)[: MOST_REMEMBERED // 2]:
            del known[oldest]
    known[key] = value


class Passes:
    def __init__(self) -> None:
        self._forward: dict[str, None] = {}
        self._gradients: dict[str, None] = {}
        """Of the inputs of compiled matmuls. A model that uses weights both ways round makes such calls forward too."""
        self._recomputes = self._has_doubts = False

    @property
    def is_in_doubt(self) -> bool:
        return self._recomputes and self._has_doubts

    def phase_of(self, event: HostEvent) -> Phase:
        """In eager code a recomputation has gradients on, as a second derivative has too. Compiled code marks none."""
        phase = event.phase
        signature = _signature(event.label, event.is_compiled)
        if signature is None or (phase == "backward" and signature in self._gradients):
            self._has_doubts |= phase == "backward" and (signature is None or signature in self._forward)
        elif phase == "forward":
            remember(self._forward, signature, None)
            if event.is_compiled and (gradient := _of_the_gradient(event.label)):
                remember(self._gradients, gradient, None)
        elif phase == "recompute" or (phase == "backward" and event.is_compiled):
            is_repeated = signature in self._forward
            self._recomputes |= is_repeated and phase == "backward"
            return "recompute" if is_repeated else "backward"
        return phase


@lru_cache(maxsize=4096)
def _signature(label: Label, is_compiled: bool) -> str | None:
    """The same for a call and its recomputation. None where a gradient's might be the same too."""
    if is_compiled and label.name in OPERANDS:
        # A gradient's matmul may have the same shapes, but has another operand transposed.
        operands = OPERANDS[label.name]
        return repr((label.dims[operands], label.strides[operands])) if label.dims and label.strides else None
    if is_compiled and TEMPLATE.match(label.name) and (buffers := buffers_of(label)):
        left, right, result = buffers
        return repr((prod(left), right, prod(result))) if prod(left) != prod(result) and len(right) == 2 else None
    return None if is_compiled and label.name == "aten::bmm" else repr((label.name, label.dims))


@lru_cache(maxsize=4096)
def _of_the_gradient(label: Label) -> str | None:
    """The signature of the matmul that gives the gradient of this one's left operand."""
    if label.name not in OPERANDS or not (label.dims and label.strides):
        return None
    with suppress(TypeError, ValueError):
        (rows, _), (inner, columns) = label.dims[OPERANDS[label.name]]
        _, strides = label.strides[OPERANDS[label.name]]
        return repr(([[rows, columns], [columns, inner]], [[columns, 1], strides[::-1]]))
    return None
