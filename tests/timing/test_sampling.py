import itertools
import random
from statistics import median

import pytest

from runner.devices.base import Budget
from runner.results.records import Warmup
from runner.timing.sampling import Sampler, median_interval


class FakeWork:
    """Steps that take the given times, on a clock that only they move."""

    def __init__(self, *steps):
        self.steps, self.time, self.rounds = [iter(step) for step in steps], 0.0, 0

    def take(self, count):
        series = [list(itertools.islice(step, count)) for step in self.steps]
        self.time += sum(map(sum, series))
        self.rounds += count
        return series

    def sampler(self, budget, **settings):
        return Sampler(budget, now=lambda: self.time, **settings)


def noisy(seconds, spread, seed=0):
    generator = random.Random(seed)
    return (seconds * generator.lognormvariate(0, spread) for _ in itertools.count())


# From the binomial distribution with p = 1/2: the largest k with P(X < k) <= 0.025.
@pytest.mark.parametrize(("count", "ranks"), [(6, (1, 6)), (10, (2, 9)), (20, (6, 15)), (100, (40, 61))])
def test_the_interval_is_between_the_order_statistics_of_the_sign_test(count, ranks):
    assert median_interval(range(count, 0, -1)) == list(ranks)


def test_five_samples_have_no_interval():
    assert median_interval([1, 2, 3, 4, 5]) is None


def test_the_interval_holds_the_true_median_95_times_in_100():
    intervals = (median_interval(list(itertools.islice(noisy(1, 0.5, seed), 40))) for seed in range(2000))
    assert 0.94 <= sum(low <= 1 <= high for low, high in intervals) / 2000 <= 0.98


@pytest.mark.parametrize("seed", range(20))
def test_sampling_goes_on_until_every_step_is_precise(seed):
    work = FakeWork(noisy(1e-3, 0.001, seed), noisy(2e-3, 0.05, seed))
    (calm, wild), stopped = work.sampler(Budget(1, 100)).sample(work.take, 2)
    low, high = median_interval(wild)
    assert stopped == "precision"
    assert len(calm) == len(wild) == work.rounds > 6
    assert 0.99 * median(wild) <= low and high <= 1.01 * median(wild)


def test_calm_work_stops_at_the_first_batch():
    work = FakeWork(noisy(1e-3, 0.001))
    sampler = work.sampler(Budget(1, 100), warmup=1)
    sampler.warm_up(work.take, calls=0)
    assert sampler.sample(work.take, 1)[1] == "precision" and work.rounds == 1 + 20


def test_noisy_work_stops_at_the_budget():
    work = FakeWork(noisy(1e-2, 0.3))
    assert work.sampler(Budget(1, 2)).sample(work.take, 1)[1] == "budget"
    assert 1.6 <= work.time <= 2.2


@pytest.mark.parametrize(("spread", "least", "most"), [(0.2, 0.8, 1.1), (2.0, 3.2, 4.4)])
def test_overtime_goes_only_to_a_wide_interval(spread, least, most):
    work = FakeWork(noisy(5e-4, spread))
    assert work.sampler(Budget(1, 1, overtime=3)).sample(work.take, 1)[1] == "budget"
    assert least <= work.time <= most


def test_a_step_longer_than_the_budget_gets_three_samples():
    work = FakeWork(itertools.repeat(60))
    assert work.sampler(Budget(1, 2)).sample(work.take, 1) == ([[60, 60, 60]], "budget")


def test_fixed_counts_are_exact():
    work = FakeWork(noisy(1, 0.3))
    sampler = work.sampler(Budget(1, 1, sustain=1), warmup=7, iters=2345)
    assert sampler.warm_up(work.take, calls=1) == Warmup(7, "count")
    (samples,), stopped = sampler.sample(work.take, 1)
    assert (len(samples), stopped, work.rounds) == (2345, "count", 6 + 2345)


def test_warm_up_outlasts_a_slow_start():
    slow_start = [0.1 * 0.9**call + 0.01 for call in range(40)]
    work = FakeWork(itertools.chain(slow_start, itertools.repeat(0.01)))
    warmup = work.sampler(Budget(5, 1)).warm_up(work.take, calls=0)
    assert warmup.stopped == "steady" and warmup.calls == work.rounds > len(slow_start)


def test_warm_up_says_when_the_time_never_settled():
    work = FakeWork(0.01 * 1.05**call for call in itertools.count())
    assert work.sampler(Budget(5, 1)).warm_up(work.take, calls=0).stopped == "budget"


def test_steady_work_is_still_kept_up_until_the_clocks_have_settled():
    work = FakeWork(itertools.repeat(1e-3))
    sampler = work.sampler(Budget(5, 10, sustain=1))
    sampler.warm_up(work.take, calls=0)
    warmed = work.time
    sampler.sample(work.take, 1)
    assert 1 <= warmed < 1.3 and 0.8 <= work.time - warmed <= 1
