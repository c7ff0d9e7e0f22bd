"""A suite's cases compile side by side."""

import os

from runner.stages.compile import ahead

SHAPES = [[1, 8 * rows, 16, 32] for rows in range(1, 9)]


def test_other_processes_fill_the_cache_for_the_cases_that_are_left(run_here, tmp_path, monkeypatch):
    monkeypatch.setattr(ahead, "SECONDS_TO_START", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    suite = ["workload=operators", "workload.ops=mm", f"workload.shapes={SHAPES}", "dtype=fp32"]
    settings = [*suite, "workload.step=backward", "pipeline=[workload,compile]", f"compile.cache_dir={tmp_path}"]

    cold = run_here(*settings)
    assert (cold.exit_status, cold.result["teardown"]["leaks"]) == (0, [])
    seen = 1 + ahead.COLD_CASES_TO_SEE
    facts = cold.facts("compile")["compiled_ahead"]
    assert (facts["cases"], facts["processes"]) == (len(SHAPES) - seen, 2)
    missed = [case["compile"]["cache_misses"] > 0 for case in cold.result["cases"]]
    assert missed == [True] * seen + [False] * (len(SHAPES) - seen)
    assert all(case["compile"]["compiled"] for case in cold.result["cases"])

    assert "compiled_ahead" not in run_here(*settings).facts("compile")
