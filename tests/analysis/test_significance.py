"""The verdicts on seeded synthetic runs, whose true ratio is known."""

import math
from statistics import median

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from runner.analysis.significance import (
    Rule,
    estimate,
    paired_change,
    paired_estimate,
    scatter,
    stray_limit,
    time_change,
)
from runner.errors import InputError
from runner.results.records import Repeat, Timing
from runner.results.store import as_json, decode
from tests.results.samples import five, timing

TRIALS = 2000


def compared(a, b, pairs=1, kind="accelerator", **rule):
    a, b = (decode(as_json(side), Timing) for side in (a, b))
    return time_change(*(estimate(side, kind, Rule(**rule), stray_limit(a, b)) for side in (a, b)), Rule(**rule), pairs)


def noisy(chance, processes, noise, factor=1.0, samples=1, disturbed=0):
    """Each process has a level of its own, and its samples scatter by 1% round that."""
    levels = factor * np.exp(chance.normal(0, noise, (processes, 1)))
    if disturbed:
        levels *= np.where(chance.random(levels.shape) < disturbed, chance.uniform(1.1, 2, levels.shape), 1)
    times = levels * np.exp(chance.normal(0, 0.01, (processes, samples))) if samples > 1 else levels
    repeats = [{"median": median(row), "samples": list(row)} for row in times]
    return {"median": median(times.flat), "samples": list(times.flat), "repeats": repeats}


def share(verdicts, *wanted):
    return np.mean([verdict in wanted for verdict in verdicts])


def trials(noise, factor=1.0, processes=(5, 5), count=TRIALS, **options):
    chance = np.random.default_rng(0)
    sides = ((noisy(chance, processes[0], noise), noisy(chance, processes[1], noise, factor)) for _ in range(count))
    return [compared(a, b, **options) for a, b in sides]


def test_the_interval_is_welchs():
    a, b = [1.00, 1.03, 0.98, 1.01], [1.10, 1.21, 1.08, 1.15, 1.12, 1.2]
    for pairs in (1, 20):
        expected = stats.ttest_ind(np.log(b), np.log(a), equal_var=False).confidence_interval(1 - 0.05 / pairs)
        ours = compared(timing(*a), timing(*b), pairs)
        assert (ours.low, ours.high) == pytest.approx(np.exp(expected))
    assert ours.ratio == pytest.approx(stats.gmean(b) / stats.gmean(a))


@pytest.mark.parametrize("noise", [0.005, 0.02, 0.05, 0.15])
def test_identical_configs_raise_at_most_five_false_alarms_in_a_hundred(noise):
    assert share((each.verdict for each in trials(noise)), "faster", "slower") <= 0.05


@pytest.mark.parametrize("noise", [0.005, 0.02, 0.035])
def test_a_slowdown_of_a_tenth_is_found_nine_times_in_ten(noise):
    assert share((each.verdict for each in trials(noise, 1.1, count=500)), "slower") >= 0.9


def test_disturbed_processes_neither_hide_a_change_nor_fake_one():
    chance = np.random.default_rng(3)

    def verdicts(factor):
        sides = ([noisy(chance, 5, 0.02, level, disturbed=0.07) for level in (1, factor)] for _ in range(1000))
        return [compared(a, b).verdict for a, b in sides]

    assert share(verdicts(1.1), "slower") >= 0.9
    assert share(verdicts(1), "faster", "slower") <= 0.05


def test_the_interval_covers_the_true_ratio():
    assert 0.94 <= np.mean([each.low <= 1.1 <= each.high for each in trials(0.03, 1.1)]) <= 0.975


def test_more_samples_do_not_buy_certainty():
    chance = np.random.default_rng(1)
    sides = [[noisy(chance, 5, 0.03, samples=100) for _ in "ab"] for _ in range(300)]
    assert np.mean([stats.ttest_ind(a["samples"], b["samples"]).pvalue < 0.05 for a, b in sides]) > 0.5
    assert share((compared(a, b).verdict for a, b in sides), "faster", "slower") <= 0.05


def test_many_cases_together_raise_no_more_alarms_than_one():
    """Of 200 suites of 40 unchanged cases, about 174 would hold an alarm without the correction."""
    alarms = np.array([each.verdict in ("faster", "slower") for each in trials(0.05, count=8000, pairs=40)])
    assert alarms.reshape(200, 40).any(axis=1).sum() <= stats.binom.ppf(0.95, 200, 0.05)


@pytest.mark.parametrize(("kind", "noise"), [("accelerator", 0.04), ("cpu", 0.08)])
@pytest.mark.parametrize("processes", [(1, 1), (1, 5)])
def test_one_process_claims_little(kind, noise, processes):
    verdicts = [each.verdict for each in trials(noise, processes=processes, kind=kind, count=1000)]
    assert share(verdicts, "faster", "slower") <= 0.05
    assert "same" not in verdicts


def test_one_process_still_shows_a_large_change():
    # With 5% of noise on each side, the margin is exp(1.96 * 0.05 * sqrt(2)) = 1.149.
    # The allowance for drift, 1.03 ** (1 / 3), makes it 1.160.
    verdicts = [compared(timing(1), timing(factor)).verdict for factor in (1.155, 1.165, 0.5)]
    assert verdicts == ["inconclusive", "slower", "faster"]
    assert compared(timing(1), timing(1.1), noise=0.01).verdict == "slower"


def test_a_process_with_wild_samples_widens_the_assumed_noise():
    wild = {"median": 1.3, "samples": [0.7, 0.9, 1.3, 1.9, 2.5]}
    assert compared(timing(1), timing(1.3)).verdict == "slower"
    assert compared(timing(1), wild).verdict == "inconclusive"


def test_a_sure_but_tiny_change_is_the_same():
    assert compared(five(1), five(1.015)).low > 1
    assert compared(five(1), five(1.015)).verdict == "same"
    assert compared(five(1), five(1.015), least_effect=0.01).verdict == "slower"


def test_a_coarse_timer_gives_no_interval_of_zero_width():
    change = compared(timing(1, 1), timing(1, 1))
    assert change.low < 1 < change.high


def test_scatter_estimates_the_deviation_despite_strays():
    samples = [*np.exp(np.random.default_rng(2).normal(0, 0.1, 4000)), 1000, 5000]
    assert scatter(samples) == pytest.approx(0.1, rel=0.05)


medians = st.lists(st.floats(1e-7, 1e3), min_size=1, max_size=6)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(medians, medians, st.integers(1, 10**6))
def test_swapping_the_sides_inverts_the_answer(a, b, pairs):
    forward, back = compared(timing(*a), timing(*b), pairs), compared(timing(*b), timing(*a), pairs)
    assert 0 < forward.low <= forward.ratio <= forward.high < math.inf
    assert (forward.ratio * back.ratio, forward.low * back.high) == pytest.approx((1, 1))
    assert back.verdict == {"faster": "slower", "slower": "faster"}.get(forward.verdict, forward.verdict)


@pytest.mark.parametrize("bad", [{"confidence": 95}, {"least_effect": -1}, {"noise": 0}, {"noise": math.nan}])
def test_a_senseless_rule_is_refused(bad):
    with pytest.raises(InputError, match="must be from"):
        Rule(**bad)


def in_turn(chance, factor, turns=30, processes=5):
    """The machine drifts by 3% a turn and 25% between repeats. A process adds 2%, and a sample 10%."""
    drift = np.cumsum(chance.normal(0, 0.03, (processes, 2 * turns)), axis=1) + chance.normal(0, 0.25, (processes, 1))
    sides = []
    for side, level in enumerate((1, factor)):
        own = chance.normal(0, 0.02, (processes, 1)) + chance.normal(0, 0.1, (processes, turns))
        rows = (level * np.exp(drift[:, side::2] + own)).tolist()
        sides.append(Timing(repeats=[Repeat(median(row), row, str(at), [1] * turns) for at, row in enumerate(rows)]))
    return sides


@pytest.mark.parametrize(
    ("factor", "verdicts", "least"), [(1, ("same", "inconclusive"), 0.95), (1.1, ("slower",), 0.9)]
)
def test_turns_cancel_a_drift_that_hides_the_change_from_separate_runs(factor, verdicts, least):
    chance = np.random.default_rng(0)
    pairs = [in_turn(chance, factor) for _ in range(400)]
    assert share((paired_change(paired_estimate(a, b), Rule(), 1).verdict for a, b in pairs), *verdicts) >= least
    assert share((compared(a, b).verdict for a, b in pairs[:100]), "slower") < 0.1


def test_the_paired_interval_is_students_and_needs_processes_that_met():
    a, b = [1.0, 1.5, 0.8, 1.2], [1.1, 1.7, 0.85, 1.33]
    sides = [Timing(repeats=[Repeat(each, [each], str(at), [1]) for at, each in enumerate(side)]) for side in (a, b)]
    ours, expected = paired_change(paired_estimate(*sides), Rule(), 1), stats.ttest_rel(np.log(b), np.log(a))
    assert (ours.low, ours.high) == pytest.approx(tuple(np.exp(expected.confidence_interval())))
    sides[1].repeats[0].meeting = sides[1].repeats[1].meeting = "another"
    assert paired_estimate(*sides) is None
