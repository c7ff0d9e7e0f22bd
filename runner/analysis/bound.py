"""The roofline bound: a step time that no run on a chip can beat, however it is fused."""

from runner.analysis.peaks import at_peak
from runner.results.presets import Preset
from runner.results.records import Count, Pass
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
    if count.passes:
        # A request's passes run one after another, each against its own limit.
        bounds = [(_of_pass(each, preset, chips), each.times) for each in count.passes.values()]
        least = sum(bound.min_seconds * times for bound, times in bounds if bound)
        memory = memory and sum((bound.memory_seconds or 0) * times for bound, times in bounds if bound)
    if not least:
        return None
    by_compute = compute >= (memory or 0.0)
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


def _of_pass(work: Pass, preset: Preset, chips: int) -> Bound | None:
    count = Count(sum(work.by_dtype.values()), by_dtype=work.by_dtype, unavoidable_bytes=work.unavoidable_bytes)
    return roofline(count, preset, chips)
