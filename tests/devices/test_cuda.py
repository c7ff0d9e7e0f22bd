import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from runner.devices.cuda import Cuda
from runner.errors import RunError


@pytest.mark.parametrize(("has_call", "expected"), [(True, {"throttling": ["power cap"]}), (False, {})])
def test_throttling_comes_from_the_event_reasons_where_the_bindings_have_them(has_call, expected):
    calls = {"nvmlDeviceGetCurrentClocksEventReasons": lambda card: 0x05} if has_call else {}
    card = Cuda()
    card._nvml = (SimpleNamespace(NVMLError=OSError, **calls), None)
    assert card.telemetry() == expected


@pytest.mark.cuda
def test_counting_leaves_the_process_fit_to_fork():
    code = (
        "import ctypes; from runner.devices.cuda import Cuda\n"
        "assert Cuda.count() and Cuda.can_fork()\n"
        "ctypes.CDLL('libcuda.so.1').cuInit(0)\n"
        "assert not Cuda.can_fork()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.cuda
def test_work_that_cannot_be_captured_leaves_the_device_usable():
    x = torch.zeros(4, device="cuda")
    with pytest.raises(RunError, match="cannot be captured"):
        Cuda().capture_graph(x.nonzero)
    assert torch.randn(4, device="cuda").isfinite().all()
    replay = Cuda().capture_graph(lambda: x.add_(1))
    before = x[0].item()
    replay()
    assert x[0].item() == before + 1


@pytest.mark.cuda
def test_telemetry_and_ranges():
    pytest.importorskip("pynvml")
    with Cuda().profiler_range("12-{not a format}"):
        told = Cuda().telemetry()
    assert 1e8 < told["clock_hz"] < 5e9 and 5 < told["power_watts"] < 2000 and told["energy_joules"] > 0
