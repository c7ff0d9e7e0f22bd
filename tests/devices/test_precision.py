import pytest
import torch

from runner.devices.precision import precision_restored, precision_switches, set_matmul_precision, uses_tf32

# Which of a GPU and a CPU each switch reaches, by torch's notes on numerical accuracy.
SWITCHES = {
    "torch.set_float32_matmul_precision('high')": (True, True),
    "torch.set_float32_matmul_precision('medium')": (True, True),
    "torch.backends.cuda.matmul.allow_tf32 = True": (True, False),
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'": (True, False),
    "torch.backends.mkldnn.matmul.fp32_precision = 'tf32'": (False, True),
    "torch.backends.fp32_precision = 'tf32'": (True, True),
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'": (False, False),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_old_and_new_switches_are_read_and_restored(switch):
    untouched = precision_switches()
    with precision_restored():
        set_matmul_precision("highest")
        exec(switch)
        assert (uses_tf32("cuda:0"), uses_tf32("cpu")) == SWITCHES[switch]
        switched = precision_switches()
        with precision_restored():
            set_matmul_precision("high")
            assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
        assert precision_switches() == switched
    assert precision_switches() == untouched
    assert torch.get_float32_matmul_precision() == "highest" and torch.backends.cudnn.allow_tf32
