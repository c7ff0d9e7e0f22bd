"""Runs the checks in on_device/. Triton picks its interpreter when it is imported, so they need their own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ON_DEVICE = Path(__file__).with_name("on_device")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_kernels_give_the_models_logits(device):
    variables = {"KERNEL_DEVICE": device, "TRITON_INTERPRET": str(int(device == "cpu"))}
    # On a GPU the time goes into compiling.
    workers = "0" if device == "cpu" else "3"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", workers, *sorted(ON_DEVICE.glob("check_*"))]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


def test_the_kernels_compile_for_hopper_and_fit_shared_memory():
    done = subprocess.run([sys.executable, ON_DEVICE / "compile_for_hopper.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert {"integer_matvec_kernel", "matmul_kernel", "attend_kernel"} <= set(done.stdout.split())
