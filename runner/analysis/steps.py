"""The speed of a job over its steps."""

from dataclasses import dataclass
from itertools import pairwise

from runner.analysis.measures import FLOP_RATE, MFU, STEP_TIME, Measure
from runner.results.records import Step
from runner.results.result import CaseResult


@dataclass(frozen=True)
class Stretch:
    """One step, or several neighbours."""

    first: int
    last: int
    value: float
    """As for the whole job: the sum of FLOPs over the sum of times."""
    worst: float
    """Of its slowest step."""
    estimated: bool


def step_measure(case: CaseResult) -> Measure:
    is_counted = case.model_flops and case.rated_seconds and all(step.flops is not None for step in case.steps)
    return next((measure for measure in (MFU, FLOP_RATE) if is_counted and measure.of(case)), STEP_TIME)


def stretches(case: CaseResult, measure: Measure, most: int) -> list[Stretch]:
    steps = [step for step in case.steps if step.seconds]
    # The record may hold a thinned share of the steps.
    in_all = max((case.seconds and case.seconds.count) or 0, len(steps))
    numbers = [step.number or 1 + place * in_all // len(steps) for place, step in enumerate(steps)]

    def value(part: list[Step]) -> float:
        seconds = sum(step.seconds for step in part)
        if measure is STEP_TIME:
            return seconds / len(part)
        # Every step has the mix of dtypes, and so the peak, of the mean step.
        for_each_flop_rate = (measure.of(case) or 0) * (case.rated_seconds or 0) / (case.model_flops or 1)
        return for_each_flop_rate * sum(step.flops or 0 for step in part) / seconds

    count, worst = min(most, len(steps)), min if measure.higher_is_better else max
    return [
        Stretch(
            numbers[start],
            numbers[end - 1],
            value(steps[start:end]),
            worst(value([step]) for step in steps[start:end]),
            measure is not STEP_TIME and any(step.estimated for step in steps[start:end]),
        )
        for start, end in pairwise(place * len(steps) // (count or 1) for place in range(count + 1))
    ]
