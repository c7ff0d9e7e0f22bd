"""The roofline bound: a step time that no run on a chip can beat, however it is fused."""

from typing import Any

from runner.analysis.peaks import at_peak
from runner.results.fields import field

MOST_OPERATORS_NAMED = 5
# What stays in the cache from one step to the next saves a read and a write.
CACHE_PASSES = 2


def roofline(case: dict[str, Any], soc: dict[str, Any], chips: int) -> dict[str, Any] | None:
    """None where a figure that it needs is not known. FLOPs are summed over the chips; bytes are each chip's."""
    flops = case["flops"]
    ideal = at_peak(flops["by_dtype"], soc)
    if flops["model"] and not ideal:
        return None
    compute = ideal.seconds / chips if ideal else 0.0
    bandwidth, unavoidable = field(soc, "bandwidth", "value"), flops.get("unavoidable_bytes")
    memory = None
    # With several chips the bytes of each depend on the sharding, which the count does not see.
    if bandwidth and unavoidable is not None and chips == 1:
        memory = max(unavoidable - CACHE_PASSES * (field(soc, "l2_cache", "value") or 0), 0) / bandwidth
    least = max(compute, memory or 0.0)
    if not least:
        return None
    limit = "compute" if least == compute else "memory"
    return {
        "soc": soc["name"],
        "min_seconds": least,
        "max_mfu": compute / least,
        "limit": limit,
        "compute_seconds": compute,
        "memory_seconds": memory,
        "peak_flops": ideal.peak if ideal else None,
        "operators": _largest(
            flops.get("by_operator") or {}, "flops" if limit == "compute" else "unavoidable_bytes", least
        ),
    }


def _largest(operators: dict[str, dict[str, int]], key: str, seconds: float) -> list[dict[str, Any]]:
    amounts = {name: operator[key] for name, operator in operators.items() if operator.get(key)}
    total = sum(amounts.values())
    largest = sorted(amounts, key=amounts.__getitem__, reverse=True)[:MOST_OPERATORS_NAMED]
    return [
        {"name": name, "seconds": seconds * amounts[name] / total, "share": amounts[name] / total} for name in largest
    ]
