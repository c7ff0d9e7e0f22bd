"""The kernels that show each cause of lost time, by their operators' shapes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

from runner.profiles.breaks import Code
from runner.profiles.events import Dims, Label, Phase
from runner.profiles.kinds import ELEMENTWISE, WORDS, kind_by
from runner.profiles.owners import LOADER, line_in
from runner.profiles.walk import is_generated_cpp

Scores = tuple[int, int, int]
"""Sequences times heads, queries and keys."""

FIRST_OPERAND = {"aten::mm": 0, "aten::bmm": 0, "aten::_scaled_mm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
TF32_KERNEL = re.compile("tf32|s1688|tensorop|nvjet")
FUSED_OPTIMIZER = re.compile("fused|apply_?adam|triton|generated", re.IGNORECASE)
HOST_COPY = re.compile(r"Memcpy (HtoD|DtoH)")
WIDEST_HEAD = 256
# cuBLAS's fast kernels load 16 bytes at a time. An Ascend cube takes blocks of 32 bytes a row.
ALIGNMENT_BYTES = {"cuda": 16, "npu": 32}
ITEM_BYTES = {"bf16": 2, "fp16": 2, "tf32": 4, "fp8": 1, "int8": 1}
LEAST_SIZE_TO_PAD = 64
MOST_SHAPES_SHOWN = 3


class Cost(NamedTuple):
    """Of one call. What is unknown is 0."""

    flops: int = 0
    bytes: int = 0
    dtype: str | None = None


@dataclass
class Row:
    """The kernels of one name that one operator launched at one shape, in one module and phase."""

    owner: str
    phase: Phase | None
    label: Label | None
    operator: str
    kernel: str
    kind: str
    core: str | None = None
    mark: str | None = None
    """Of the source line that launched it."""
    code: Code = "eager"
    scores: Scores | None = None
    """For generated code, which has no shapes: the result of the batched matmul just before it."""
    custom_op: Label | None = None
    """The one that its operator ran inside, or is."""
    custom_calls: float = 0
    """Of that op, that began their matrix work with such a kernel."""
    seconds: float = 0
    calls: float = 0
    flops: float = 0
    bytes: float = 0
    dtype: str | None = None
    is_plain_attention: bool = False

    @property
    def line(self) -> str | None:
        return line_in(self.mark)

    @cached_property
    def may_begin_a_call(self) -> bool:
        is_matrix = self.kind in ("matmul", "attention") and not self.kernel.startswith("Mem")
        return is_matrix or kind_by(WORDS, "", self.operator) not in ("matmul", "attention")

    @cached_property
    def is_softmax(self) -> bool:
        return "softmax" in f"{self.operator} {self.kernel}".lower()

    @property
    def runs_on_tensor_cores(self) -> bool:
        return bool(TF32_KERNEL.search(self.kernel))


def tensors_of(label: Label | None) -> list[Dims]:
    shapes = (label.dims or ()) if label else ()
    return [shape for shape in shapes if type(shape) is list and shape and all(type(size) is int for size in shape)]


def shapes_of(label: Label | None) -> str:
    """Compiled code also passes a matmul its output, which is left out."""
    most = FIRST_OPERAND.get(label.name, MOST_SHAPES_SHOWN - 2) + 2 if label else 0
    return ", ".join("x".join(map(str, shape)) for shape in tensors_of(label)[:most])


@lru_cache(maxsize=4096)
def matmul_sizes(label: Label | None) -> tuple[int, int, int, int] | None:
    """The batch, M, K and N."""
    if not label or not (shapes := tensors_of(label)):
        return None
    if task := label.task:
        if "matmul" not in task.type.lower() or not task.outputs or any("NZ" in name for name in task.input_formats):
            return None
        left, output = shapes[0], task.outputs[0]
        if min(len(left), len(output)) < 2 or not output[-2]:
            return None
        return prod(output[:-2]), output[-2], prod(left[-2:]) // output[-2], output[-1]
    if (first := FIRST_OPERAND.get(label.name)) is None:
        return None
    operands = [shape for shape in (label.dims or [])[first : first + 2] if shape in shapes]
    if len(operands) < 2 or min(map(len, operands)) < 2:
        return None
    left, right = operands
    return prod(left[:-2]), left[-2], left[-1], right[-1]


class PlainAttention:
    """Finds attention that runs as a batched matmul, a softmax, and a batched matmul of the result.

    Whatever reads or writes a tensor of those scores' shape is then part of it, in either pass.
    """

    def __init__(self) -> None:
        self.scores: set[Scores] = set()
        self.last_product: Scores | None = None
        self._is_narrow = self._has_softmax = False

    @property
    def follows_scores(self) -> bool:
        return self.last_product is not None and self._is_narrow

    def see(self, row: Row, label: Label | None) -> None:
        if row.kind != "matmul":
            # On a CPU, a softmax in generated code has no name.
            self._has_softmax |= row.is_softmax or (self._is_narrow and is_generated_cpp(row.kernel))
        elif (sizes := matmul_sizes(label)) and sizes[0] > 1:
            batch, rows, inner, columns = sizes
            if self._has_softmax and self.last_product == (batch, rows, inner):
                self.scores.add(self.last_product)
            self._is_narrow = inner <= min(WIDEST_HEAD, columns)
            self.last_product, self._has_softmax = (batch, rows, columns), False
        else:
            self.last_product, self._is_narrow = None, False

    def holds(self, row: Row) -> bool:
        if not self.scores or row.scores:
            return row.scores in self.scores
        if row.kind == "matmul":
            batch, m, k, n = matmul_sizes(row.label) or (0, 0, 0, 0)
            return not self.scores.isdisjoint((batch, *pair) for pair in ((m, n), (m, k), (k, m), (k, n)))
        shapes = (shape for shape in tensors_of(row.label) if len(shape) > 2)
        return not self.scores.isdisjoint((prod(shape[:-2]), shape[-2], shape[-1]) for shape in shapes)


def _with_a_dense_mask(rows: list[Row], _: str) -> list[Row]:
    """A mask or bias is the only matrix after the query, key and value. A backward pass has the same query."""
    fused = [row for row in rows if row.operator.startswith("aten::_scaled_dot_product") and tensors_of(row.label)]
    forward = (tensors_of(row.label) for row in fused if "backward" not in row.operator)
    queries = [shapes[0] for shapes in forward if any(len(mask) > 1 and mask[-2] > 1 for mask in shapes[3:])]
    masked = {(row.owner, *tensors_of(row.label)[0]) for row in fused if tensors_of(row.label)[0] in queries}
    return [row for row in fused if (row.owner, *tensors_of(row.label)[0]) in masked]


def _unaligned(rows: list[Row], device_kind: str) -> list[Row]:
    def is_unaligned(row: Row) -> bool:
        if not (row.label and (sizes := matmul_sizes(row.label)) and (item := ITEM_BYTES.get(row.dtype or ""))):
            return False
        # What counts is how far apart the rows lie in memory. Padding by a compiler shows in the strides.
        strides = [max(each[-2:]) for each in row.label.strides or () if len(each) > 1]
        lengths = [*(strides or (shape[-1] for shape in tensors_of(row.label) if len(shape) > 1)), sizes[-1]]
        return any(size >= LEAST_SIZE_TO_PAD and size * item % ALIGNMENT_BYTES[device_kind] for size in lengths)

    return [row for row in rows if row.kind == "matmul" and device_kind in ALIGNMENT_BYTES and is_unaligned(row)]


def _unfused_optimizer(rows: list[Row], _: str) -> list[Row]:
    """Only one that keeps moments, as Adam does, makes the many passes over its state that fusing saves."""
    own = [row for row in rows if row.phase == "optimizer" and row.kind != "communication"]
    is_fused = any(FUSED_OPTIMIZER.search(f"{row.operator} {row.kernel}") for row in own)
    return own if not is_fused and any("sqrt" in row.operator for row in own) else []


def _has_no_matrix_work(row: Row) -> bool:
    """And no other cause claims it."""
    is_claimed = row.phase in ("optimizer", "recompute") or row.owner == LOADER or row.core == "AI_CPU"
    return row.kind == "other" and not is_claimed and not HOST_COPY.match(row.kernel)


def _is_eager(row: Row) -> bool:
    """A trace with no events of the host tells generated kernels only by their names."""
    return _has_no_matrix_work(row) and row.code != "compiled" and not ELEMENTWISE.match(row.kernel)


def between_graphs(rows: list[Row]) -> list[Row]:
    """The eager kernels that a graph break leaves unfused, and those of their backward pass."""
    eager = list(filter(_is_eager, rows))
    places = {(row.owner, row.mark) for row in eager if row.code == "between_graphs" and row.mark}
    return [row for row in eager if row.code == "between_graphs" or (row.owner, row.mark) in places]


def _rows_where(is_shown_by: Callable[[Row], bool]) -> Callable[[list[Row], str], list[Row]]:
    return lambda rows, _: list(filter(is_shown_by, rows))


SUSPECTS: dict[str, Callable[[list[Row], str], list[Row]]] = {
    "unfused_attention": _rows_where(lambda row: row.is_plain_attention),
    "dense_mask": _with_a_dense_mask,
    "unaligned_matmul": _unaligned,
    "wide_dtype": _rows_where(lambda row: row.kind == "matmul" and row.dtype == "fp32" and row.flops > 0),
    "optimizer": _unfused_optimizer,
    "recompute": _rows_where(lambda row: row.phase == "recompute" and row.kind != "communication"),
    "cpu_fallback": _rows_where(lambda row: row.core == "AI_CPU" and row.kind != "communication"),
    "format_conversion": _rows_where(lambda row: row.kind == "format_conversion"),
    "host_copies": _rows_where(lambda row: bool(HOST_COPY.match(row.kernel))),
    "memory_bound_kernels": _rows_where(_has_no_matrix_work),
    # Two parts of those. The rest are in custom ops, or in C++ with no shapes.
    "eager_kernels": _rows_where(_is_eager),
    "generated_kernels": _rows_where(lambda row: _has_no_matrix_work(row) and not _is_eager(row) and row.bytes > 0),
    "slow_attention": _rows_where(lambda row: row.kind == "attention" and not row.is_plain_attention),
    "slow_matmul": _rows_where(lambda row: row.kind == "matmul"),
}
