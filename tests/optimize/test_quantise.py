import copy

import pytest
import torch
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

from runner.formats import RUNNABLE
from runner.optimize import quantise
from runner.optimize.quantise import QuantisedWeight, convert, quantised
from runner.tensors import bytes_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def stored(name, weight):
    return QuantisedWeight.of(weight, RUNNABLE[name].for_rows(weight.shape[-1]))


@pytest.mark.parametrize(("name", "inputs", "group"), [("w8", 96, 96), ("w4", 256, 128), ("w4", 96, 32)])
def test_each_weight_is_within_half_a_step(name, inputs, group, monkeypatch):
    monkeypatch.setattr(quantise, "ELEMENTS_AT_ONCE", 1000)
    torch.manual_seed(0)
    weight = torch.randn(3, 16, inputs) * torch.rand(3, 16, 1)
    weight[0, 0] = 0
    groups = weight.view(3, 16, -1, group)
    step = groups.abs().amax(-1) / 127 if name == "w8" else (groups.amax(-1) - groups.amin(-1)) / 15
    error = (stored(name, weight).dequantise() - weight).view_as(groups).abs().amax(-1)
    assert (error <= 0.501 * step).all()


@pytest.mark.parametrize(("name", "bits"), [("w8", 8 + 16 / 256), ("w8a8", 8 + 16 / 256), ("w4", 4.25)])
def test_it_takes_the_bytes_that_it_is_counted_at(name, bits):
    assert bytes_of(stored(name, torch.randn(16, 256).bfloat16()).parameters()) == 16 * 256 * bits / 8
    assert RUNNABLE[name].for_rows(256).bits == bits


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "config"), [("w8", Int8WeightOnlyConfig), ("w8a8", Int8DynamicActivationInt8WeightConfig)]
)
def test_a_layer_gives_what_torchaos_own_does(device, name, config):
    torch.manual_seed(0)
    ours, x = torch.nn.Linear(256, 64, device=device), torch.randn(2, 3, 256, device=device)
    exact, theirs = ours(x), copy.deepcopy(ours)
    quantize_(theirs, config(set_inductor_config=False))
    convert(ours, "weight", RUNNABLE[name].for_rows(256))
    # torchao's scale is amax / 127.5, so the two round apart, and each is as far from the truth.
    assert 0.8 < (ours(x) - exact).norm() / (theirs(x) - exact).norm() < 1.2
    assert isinstance(ours, torch.nn.Linear) and quantised(ours).data.dtype == torch.int8


@pytest.mark.parametrize("name", RUNNABLE)
def test_merged_weights_give_the_outputs_of_all(name):
    parts, x = [stored(name, torch.randn(rows, 64)) for rows in (8, 16)], torch.randn(5, 64)
    torch.testing.assert_close(QuantisedWeight.cat(parts)(x), torch.cat([part(x) for part in parts], 1))
