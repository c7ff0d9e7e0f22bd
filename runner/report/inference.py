"""The figures of prefill, decode and generate steps."""

from collections.abc import Iterator

from runner import units
from runner.report.blocks import Figure
from runner.results.result import CaseResult, Latency

PATHS = {
    "plain": "transformers' growing cache",
    "static_cache": "transformers' static cache",
    "triton": "our loop, with Triton kernels",
    "torch_npu": "our loop, with torch_npu's operators",
    "torch": "our loop, with torch's operators",
}


def latency_figures(case: CaseResult) -> Iterator[Figure]:
    for label, latency in (
        ("time to first token", case.time_to_first_token),
        ("time between tokens", case.time_between_tokens),
    ):
        if latency:
            tail = f"p90 {units.seconds(latency.p90)}, p99 {units.seconds(latency.p99)}"
            yield Figure(label, units.seconds(latency.median), tail + (_use(latency) if case.token_times else ""))


def _use(latency: Latency) -> str:
    """Of whichever of the two is nearer its limit."""
    share, name = max((latency.mfu or 0, "MFU"), (latency.bandwidth_use or 0, "bandwidth use"))
    return f"; {name} {units.percent(share)}" if share else ""


def path_figures(case: CaseResult) -> Iterator[Figure]:
    if how := case.decoding:
        yield Figure("path", how.path, PATHS.get(how.path, "") + ", one device graph a token" * how.has_graph)
    if (weights := case.quantisation) and weights.bits:
        counted = "" if weights.format == weights.timed_as else f", counted as {weights.format}"
        yield Figure("weights", weights.timed_as, f"{weights.converted:,} matrices{counted} at {weights.bits:.3g} bits")
