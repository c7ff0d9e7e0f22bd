"""Runs the checks in on_device/. Triton picks its interpreter when it is imported, so they need their own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = sorted(Path(__file__).with_name("on_device").glob("check_*.py"))


def run_checks(checks, device):
    variables = {"KERNEL_DEVICE": device, "TRITON_INTERPRET": str(int(device == "cpu"))}
    # On a chip the time goes into compiling.
    workers = "0" if device == "cpu" else "8"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--disable-warnings",
        "-n",
        workers,
        "--show-capture=no",
        "--tb=short",
        *checks,
    ]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("npu", marks=pytest.mark.npu)]
)
def test_kernels_and_fused_models_are_right(device):
    run_checks(CHECKS, device)


def test_the_hopper_kernels_compile_and_fit_shared_memory():
    script = Path(__file__).with_name("on_device") / "compile_for_hopper.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert done.stdout.split() == ["fits"] * 11, done.stderr[-4000:]
