"""Throughput against latency, over the batch sizes of a sweep of prefill, decode or generate steps."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from runner import units
from runner.analysis.latency import measured_latency, most_latency, predicted_latency
from runner.analysis.sweeps import changed_sources, of_earlier_versions
from runner.errors import is_too_large
from runner.results.reader import Stored, StoredRun
from runner.results.records import INFERENCE_STEPS
from runner.results.result import CaseResult

BATCH = "workload.batch"
MEASURED, PREDICTED = "measured", "predicted"


@dataclass(frozen=True)
class OperatingPoint:
    run: StoredRun
    batch: int
    latency: float
    """The median time between tokens, or of a prefill step to the first token."""
    tokens_per_second: float


@dataclass
class Curve:
    """The points that differ only in their batch."""

    label: str
    source: str
    chip: str
    points: list[OperatingPoint]
    """Those that fit, the smallest batch first."""
    too_large: int | None
    """The smallest batch that does not fit."""
    most_latency: float | None

    @property
    def best(self) -> OperatingPoint | None:
        """The largest batch that fits and meets the latency."""
        meeting = [each for each in self.points if not self.most_latency or each.latency <= self.most_latency]
        return meeting[-1] if meeting else None

    @property
    def limit(self) -> str:
        """What keeps the batch from growing past `best`."""
        larger = [each for each in self.points if not self.best or each.batch > self.best.batch]
        if larger:
            return f"batch {larger[0].batch:,} takes {units.seconds(larger[0].latency)}"
        return f"batch {self.too_large:,} does not fit" if self.too_large else "no larger batch was tried"


# The chip, and the latency and tokens/s where the case fits. None where the source says nothing of the case.
Reading = tuple[str, tuple[float, float] | None] | None


def curves_of(stored: Stored) -> list[Curve]:
    if BATCH not in stored.axes:
        return []
    unlike = {*changed_sources(stored.runs), *of_earlier_versions(stored)}
    runs = [run for run in stored.runs if run not in unlike]
    others = [axis for axis in stored.axes if axis != BATCH]
    # `soc` does not move what was measured.
    measured = _curves(runs, [axis for axis in others if axis.partition(".")[0] != "soc"], MEASURED, _measured)
    elsewhere = [run for run in runs if not (measured and run.record.soc.present)]
    return [*measured, *_curves(elsewhere, others, PREDICTED, _predicted)]


def _curves(
    runs: list[StoredRun], axes: list[str], source: str, read: Callable[[StoredRun, CaseResult], Reading]
) -> list[Curve]:
    groups: dict[tuple[str, str], dict[int, OperatingPoint | None]] = defaultdict(dict)
    limits = {}
    for run in runs:
        for case in run.record.cases:
            is_inference = case.work.get("step") in INFERENCE_STEPS and case.role != "stand_in"
            if is_inference and isinstance(batch := case.work.get("batch"), int) and (reading := read(run, case)):
                key = run.label_on(axes), reading[0]
                groups[key][batch] = reading[1] and OperatingPoint(run, batch, *reading[1])
                limits[key] = most_latency(run.record)
    curves = []
    for (label, chip), by_batch in groups.items():
        points = [point for batch in sorted(by_batch) if (point := by_batch[batch])]
        too_large = min((batch for batch, point in by_batch.items() if not point), default=None)
        curves.append(Curve(label, source, chip, points, too_large, limits[label, chip]))
    return curves


def _measured(run: StoredRun, case: CaseResult) -> Reading:
    latency, chip = measured_latency(case), run.record.device.label
    if latency and case.tokens_per_second and run.record.status == "ok":
        return chip, (latency, case.tokens_per_second)
    return (chip, None) if is_too_large(case.reason or "") else None


def _predicted(run: StoredRun, case: CaseResult) -> Reading:
    prediction, latency = case.prediction, predicted_latency(case)
    if not (prediction and latency and prediction.tokens_per_second):
        return None
    return prediction.label, None if prediction.fits is False else (latency, prediction.tokens_per_second)
