"""What one chip must hold at the least. Activations are not counted, so a step is never known to fit."""

from dataclasses import replace

from runner.results.mappings import lookup
from runner.results.records import INFERENCE_STEPS, Size
from runner.results.result import Bound, CaseResult, Result


def with_memory_needed(bound: Bound, case: CaseResult, result: Result) -> Bound:
    state, least = _needed(case, result)
    ran_there = case.seconds and case.role == "measured" and result.soc.present
    is_too_large = least and bound.memory_bytes and least > bound.memory_bytes and not ran_there
    return replace(bound, state_bytes=state, least_bytes=least, fits=False if is_too_large else None)


def _needed(case: CaseResult, result: Result, batches: int = 1) -> tuple[float, float] | tuple[None, None]:
    """One chip's state, and all that it holds at `batches` times the batch size."""
    size = case.size or Size()
    if size.state_bytes is None:
        return None, None
    shards = 1 if lookup(result.config, "distributed.strategy") == "ddp" else result.device.count
    shards, parts = (case.layout.state_shards, case.layout.sequence_parts) if case.layout else (shards, 1)
    state, weights = size.state_bytes / shards, (size.parameter_bytes or size.state_bytes) / shards
    outputs = 0 if _may_fuse_loss(case, result) else batches * (size.output_bytes or 0) / parts
    # Gradients are dropped before each step, so the outputs can take their place.
    gradients = min(weights, state - weights)
    return state, state + max(outputs - gradients, 0) + batches * ((size.cache_bytes or 0) + (size.input_bytes or 0))


def _may_fuse_loss(case: CaseResult, result: Result) -> bool:
    """Custom ops that were asked for, and that this device could not take, may spare the chip its logits."""
    is_asked = any(stage.name == "custom_ops" for stage in result.stages)
    return is_asked and bool(lookup(result.config, "custom_ops.providers")) and not case.swaps


def has_no_room_to_grow(case: CaseResult, result: Result) -> bool:
    """Whether twice the batch is known not to fit: on the chip of the bound, or on the device that ran it."""
    if case.does_not_fit or (case.work.get("step") in INFERENCE_STEPS and (case.size or Size()).cache_bytes is None):
        return True
    state, least = _needed(case, result, batches=2)
    if least and case.bound and case.bound.memory_bytes and least > case.bound.memory_bytes:
        return True
    room = result.presets.detected and result.presets.detected.memory
    return bool(case.peak_memory and room and 2 * case.peak_memory - (state or 0) > room.value)
