"""Runs the checks in on_device/. Triton picks its interpreter when it is imported, so they need their own process."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.optimize.fused.test_kernels import run_checks

ON_DEVICE = Path(__file__).with_name("on_device")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_kernels_give_the_models_logits(device):
    run_checks(sorted(ON_DEVICE.glob("check_*.py")), device)


def test_the_kernels_compile_for_hopper_and_fit_shared_memory():
    done = subprocess.run([sys.executable, ON_DEVICE / "compile_for_hopper.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert {"integer_matvec_kernel", "matmul_kernel", "attend_kernel"} <= set(done.stdout.split())
