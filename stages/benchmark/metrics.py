"""The names of the metrics, and which of them a case gets."""

from collections.abc import Iterable

from runner.errors import require_choice

METRICS = ("latency", "latency_base", "speedup", "tflops", "gbps", "mfu", "tokens_per_second", "peak_memory", "energy")
NEED_BASELINE = {"latency_base", "speedup"}
OTHER_SPELLINGS = {
    "baseline": "latency_base",
    "baseline_latency": "latency_base",
    "speed_up": "speedup",
    "gbps_base": "gbps",
    "utilization": "mfu",
    "tokens": "tokens_per_second",
}


def metric_name(typed: str) -> str:
    name = typed.strip().lower().replace("-", "_")
    name = OTHER_SPELLINGS.get(name, name)
    require_choice("metric", name, METRICS)
    return name


def choose_metrics(wanted: Iterable[str], baseline: bool | None) -> list[str]:
    """Latency is always among them, since the rest are derived from it or measured beside it."""
    chosen = {"latency", *wanted}
    if baseline is False:
        chosen -= NEED_BASELINE
    elif baseline or "speedup" in chosen:
        chosen |= NEED_BASELINE
    return [name for name in METRICS if name in chosen]
