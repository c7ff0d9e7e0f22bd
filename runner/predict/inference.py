"""What serving adds to a trace: quantised weights, a static KV cache, and a request made of several steps."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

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


def has_own_decoder(model: object) -> bool:
    """Whether our own loop would run it, and not transformers' code on a static cache."""
    from runner.optimize.decoding.structure import UnknownModelError, read_stack

    try:
        read_stack(model)
    except UnknownModelError:
        return False
    return True


def as_own_decoder(calls: list[Call]) -> None:
    """In our loop, projections of one input are one matmul, and it does the elementwise work too.

    For one sequence it also does the norms, and loads its weights while the kernel before it ends. A layer's weights
    then stream as if one kernel read them.
    """
    for visit, run in groupby(calls, lambda call: call.visit):
        layer = [call for call in run if visit and call.kernels]
        is_single = all(each.m == 1 for call in layer for each in call.kernels if isinstance(each, Matmul))
        products: dict[object, Call] = {}
        for call in layer:
            kernel = call.kernels[-1]
            if isinstance(kernel, Matmul):
                source = next((each for each in call.reads if each.born >= 0), None)
                key = kernel.m, kernel.dtype, kernel.weight_dtype, None if is_single else source
                first = products.setdefault(key, call)
                if first is not call and isinstance(merged := first.kernels[-1], Matmul):
                    first.kernels[-1], call.kernels = replace(merged, n=merged.n + kernel.n * kernel.k // merged.k), []
            elif call.is_fusible and (is_single or not _is_norm(call)):
                call.kernels = []


def _is_norm(call: Call) -> bool:
    """It reads a weight, and writes no cache."""
    return any(each.born < 0 for each in call.reads) and all(each.born >= 0 for each in call.writes)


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
