"""The figures of a case that tables show and sweeps rank by."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import geometric_mean

from runner import units
from runner.results.result import CaseResult, Latency


@dataclass(frozen=True)
class Measure:
    title: str
    of: Callable[[CaseResult], float | None]
    unit: units.Unit
    higher_is_better: bool = True

    def mean(self, cases: Iterable[CaseResult]) -> float | None:
        """The geometric mean over the cases that have the figure."""
        values = [value for case in cases if (value := self.of(case))]
        return geometric_mean(values) if len(values) > 1 else next(iter(values), None)


def _median(latency: Latency | None) -> float | None:
    return latency.median if latency else None


def _p99(latency: Latency | None) -> float | None:
    return latency.p99 if latency else None


TOKEN_RATE = Measure("tokens/s", lambda case: case.tokens_per_second, units.count)
FLOP_RATE = Measure("FLOP/s", lambda case: case.flops_per_second, units.flop_rate)
STEP_TIME = Measure("step time", lambda case: case.step_seconds, units.seconds, higher_is_better=False)
MFU = Measure("MFU", lambda case: case.mfu, units.percent)
BANDWIDTH_USE = Measure("bandwidth use", lambda case: case.bandwidth_use, units.percent)
FIRST_TOKEN = replace(STEP_TIME, title="first token", of=lambda case: _median(case.time_to_first_token))
NEXT_TOKEN = replace(STEP_TIME, title="between tokens", of=lambda case: _median(case.time_between_tokens))
NEXT_TOKEN_P99 = replace(STEP_TIME, title="p99 between", of=lambda case: _p99(case.time_between_tokens))
OF_INFERENCE = (FIRST_TOKEN, NEXT_TOKEN, NEXT_TOKEN_P99, BANDWIDTH_USE)
SPEEDUP = Measure("speed-up", lambda case: case.speedup, units.times)
BOUND = replace(STEP_TIME, title="least step time", of=lambda case: case.bound.min_seconds if case.bound else None)
PREDICTED_TIME = replace(STEP_TIME, of=lambda case: case.prediction.seconds if case.prediction else None)
PREDICTED_RATE = replace(TOKEN_RATE, of=lambda case: case.prediction.tokens_per_second if case.prediction else None)
PREDICTED = (PREDICTED_RATE, PREDICTED_TIME)

# By the names that `benchmark.metrics` gives them.
METRICS = {
    "latency": replace(STEP_TIME, title="time"),
    "latency_base": replace(STEP_TIME, title="baseline", of=lambda case: case.baseline_step_seconds),
    "speedup": SPEEDUP,
    "tflops": FLOP_RATE,
    "gbps": Measure("bytes/s", lambda case: case.bytes_per_second, units.byte_rate),
    "mfu": MFU,
    "tokens_per_second": TOKEN_RATE,
    "peak_memory": Measure("peak memory", lambda case: case.peak_memory, units.size, higher_is_better=False),
    "energy": Measure("energy", lambda case: case.energy, units.joules, higher_is_better=False),
}
