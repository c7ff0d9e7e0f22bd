"""A suite's cases compile side by side."""

import json
import subprocess
import sys

from runner.stages.compile.ahead import COLD_CASES_TO_SEE

SHAPES = [[1, 8 * rows, 16, 32] for rows in range(1, 7)]
# In a new process, since what other tests have imported is part of the cache's key.
TWO_RUNS = """
import os, sys
from runner import api
from runner.stages.compile import ahead

ahead.SECONDS_TO_START, ahead.CASES_SURE_TO_PAY, os.sched_getaffinity = 0, 0, lambda _: {0, 1}
for folder in ("cold", "warm"):
    api.run(sys.argv[1:], folder)
"""


def test_other_processes_fill_the_cache_for_the_cases_that_are_left(tmp_path):
    suite = ["device=cpu", "workload=operators", "workload.ops=mm", f"workload.shapes={SHAPES}", "dtype=fp32"]
    settings = [*suite, "workload.step=backward", "pipeline=[workload,compile]", f"compile.cache_dir={tmp_path}"]
    subprocess.run([sys.executable, "-c", TWO_RUNS, *settings], cwd=tmp_path, check=True)
    cold, warm = (json.loads((tmp_path / folder / "result.json").read_text()) for folder in ("cold", "warm"))

    assert (cold["status"], cold["teardown"]["leaks"]) == ("ok", [])
    seen = 1 + COLD_CASES_TO_SEE
    facts = cold["stages"][1]["facts"]["compiled_ahead"]
    assert (facts["cases"], facts["processes"]) == (len(SHAPES) - seen, 2)
    missed = [case["compile"]["cache_misses"] > 0 for case in cold["cases"]]
    assert missed == [True] * seen + [False] * (len(SHAPES) - seen)
    assert all(case["compile"]["compiled"] for case in cold["cases"])
    assert "compiled_ahead" not in warm["stages"][1]["facts"]
