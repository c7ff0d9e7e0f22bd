import json
import os
import subprocess
import sys

import pytest
import yaml

CONFTEST = """
import os
from runner.devices.cpu import Cpu

def pytest_addoption(parser):
    for name in ("--mode", "--level", "--warmup", "--iter", "--record", "--query", "--parallel"):
        parser.addoption(name)

if os.environ.get("TWO_DEVICES"):
    Cpu.count = classmethod(lambda cls: 2)
"""
TESTS = """
import os
import pytest

def rectify(x):
    open(f"ran_in_{os.getpid()}", "w").close()
    return x.clamp_min(0)

@pytest.mark.relu(recommended_shapes=[(8, 8), 16, (2, 3)], shape_desc="rows, columns")
def test_right(mfu_bench):
    cases = mfu_bench("relu", rectify)
    assert [case["work"]["shape"] for case in cases] == [[8, 8], [16], [2, 3]]
    assert all(case["speedup"] > 0 and len(case["seconds"]["samples"]) == 3 for case in cases)

class TestMore:
    @pytest.mark.parametrize("size", [4])
    def test_wrong(self, mfu_bench, size):
        mfu_bench("abs", rectify, shapes=[(size, size)])

def test_of_the_projects_own():
    open("own_test_ran", "a").write("x")
"""
QUICK = ("--mfu-device=cpu", "--mfu-warmup=1", "--mfu-iter=3", "--mfu-dtypes=float32", "--mfu-mode=operator")


@pytest.fixture
def run_pytest(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_kernels.py").write_text(TESTS)

    def run(*args, **env):
        command = [sys.executable, "-m", "pytest", "-p", "runner.pytest_plugin", "--mode=theirs", *args]
        env = {**os.environ, "COLUMNS": "160", **env}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("devices", [1, 2])
def test_the_fixture_checks_times_and_records(run_pytest, tmp_path, devices):
    settings = ["--mfu-record=log", "--mfu-output=out", f"--mfu-parallel={devices}", "--mfu-metrics=speedup"]
    done = run_pytest(*QUICK, *settings, TWO_DEVICES="1")
    assert "1 failed, 2 passed" in done.stdout, done.stdout + done.stderr
    assert "abs fp32 4x4: Wrong result" in done.stdout and "relu fp32 2x3" in done.stdout
    assert len(list(tmp_path.glob("ran_in_*"))) == devices and (tmp_path / "own_test_ran").read_text() == "x"
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["status"] == "failed" and (tmp_path / "out/report.html").exists()
    assert [case["name"] for case in result["cases"]] == [
        "abs fp32 4x4",
        "relu fp32 8x8",
        "relu fp32 16",
        "relu fp32 2x3",
    ]
    lines = (tmp_path / "out/record.log").read_text().splitlines()
    assert [len(json.loads(line.removeprefix("[INFO] "))["result"]) for line in lines] == [1, 3]


def test_query_prints_shapes_and_times_nothing(run_pytest, tmp_path):
    (tmp_path / "shapes.yaml").write_text("abs: {shapes: [[5, 7]]}")
    done = run_pytest("--mfu-query", "--mfu-shape-file=shapes.yaml")
    assert done.returncode == 0 and "3 skipped" in done.stdout
    assert all(text in done.stdout for text in ("rows, columns", "[8, 8]", "[16]", "[5, 7]"))
    assert not [*tmp_path.glob("ran_in_*"), *tmp_path.glob("own_test_ran"), *tmp_path.glob("outputs")]


def test_collect_marks(run_pytest, tmp_path):
    assert run_pytest("--mfu-collect-marks=marks.yaml").returncode == 0
    right, wrong, _ = yaml.safe_load((tmp_path / "marks.yaml").read_text())
    assert right == {"test_case": "test_right", "function": "test_right", "file": "test_kernels.py", "marks": ["relu"]}
    assert (wrong["class"], wrong["test_case"], wrong["marks"]) == ("TestMore", "test_wrong[4]", [])
    assert not (tmp_path / "own_test_ran").exists()


@pytest.mark.parametrize(("option", "message"), [("--mfu-parallel=2", "1 are here"), ("--mfu-dtypes=f32", "fp32")])
def test_bad_options(run_pytest, option, message):
    done = run_pytest("--mfu-device=cpu", option)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and message in done.stderr


def test_it_is_opt_in(request):
    assert not hasattr(request.config.option, "mfu_mode")


def test_a_rate_above_the_peak_fails_the_test(run_pytest, tmp_path):
    slow_chip = "Cpu.match = lambda *_: Preset('slow', 'cpu', peak={'fp32': Figure(1, 'made up')})"
    (tmp_path / "conftest.py").write_text(f"{CONFTEST}from runner.results.presets import Figure, Preset\n{slow_chip}")
    (tmp_path / "test_kernels.py").write_text(
        "import torch\ndef test_mm(mfu_bench):\n    mfu_bench('mm', torch.mm, shapes=[(1, 8, 8, 8)])"
    )
    done = run_pytest(*QUICK)
    assert "1 failed" in done.stdout.splitlines()[-1] and "above the peak" in done.stdout, done.stdout
