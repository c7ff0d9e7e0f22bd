import os
import sys

from runner.config.composer import Composer
from runner.devices import npu_smi
from runner.devices.npu import Npu

NPU_SMI = """#!/bin/sh
case "$*" in
"info -m") echo "
    NPU ID    Chip ID    Chip Logic ID    Chip Name
    7         0          14               Ascend910
    7         1          15               Ascend910
    7         2          -                Mcu" ;;
"info -t common -i 7") for rated in 1500 1650; do echo "
    Aicore Freq(MHZ)       : $rated
    Aicore curFreq(MHZ)    : 800"; done ;;
esac
"""


def test_without_torch_npu_there_is_no_npu(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert Npu.count() == 0


def test_the_rated_clock_is_that_of_the_right_die(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.defpath}")
    (tmp_path / "npu-smi").write_text(NPU_SMI)
    (tmp_path / "npu-smi").chmod(0o755)
    assert [npu_smi.rated_clock(chip) for chip in (14, 15, 0)] == [1500e6, 1650e6, None]
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    assert npu_smi.rated_clock(14) is None


def test_a_reported_clock_moves_only_the_peaks_that_follow_from_the_clock():
    (listed,) = (soc for soc in Composer().presets if soc.name == "910B4")
    assert npu_smi.at_clock(listed, 1500e6) == npu_smi.at_clock(listed, None) == listed
    faster = npu_smi.at_clock(listed, 1650e6)
    assert (faster.peak["bf16"].value, faster.peak["fp32"]) == (20 * 1650e6 * 8192, listed.peak["fp32"])
    assert "1650 MHz" in faster.peak["bf16"].source
