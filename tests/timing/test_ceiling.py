import time

from runner.devices.cpu import Cpu
from runner.timing.ceiling import Ceilings, measure_ceiling


def test_processes_that_share_a_folder_measure_a_ceiling_once(tmp_path):
    measured = Ceilings(Cpu(), tmp_path).get("fp32")
    assert 1e8 < measured.flops < 1e14
    assert Ceilings(Cpu(), tmp_path).get("fp32") == measured
    assert Ceilings(Cpu(), tmp_path).get("int32") is None


def test_the_wait_for_a_busy_accelerator_is_not_taken_for_a_long_matmul(monkeypatch):
    class Busy(Cpu):
        is_accelerator = True

        def synchronize(self):
            time.sleep(0.006)

    monkeypatch.setattr("runner.timing.ceiling.SIZES", (16, 32))
    assert measure_ceiling(Busy(), "fp32").size == 32
