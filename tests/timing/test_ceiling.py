from runner.devices.cpu import Cpu
from runner.timing.ceiling import Ceilings


def test_processes_that_share_a_folder_measure_a_ceiling_once(tmp_path):
    measured = Ceilings(Cpu(), tmp_path).get("fp32")
    assert 1e8 < measured.flops < 1e14
    assert Ceilings(Cpu(), tmp_path).get("fp32") == measured
    assert Ceilings(Cpu(), tmp_path).get("int32") is None
