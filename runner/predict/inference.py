"""What serving adds to a trace: quantised weights, a static KV cache, and a request made of several steps."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from runner.predict.calls import NEVER, Buffer, Call
from runner.predict.kernels import ITEM_BYTES, GroupedMatmul, Kernel, Matmul, MemoryBound
from runner.predict.schedule import Split
from runner.results.records import Prediction
from runner.tensors import stored_format

ACTIVATION_BYTES = 2


def with_stored_weights(kernels: list[Kernel], inputs: Sequence[Tensor], *, reads_in_place: bool) -> list[Kernel]:
    """On meta a quantised weight is only marked. Unless the kernel `reads_in_place`, it is widened first."""
    weight, stored = next(((each, found) for each in inputs if (found := stored_format(each))), (None, None))
    product = kernels[-1] if kernels else None
    if not (weight is not None and stored and isinstance(product, Matmul | GroupedMatmul)):
        return kernels
    if stored.math in ITEM_BYTES and isinstance(product, Matmul):
        elements = product.m * product.k
        scaling = MemoryBound("fused", (2 * ACTIVATION_BYTES + 1) * elements, elements)
        return [scaling, replace(product, dtype=stored.math)]
    if reads_in_place:
        as_batch = product.as_batch if isinstance(product, GroupedMatmul) else product
        return [replace(as_batch, weight_dtype="int8" if stored.width > 4 else "int4")]
    widening = MemoryBound("cast", weight.numel() * (ACTIVATION_BYTES + stored.bits / 8), weight.numel(), "_to_copy")
    return [*kernels[:-1], widening, product]


def keep_cache_in_place(calls: list[Call], buffers: list[Buffer]) -> None:
    """A compiled decode step writes its token into a static cache, where transformers' own copies the whole."""
    same: dict[Buffer, Buffer] = {}
    for call in calls:
        call.reads = {same.get(each, each): moved for each, moved in call.reads.items()}
        if call.name == "cat" and len(call.reads) == 2 and len(call.writes) == 1:
            (cache, _), (token, size) = call.reads.items()
            (grown,) = call.writes
            if cache.born < 0 and grown.freed > len(calls):
                same[grown], grown.born = cache, NEVER
                call.reads, call.writes, call.elements = {token: size}, {cache: size}, size // ACTIVATION_BYTES
    buffers[:] = [each for each in buffers if each.born != NEVER]


def as_request(steps: Sequence[tuple[Prediction, float]]) -> Prediction:
    """Of the steps that are taken in turn, each so many times."""
    request, split = replace(max((each for each, _ in steps), key=lambda each: each.peak_memory or 0)), Split()
    for step, times in steps:
        split.add(step.split, times)
    request.seconds, request.split = split.total(), dict(split)
    request.low = sum((step.low or 0) * times for step, times in steps)
    request.high = sum((step.high or 0) * times for step, times in steps)
    request.largest_batch = min(
        (each.largest_batch for each, _ in steps if each.largest_batch is not None), default=None
    )
    request.first_token_seconds = steps[0][0].seconds
    return request
