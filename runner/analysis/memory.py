"""What one chip must hold at the least. Activations are not counted, so a step is never known to fit."""

from runner.results.fields import Json, field


def memory_needed(case: Json, result: Json, room: float | None) -> Json:
    """The fields of a bound that are about memory. `room` is the chip's."""
    size = case.get("size") or {}
    if (whole := size.get("state_bytes")) is None:
        return {"state_bytes": None, "least_bytes": None, "memory_bytes": room, "fits": None}
    is_copied = field(result, "config", "distributed", "strategy") == "ddp"
    shards = 1 if is_copied else field(result, "device", "count") or 1
    state, weights = whole / shards, (size.get("parameter_bytes") or whole) / shards
    outputs = 0 if _may_fuse_loss(case, result) else size.get("output_bytes") or 0
    # Gradients are dropped before each step, so the outputs can take their place.
    gradients = min(weights, state - weights)
    least = state + max(outputs - gradients, 0) + (size.get("cache_bytes") or 0) + (size.get("input_bytes") or 0)
    ran_there = case.get("seconds") and case.get("role") == "measured" and field(result, "soc", "present")
    fits = False if room and least > room and not ran_there else None
    return {"state_bytes": state, "least_bytes": least, "memory_bytes": room, "fits": fits}


def _may_fuse_loss(case: Json, result: Json) -> bool:
    """Custom ops that were asked for, and that this device could not take, may spare the chip its logits."""
    is_asked = any(stage["name"] == "custom_ops" for stage in result.get("stages") or [])
    return is_asked and bool(field(result, "config", "custom_ops", "providers")) and not case.get("swaps")


def has_no_room_to_grow(case: Json, result: Json) -> bool:
    """Whether twice the batch is known not to fit: on the chip of the bound, or on the device that ran it."""
    size, bound = case.get("size") or {}, case.get("bound") or {}
    if bound.get("fits") is False or (field(case, "work", "step") == "decode" and "cache_bytes" not in size):
        return True
    doubled = {key: 2 * (size.get(key) or 0) for key in ("cache_bytes", "input_bytes", "output_bytes")}
    twice = memory_needed({**case, "size": size | doubled, "seconds": None}, result, bound.get("memory_bytes"))
    peak, room = case.get("peak_memory"), field(result, "presets", "detected", "memory", "value")
    return twice["fits"] is False or bool(peak and room and 2 * peak - (twice["state_bytes"] or 0) > room)


def correct_stored_bounds(result: Json) -> None:
    """Version 0.1.0 said `fits: true` from the weights alone, and gave the state of all chips as one chip's."""
    for case in result["cases"]:
        if (bound := case.get("bound")) and "least_bytes" not in bound:
            bound |= memory_needed(case, result, bound.get("memory_bytes"))
