"""The FLOPs and bytes of one recorded call, to set against its time."""

from contextlib import suppress
from functools import lru_cache
from math import prod

import torch

from runner.flops.tally import format_of
from runner.profiles.events import Label
from runner.profiles.suspects import Cost, matmul_sizes, tensors_of
from runner.tensors import tensors_in
from runner.traces.arguments import arguments_of
from runner.traces.ascend import KernelShapes, format_in
from runner.traces.operators import has_formula, is_pointwise, work_of
from runner.traces.templates import TEMPLATE, template_work

ASCEND_ITEM_BYTES = {"fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2, "int8": 1, "fp8": 1}
SAME_SIZE_OUT = ("softmax", "layer_norm", "attention", "aten::clone", "aten::_to_copy")


class Costs:
    """Bytes are given only for a call that surely reads the whole of its inputs, and whose result's size is known."""

    def __init__(self) -> None:
        self._kernel_shapes = KernelShapes()

    def __call__(self, label: Label) -> Cost:
        if not label.task:
            return _of_an_operator(label)
        work, dtype = self._kernel_shapes.work_of(label), format_in(label)
        numbers = sum(map(prod, (*tensors_of(label), *filter(None, label.task.outputs)))) if work else 0
        return Cost(work.flops if work else 0, numbers * ASCEND_ITEM_BYTES.get(dtype or "", 0), dtype)


@lru_cache(maxsize=4096)
def _of_an_operator(label: Label) -> Cost:
    work = template_work(label) if TEMPLATE.match(label.name) else work_of(label) if has_formula(label.name) else None
    flops, dtype = (work.flops, work.dtype) if work else (0, None)
    # Whatever the profiler kept of the arguments may be too little to build them from.
    with suppress(Exception):
        tensors = [each for each in tensors_in(arguments_of(label)) if each.dim()]
        return Cost(flops, _bytes_of(label, tensors), dtype or (format_of(tensors) if tensors else None))
    return Cost(flops, 0, dtype)


def _bytes_of(label: Label, tensors: list[torch.Tensor]) -> int:
    sizes = [each.nbytes for each in tensors]
    if product := matmul_sizes(label):
        batch, rows, inner, columns = product
        return batch * (rows * inner + inner * columns + rows * columns) * tensors[0].itemsize
    # A Triton kernel is given its outputs too, and so is a copy.
    if label.name.startswith("triton_") or label.name == "aten::copy_":
        return sum(sizes)
    if is_pointwise(label.name) or any(word in label.name for word in SAME_SIZE_OUT):
        return sum(sizes) + (sizes[0] if "attention" in label.name else max(sizes))
    return 0
