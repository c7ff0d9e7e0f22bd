"""The FLOPs and bytes of an instance's steady step."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import astuple, replace
from itertools import pairwise
from typing import Any

import torch

from runner.devices.precision import uses_tf32
from runner.flops.counter import count
from runner.flops.tally import RESULTS, format_name
from runner.results.records import Count, OperatorCount
from runner.tensors import tensors_in
from runner.undo import UndoLog
from runner.workloads.hf.decode import cache_of
from runner.workloads.inference import tokens_of, watch_expansions, without_expanding_again
from runner.workloads.instance import Instance

MOST_CALLS, SECONDS_FOR_MORE_CALLS, STEADY_WITHIN = 12, 0.2, 0.01
OPTIMIZER = "(optimizer)"
# Fused AdamW reads a weight, its gradient and two moments, and writes all but the gradient. The step has read the
# weight already, and a gradient could be used as it is made.
OPTIMIZER_PASSES, UNAVOIDABLE_OPTIMIZER_PASSES = 7, 5
AMOUNTS = (
    *("model", "hardware", "unused", "full_square", "bytes", "unavoidable_bytes"),
    *("by_dtype", "hardware_by_dtype", "by_phase", "by_module"),
)


def count_steady_step(instance: Instance) -> Count:
    """The first call may fill a cache or merge weights, so the last of several is counted."""
    counts = [_count_step(instance)]
    until = time.monotonic() + SECONDS_FOR_MORE_CALLS
    while not instance.calls_are_alike and len(counts) < MOST_CALLS:
        counts.append(_count_step(instance))
        if (len(counts) > 2 or counts[0].model == counts[1].model) and time.monotonic() > until:
            break
    by_call = [each.model for each in counts] if _keeps_changing(counts) else None
    return replace(counts[-1], by_call=by_call, counted_on=torch.device(instance.device).type)


def _keeps_changing(counts: list[Count]) -> bool:
    """Random routing may move the work a little. A cache that grows moves it one way, however slowly."""
    later = [each.model for each in counts[len(counts) // 2 :]]
    is_growing = len(later) > 1 and all(first < second for first, second in pairwise(later))
    return is_growing or max(later) > (1 + STEADY_WITHIN) * min(later)


def _count_step(instance: Instance) -> Count:
    gradients: list[torch.Tensor] = []

    def step() -> object:
        result = instance.evaluate()
        if instance.kind == "backward":
            gradients.extend(leaf.grad for leaf in instance.leaves if leaf.grad is not None)
        return [*tensors_in(result), *gradients, *(cache_of(result) if instance.kind == "prefill" else ())]

    with UndoLog() as undo:
        micro_batches = instance.accumulation
        undo.set_attribute(instance, "accumulation", 1)
        expansions = watch_expansions(instance, undo)
        counted = without_expanding_again(count(step, tokens=tokens_of(instance)), expansions)
    if micro_batches > 1:
        # Weights that stay in a cache need not be read again.
        once = counted.unavoidable_bytes
        counted = replace(_scaled(counted, lambda amount: amount * micro_batches), unavoidable_bytes=once)
        for row in counted.by_operator.values():
            row.calls, row.unavoidable_bytes = row.calls * micro_batches, row.unavoidable_bytes // micro_batches
    if instance.adds_optimizer:
        # It holds no matrix work, and meta lacks the fused form that is timed.
        trained = sum(leaf.grad.nbytes for leaf in instance.leaves if leaf.grad is not None)
        moved, least = OPTIMIZER_PASSES * trained, UNAVOIDABLE_OPTIMIZER_PASSES * trained
        counted.by_operator[OPTIMIZER] = OperatorCount(1, bytes=moved, unavoidable_bytes=least)
        counted.bytes += moved
        counted.unavoidable_bytes = (counted.unavoidable_bytes or 0) + least
    if instance.autocast is not None and instance.device == "meta":
        counted = _fp32_as(format_name(instance.autocast), counted)
        if RESULTS in counted.by_operator and not instance.needs_gradients:
            saved = counted.by_operator[RESULTS].unavoidable_bytes // 2
            counted.by_operator[RESULTS].unavoidable_bytes -= saved
            counted.unavoidable_bytes = (counted.unavoidable_bytes or 0) - saved
    if instance.share.parts > 1:
        counted = _scaled(counted, instance.share.of)
    return _fp32_as("tf32", counted) if uses_tf32(instance.device) else counted


def _scaled(counted: Count, scale: Callable[[int], int]) -> Count:
    """With every amount of FLOPs or bytes scaled."""
    changes: dict[str, Any] = {}
    for name in AMOUNTS:
        if isinstance(amount := getattr(counted, name), dict):
            changes[name] = {key: scale(each) for key, each in amount.items()}
        elif amount is not None:
            changes[name] = scale(amount)
    rows = {name: OperatorCount(row.calls, *map(scale, astuple(row)[1:])) for name, row in counted.by_operator.items()}
    return replace(counted, by_operator=rows, **changes)


def _fp32_as(name: str, counted: Count) -> Count:
    """Torch has no autocast on meta, and a tensor does not show that it is multiplied in TF32."""

    def renamed(shares: dict[str, int] | None) -> dict[str, int]:
        rest = Counter(shares)
        return dict(Counter({name: rest.pop("fp32", 0)}) + rest)

    return replace(counted, by_dtype=renamed(counted.by_dtype), hardware_by_dtype=renamed(counted.hardware_by_dtype))
