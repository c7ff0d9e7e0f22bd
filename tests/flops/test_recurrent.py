import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from runner.stages.flops import count
from tests.flops.devices import backward_of, on_each_device, tensors


@on_each_device
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_forward(device, mode, kind, gates):
    layer, (x,) = kind(16, 16, device=device), tensors(device, (4, 1, 16))
    with mode():
        counted = count(lambda: layer(x))
    assert (counted.model, counted.uncounted) == (gates * 4096, [])


@on_each_device
def test_backward_leaves_out_the_gradients_of_the_input_and_the_first_state(device):
    layer, (x,) = nn.LSTM(16, 16, device=device), tensors(device, (4, 1, 16))
    one_matrix_once = 2 * 64 * 16
    assert count(backward_of(layer, x)).by_phase == {"forward": 16_384, "backward": 16_384 + 3 * one_matrix_once}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_packed_sequences_count_no_padding(device):
    layer = nn.GRU(4, 8, device=device)
    packed = nn.utils.rnn.pack_sequence(tensors(device, (5, 4), (2, 4)))
    assert count(lambda: layer(packed)).model == 2 * 7 * 3 * 8 * (4 + 8)


@on_each_device
def test_a_gradient_for_the_input_alone_leaves_out_those_of_the_weights(device):
    layer, (x,) = nn.LSTM(16, 16, device=device), tensors(device, (4, 1, 16), requires_grad=True)
    assert count(lambda: torch.autograd.grad(layer(x)[0].sum(), x)).by_phase["backward"] == (4 + 3) * 2 * 64 * 16


@on_each_device
def test_cells(device):
    cell, (x,) = nn.LSTMCell(4, 8, device=device), tensors(device, (2, 4))
    counted = count(lambda: cell(x))
    assert (counted.model, counted.uncounted) == (2 * 2 * 32 * 12, [])


def unrolled(layer, x, state):
    """The same dependencies as the layer, in plain products that torch's own counter gets right."""
    steps = list(x)
    for depth in range(layer.num_layers):
        directions = []
        for suffix in ["", "_reverse"][: 1 + layer.bidirectional]:
            weights = {name: getattr(layer, f"{name}_l{depth}{suffix}", None) for name in NAMES}
            hidden, outputs = state[0], []
            for step in reversed(steps) if suffix else steps:
                gates = step @ weights["weight_ih"].T + hidden @ weights["weight_hh"].T + weights["bias_ih"]
                hidden = (gates + weights["bias_hh"])[:, : layer.hidden_size]
                hidden = hidden @ weights["weight_hr"].T if layer.proj_size else hidden
                outputs.append(hidden)
            directions.append(outputs[::-1] if suffix else outputs)
        steps = [torch.cat(both, 1) for both in zip(*directions, strict=True)]
    return torch.stack(steps)


NAMES = ["weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh"]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_training_against_an_unrolled_loop(data):
    def flag():
        return data.draw(st.booleans())

    kind = data.draw(st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]))
    projection = {"proj_size": 2} if kind is nn.LSTM and flag() else {}
    layer = kind(3, 5, num_layers=1 + flag(), bidirectional=flag(), **projection)
    for parameter in list(layer.parameters())[:-1]:
        parameter.requires_grad_(flag())
    x = torch.randn(data.draw(st.integers(1, 3)), 2, 3, requires_grad=flag())
    cells = layer.num_layers * (1 + layer.bidirectional)
    hidden = torch.zeros(cells, 2, layer.proj_size or 5, requires_grad=flag())
    state = (hidden, torch.zeros(cells, 2, 5)) if kind is nn.LSTM else hidden
    with FlopCounterMode(display=False) as loop:
        unrolled(layer, x, hidden).sum().backward()
    assert count(backward_of(layer, x, state)).model == loop.get_total_flops()
