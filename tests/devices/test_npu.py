import os
import sys

import pytest

from runner.analysis.peaks import at_clock
from runner.config.composer import Composer
from runner.devices import npu_smi
from runner.devices.npu import Npu
from tests.conftest import ROOT

REAL_OUTPUTS = ROOT / "../shared/data/ascend/npu_smi"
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


@pytest.fixture
def answering(tmp_path, monkeypatch):
    """An npu-smi that prints the mapping, and the details of one card only."""

    def install(mapping, card, details):
        (tmp_path / "mapping").write_text(mapping)
        (tmp_path / "details").write_text(details)
        cases = f'"info -m") cat {tmp_path}/mapping;; "info -t common -i {card}") cat {tmp_path}/details;;'
        (tmp_path / "npu-smi").write_text(f'#!/bin/sh\ncase "$*" in {cases} esac\n')
        (tmp_path / "npu-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.defpath}")
    return install


@pytest.mark.skipif(not REAL_OUTPUTS.is_dir(), reason="needs ../shared/data")
@pytest.mark.parametrize(
    ("mapping", "details", "logical_id", "card", "megahertz"),
    [("310p", "310p", 5, 4, 1080), ("910", "910", 7, 7, 1000), ("910b4", "910", 1, 1, 1000)],
)
def test_real_outputs_give_the_rated_clock(answering, mapping, details, logical_id, card, megahertz):
    names = (f"{mapping}_info_m.txt", f"{details}_info_common.txt")
    listed, described = ((REAL_OUTPUTS / name).read_text() for name in names)
    answering(listed, card, described)
    assert (npu_smi.rated_clock(logical_id), npu_smi.rated_clock(8)) == (megahertz * 1e6, None)


@pytest.mark.parametrize(
    ("mapping", "clocks", "expected"),
    [
        # An A3, a 950, a chip that does not know its clock, and a driver that refuses.
        (
            "NPU ID  Chip ID  Chip Logic ID  Chip Phy-ID  Chip Name\n3 0 0 6 Ascend910\n3 1 1 7 Ascend910",
            "9 1800",
            1800e6,
        ),
        (
            "NPU ID  Slot ID  Chip ID  Chip Phy-ID  Chip Name\n2 40 0 2 Ascend950PR\n3 41 0 3 Ascend950PR",
            "1650",
            1650e6,
        ),
        ("NPU ID  Chip ID  Chip Logic ID  Chip Name\n3 0 1 Ascend 310P3\n3 1 2 Ascend 310P3", "NA 1080", None),
        ("dcmi module initialize failed. ret is -8005\n\n", "1800", None),
    ],
)
def test_each_generation_has_its_own_columns(answering, mapping, clocks, expected):
    answering(mapping, 3, "".join(f"\tAicore Freq(MHZ)   : {clock}\n" for clock in clocks.split()))
    assert npu_smi.rated_clock(1) == expected


def test_a_reported_clock_moves_only_the_peaks_that_follow_from_the_clock():
    (listed,) = (soc for soc in Composer().presets if soc.name == "910B4")
    listed.peak["int8"] = listed.nominal_peak["int8"]
    assert at_clock(listed, 1650e6, "npu-smi") == at_clock(listed, None, "npu-smi") == listed
    slower = at_clock(listed, 1500e6, "the profile")
    assert (slower.peak["bf16"].value, slower.peak["fp32"].value) == (20 * 1500e6 * 8192, 20 * 1500e6 * 2048)
    assert slower.peak["int8"] == listed.peak["int8"]
    assert "1500 MHz that the profile reports" in slower.peak["bf16"].source
