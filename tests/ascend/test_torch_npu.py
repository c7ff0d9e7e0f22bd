"""Runs the checks of inner/ on the real torch_npu."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.ascend.stand_in import environment

CHECKS = sorted(Path(__file__).with_name("inner").glob("check_*.py"))


@pytest.mark.parametrize("checks", CHECKS, ids=lambda path: path.stem)
def test_on_stand_in_cann(checks, tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qs",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path / 'inner'}",
        checks,
    ]
    env = environment(log=tmp_path / "calls.tsv")
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=900)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]
