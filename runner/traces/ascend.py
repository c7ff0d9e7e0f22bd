"""The matrix work of an Ascend kernel, from the shapes that a profile of Level1 gives it.

Those are shapes in memory. The profile holds no attribute of a kernel: no transposition, stride or sparse mode.
"""

import re
from math import prod

from runner.flops.formulas.pairs import Attention, visible_pairs
from runner.flops.work import Work
from runner.profiles.events import Dims, Label, Task
from runner.traces.operators import HIDDEN_GROUPS, HIDDEN_MASK

FORMATS = {"FLOAT": "fp32", "FLOAT16": "fp16", "BF16": "bf16", "BFLOAT16": "bf16", "INT8": "int8", "INT4": "int4"}
MATMUL = re.compile(r"(Batch|QuantBatch|WeightQuantBatch|TransposeBatch)?Mat[Mm]ul(V\d)?|Gemm(V\d)?")
# Where each finds its weight, and the convolution's output or the gradient of that. -1 is the kernel's output.
CONVOLUTIONS = {"Conv2D": (1, -1), "Conv2DBackpropInput": (1, 2), "Conv2DBackpropFilter": (-1, 2)}
COMPRESSED_MASK = [2048, 2048]
"""What sparse modes 2 to 4 take, whatever the lengths."""
CAUSAL_OR_LESS = (
    "An Ascend profile does not distinguish a causal mask from a sliding window, so it is counted as causal."
)
PADDED_WEIGHT = "A convolution's channels are counted as padded for the cube, since the profile has no other shape."
MOST_WEIGHTS = 1 << 16


def format_in(label: Label) -> str | None:
    """Of a kernel's multiplications."""
    names = (name.removeprefix("DT_") for name in label.types or ())
    found = next((FORMATS.get(name, "fp8") for name in names if name in FORMATS or "FLOAT8" in name), None)
    return "tf32" if found == "fp32" and label.task and label.task.uses_hf32 else found


class KernelShapes:
    """Give it every kernel in order."""

    def __init__(self) -> None:
        self._weights: dict[tuple[int, ...], Dims] = {}
        """The true shape of each weight, by its padded one. A conversion shows both."""

    def work_of(self, label: Label) -> Work | None:
        if not (task := label.task) or not (dims := label.dims) or not task.outputs:
            return None
        try:
            if label.kind == "format_conversion":
                self._note_weight(dims, task)
            elif MATMUL.fullmatch(task.type):
                return _matmul(dims, task)
            elif task.type == "GroupedMatmul":
                return _grouped(dims, task)
            elif task.type in CONVOLUTIONS:
                return self._convolution(dims, task)
            elif task.type in ("FlashAttentionScore", "FlashAttentionScoreGrad"):
                return _attention(dims, task)
        except (LookupError, ValueError, ZeroDivisionError):  # a form that we do not know, so it stays uncounted
            pass
        return None

    def _note_weight(self, dims: list[Dims], task: Task) -> None:
        if task.output_formats[0] == "FRACTAL_Z" and len(self._weights) < MOST_WEIGHTS:
            self._weights[tuple(task.outputs[0])] = dims[0]

    def _convolution(self, dims: list[Dims], task: Task) -> Work:
        shapes, formats = [*dims, task.outputs[0]], [*task.input_formats, task.output_formats[0]]
        weight, output = CONVOLUTIONS[task.type]
        batch, *sizes = shapes[output]
        positions = batch * prod(sizes[:2] if formats[output] == "NHWC" else sizes[1:3])
        true = self._weights.get(tuple(shapes[weight])) if formats[weight] == "FRACTAL_Z" else shapes[weight]
        return Work(2 * positions * prod(true or shapes[weight]), note=None if true else PADDED_WEIGHT)


def _matrices(shape: Dims, layout: str) -> Dims:
    """FRACTAL_NZ holds (rows, columns) as (columns / c, rows / r, r, c)."""
    if "FRACTAL_NZ" not in layout or len(shape) < 4:
        return shape
    return [*shape[:-4], shape[-3] * shape[-2], shape[-4] * shape[-1]]


def _matmul(dims: list[Dims], task: Task) -> Work:
    left, output = _matrices(dims[0], task.input_formats[0]), _matrices(task.outputs[0], task.output_formats[0])
    if task.type.startswith("Transpose"):  # Its batch may be any dimension, but the columns come last.
        return Work(2 * prod(left) * dims[1][-1])
    # Transposed or not, the left matrix has the output's rows and the inner length.
    right, has_rows = _matrices(dims[1], task.input_formats[1]), output[-2] in left[-2:]
    inner = prod(left[-2:]) // output[-2] if has_rows else left[-1]
    is_plain = right == dims[1] and "Quant" not in task.type  # Any other weight may be padded or packed.
    if inner not in right[-2:] and (is_plain or not has_rows):
        raise ValueError("The shapes do not fit together.")
    return Work(2 * prod(output) * inner)


def _grouped(dims: list[Dims], task: Task) -> Work:
    """One tensor of rows. Whether the groups split the rows or the inner length, each number meets a row of outputs."""
    (output,) = task.outputs
    return Work(2 * prod(dims[0]) * output[-1], note=HIDDEN_GROUPS)


def _attention(dims: list[Dims], task: Task) -> Work:
    is_backward = task.type.endswith("Grad")
    query, key, value, *others = dims
    # The softmax's maximum is (batch, heads, queries, 8). For packed sequences it has three dimensions.
    statistics = [shape for shape in (others if is_backward else task.outputs[:1]) if shape[-1:] == [8]]
    if any(len(shape) == 3 for shape in statistics):
        raise ValueError("The lengths of packed sequences are unknown.")
    queries = statistics[0][2] if statistics else max(query[:2] if len(query) == 3 else query[1:3])
    keys = key[query.index(queries, len(query) - 3)]
    masks = [shape for shape in others[is_backward:] if shape[-2:] in (COMPRESSED_MASK, [queries, keys], [3072, 2048])]
    pairs, note = queries * keys, HIDDEN_MASK if masks else None
    if masks == [COMPRESSED_MASK] and [queries, keys] != COMPRESSED_MASK:
        pairs, note = visible_pairs(queries, keys, right=0, bottom_right=keys > queries), CAUSAL_OR_LESS
    # All heads and sequences as one: the widths are summed over them.
    width = prod(query) // queries
    attention = Attention(pairs, queries * keys, width, width * prod(value) // prod(key), note)
    return attention.backward() if is_backward else attention.forward()
