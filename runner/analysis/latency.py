"""The time to the first token, and the time between tokens."""

from collections.abc import Sequence

from runner.analysis.peaks import at_peak
from runner.results.mappings import lookup
from runner.results.presets import Preset
from runner.results.records import INFERENCE_STEPS, Pass
from runner.results.result import CaseResult, Latency, Result


def add_latencies(case: CaseResult, preset: Preset | None) -> None:
    """Call it once the case has its MFU and its bandwidth use."""
    step, passes = case.work.get("step"), case.flops.passes if case.flops else {}
    if times := case.token_times:
        case.time_to_first_token = _of_pass(times.first, passes.get("prefill"), preset)
        case.time_between_tokens = _of_pass(times.between, passes.get("decode"), preset)
    elif step in ("prefill", "decode") and case.seconds and (latency := _percentiles(case.seconds.samples)):
        latency.median = case.seconds.median or latency.median
        latency.mfu, latency.bandwidth_use = case.mfu, case.bandwidth_use
        case.time_to_first_token, case.time_between_tokens = (latency, None) if step == "prefill" else (None, latency)


def measured_latency(case: CaseResult) -> float | None:
    """Of a token: the median time between tokens, or for a prefill step to the first."""
    latency = case.time_between_tokens or case.time_to_first_token
    return latency.median if latency else None


def predicted_latency(case: CaseResult) -> float | None:
    if not ((prediction := case.prediction) and prediction.seconds and case.work.get("step") in INFERENCE_STEPS):
        return None
    first, tokens = prediction.first_token_seconds, case.work.get("new_tokens")
    is_request = isinstance(tokens, int) and tokens > 1
    return (prediction.seconds - (first or 0)) / (tokens - 1) if tokens and is_request else prediction.seconds


def most_latency(result: Result) -> float | None:
    most = lookup(result.config, "sweep.max_latency")
    return most if isinstance(most, int | float) else None


def _percentiles(seconds: Sequence[float]) -> Latency | None:
    import numpy  # Here, since it is a third of what a command imports, and few runs have latencies.

    return Latency(*map(float, numpy.percentile(seconds, [50, 90, 99]))) if seconds else None


def _of_pass(seconds: Sequence[float], work: Pass | None, preset: Preset | None) -> Latency | None:
    latency = _percentiles(seconds)
    if not (latency and latency.median and work and preset):
        return latency
    ideal, bandwidth = at_peak(work.by_dtype, preset), preset.bandwidth
    least = (ideal and ideal.seconds, bandwidth and (work.unavoidable_bytes or 0) / bandwidth.value)
    # Past 1, the data came from a cache.
    latency.mfu, latency.bandwidth_use = (
        each / latency.median if each and each <= latency.median else None for each in least
    )
    return latency
