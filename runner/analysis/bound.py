"""The roofline bound: a step time that no run on a chip can beat, however it is fused."""

from runner.analysis.peaks import at_peak
from runner.results.presets import Preset
from runner.results.records import Count
from runner.results.result import Bound, OperatorShare

MOST_OPERATORS_NAMED = 5
# What stays in the cache from one step to the next saves a read and a write.
CACHE_PASSES = 2


def roofline(count: Count, preset: Preset, chips: int, is_sharded: bool = False) -> Bound | None:
    """None where a figure that it needs is not known. FLOPs are summed over the chips; bytes are each chip's."""
    ideal = at_peak(count.by_dtype, preset)
    if count.model and not ideal:
        return None
    compute = ideal.seconds / chips if ideal else 0.0
    memory = None
    # With several chips the bytes of each depend on the sharding, which the count does not see.
    if preset.bandwidth and count.unavoidable_bytes is not None and chips == 1 and not is_sharded:
        cached = CACHE_PASSES * preset.l2_cache.value if preset.l2_cache else 0
        memory = max(count.unavoidable_bytes - cached, 0) / preset.bandwidth.value
    least = max(compute, memory or 0.0)
    if not least:
        return None
    by_compute = least == compute
    amounts = {name: each.flops if by_compute else each.unavoidable_bytes for name, each in count.by_operator.items()}
    total = sum(amounts.values())
    largest = sorted(filter(amounts.get, amounts), key=amounts.__getitem__, reverse=True)[:MOST_OPERATORS_NAMED]
    return Bound(
        soc=preset.name,
        min_seconds=least,
        max_mfu=compute / least,
        limit="compute" if by_compute else "memory",
        compute_seconds=compute,
        memory_seconds=memory,
        peak_flops=ideal.peak if ideal else None,
        operators=[OperatorShare(name, amounts[name] / total, least * amounts[name] / total) for name in largest],
        memory_bytes=preset.memory.value if preset.memory else None,
    )
