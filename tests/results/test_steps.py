import pytest

from runner.results.records import Step
from runner.results.steps import MOST_STEPS, thinned, timing_of
from tests.results import samples


def test_mfu_is_the_sum_of_flops_over_the_sum_of_times():
    steps = [Step(0.1, 5 * 10**13), Step(0.1, 5 * 10**13), Step(1.0, 2 * 10**14)]
    job = samples.case(seconds=timing_of(steps), steps=steps, flops=samples.count(), tokens=800)
    (case,) = samples.record(job).cases
    assert case.step_seconds == 0.1
    assert case.mfu == pytest.approx(3e14 / 1.2 / samples.PEAK)
    assert case.tokens_per_second == pytest.approx(3 * 800 / 1.2)
    assert sum(case.losses.values()) + 1e14 / samples.PEAK == pytest.approx(0.4)
    assert case.steps == steps


def test_thinning_is_even_and_leaves_the_figures_alone():
    assert thinned(range(10), 5) == [0, 2, 4, 6, 8]
    timing = timing_of([Step(100.0 if number % 5 == 1 else 1.0) for number in range(5 * MOST_STEPS)])
    assert (len(timing.samples), timing.count, timing.median, timing.mean) == (MOST_STEPS, 10_000, 1.0, 20.8)
