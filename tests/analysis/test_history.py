"""Where a benchmark changed over commits."""

import numpy as np
import pytest

from runner.analysis.change_points import Level, change_points
from runner.analysis.history import histories
from runner.analysis.significance import Estimate, Rule
from runner.results.reader import open_stored
from tests.results.samples import case, five, timing, write_history, write_run


def changes(folder):
    with open_stored(folder) as stored:
        return {
            history.name: [(new.name[:2], history.in_words(change)) for _, new, change in history.changes]
            for history in histories(stored)
        }


def places(logs):
    return list(change_points([Level(Estimate(value, 0.05, 1), {}) for value in logs], Rule(), len(logs) - 1))


@pytest.mark.parametrize("commits", [8, 30])
@pytest.mark.parametrize("noise", [0.01, 0.1])
def test_a_steady_history_is_marked_at_most_5_times_in_100(commits, noise):
    chance = np.random.default_rng(0)
    assert np.mean([bool(places(chance.normal(0, noise, commits))) for _ in range(300)]) <= 0.05


def test_a_tenth_is_found_at_its_commit_with_one_process_each():
    chance, step = np.random.default_rng(0), np.log(1.1) * (np.arange(30) >= 12)
    assert np.mean([places(chance.normal(0, 0.02, 30) + step) == [12] for _ in range(200)]) >= 0.9


@pytest.mark.parametrize(("slow", "marked"), [([7], [7, 8]), ([19], [19]), (range(5, 12), [5, 12])])
def test_a_regression_that_was_reverted_or_has_just_come(slow, marked):
    logs = np.random.default_rng(0).normal(0, 0.01, 20)
    logs[list(slow)] += 0.2
    assert places(logs) == marked


def test_a_smaller_batch_is_no_gain(tmp_path):
    def sized(seconds, batch, **facts):
        return case(seconds=five(seconds), work={"batch": batch}, **facts)

    write_history(tmp_path / "a", sized(1, 4, tokens=400), sized(0.5, 2, tokens=200), sized(0.5, 1, tokens=100))
    assert changes(tmp_path / "a") == {"model": [("03", "0.50x the tokens/s")]}
    assert changes(write_history(tmp_path / "b", sized(1, 4), sized(0.5, 2))) == {"model": []}


@pytest.mark.parametrize("commits", [2, 10])
def test_a_machine_that_slowed_down_is_not_marked(tmp_path, commits):
    times = [1] * (commits // 2) + [1.2] * (commits // 2)
    write_history(tmp_path, *(case(seconds=five(time) | {"gauge": {"compute": time}}) for time in times), kind="cpu")
    assert changes(tmp_path) == {"model": []}


def test_other_settings_and_devices_are_other_benchmarks(tmp_path):
    write_history(tmp_path / "a", case(seconds=five(1)), case(seconds=five(1)), overrides=["dtype=bf16"])
    write_history(tmp_path / "b", case(seconds=five(2)), case(seconds=five(4)), overrides=["dtype=fp32", "repeats=5"])
    other = {"device": {"name": "Chip Two"}, "git": {"commit": "03" * 20}, "overrides": ["dtype=bf16"]}
    write_run(tmp_path / "c", case(seconds=five(9)), **other)
    assert changes(tmp_path) == {"model dtype=fp32": [("02", "2.00x the time")], "model dtype=bf16": []}


def test_a_script_with_other_arguments_is_another_benchmark(tmp_path):
    for flag, time in (("--eager", 2), ("--compile", 1)):
        config = {"workload": {"command": ["train.py", flag]}}
        write_history(tmp_path / flag, case(seconds=five(2)), case(seconds=five(time)), config=config)
    assert changes(tmp_path) == {"train.py --compile": [("02", "0.50x the time")], "train.py --eager": []}


def test_runs_of_one_commit_count_together_and_edits_apart(tmp_path):
    """One process a side could not show a tenth. These results have no commit dates, as those of version 0.1.0."""
    runs = [("bb", False, 1), ("bb", False, 1.002), ("aa", False, 1.1), ("aa", False, 1.102), ("aa", True, 3)]
    for hour, (commit, dirty, seconds) in enumerate(runs):
        known = {"git": {"commit": commit, "dirty": dirty}, "started": f"2026-01-01T0{hour}:00:00+00:00"}
        write_run(tmp_path / str(9 - hour), case(seconds=timing(seconds)), **known)
    assert changes(tmp_path) == {"model": [("aa", "1.10x the time"), ("aa", "2.72x the time")]}


def test_one_commit_has_no_history(tmp_path):
    for name in "ab":
        write_run(tmp_path / name, case(seconds=five(1)), git={"commit": "aa", "dirty": name == "a"})
    assert changes(tmp_path) == {}
