import json
import os
import subprocess
import sys

import psutil

from tests.isolation.test_workers import is_alive, wait_for
from tests.sample_code import LINEAR

SPY = ("device=cpu", "+spy._target_=tests.isolation.spy.Spy", "pipeline=[workload,spy]", *LINEAR)


def test_a_later_point_gets_a_server_that_imported_ahead_in_its_own_environment(run_command):
    outcome = run_command("-m", *SPY, "spy.variable=a,b", "seed=0,1")
    assert outcome.exit_status == 0, outcome.output
    results = sorted(outcome.folder.glob("*/result.json"))
    seen = [json.loads(path.read_text())["stages"][1]["facts"] for path in results]
    assert len({point["pid"] for point in seen}) == 4
    assert seen[1]["pid"] in seen[0]["spares"]
    assert seen[2]["pid"] not in seen[1]["spares"]


def test_a_single_run_starts_no_spare(run_command):
    assert run_command(*SPY).facts("spy")["spares"] == []


def test_a_stopped_spare_does_not_outlive_a_killed_command(tmp_path):
    settings = [*SPY, "repeats=2", f"spy.hang_in={tmp_path}/timing", f"hydra.run.dir={tmp_path}/run"]
    variables = {**os.environ, "MFU_RUNNER_LOCK_DIR": str(tmp_path)}
    command = subprocess.Popen([sys.executable, "-m", "runner", *settings], env=variables)
    wait_for(lambda: (tmp_path / "timing").exists() or command.poll() is not None)
    family = psutil.Process(command.pid).children(recursive=True)
    assert psutil.STATUS_STOPPED in [process.status() for process in family]
    command.kill()
    command.wait()
    wait_for(lambda: not any(map(is_alive, family)), seconds=10)
