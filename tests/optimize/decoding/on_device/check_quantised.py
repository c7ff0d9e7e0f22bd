import os

import pytest
import torch

from runner.devices.cpu import Cpu
from runner.formats import RUNNABLE
from runner.optimize.decoding.decoder import open_decoder, use_quantised_kernels
from runner.optimize.decoding.int8 import is_int8, project_int8
from runner.optimize.decoding.operators import Operators
from runner.optimize.quantise import QuantisedWeight, convert
from runner.undo import UndoLog
from runner.workloads.quantised import quantise_weights
from tests.optimize.decoding.models import errors_against, tiny

DEVICE = os.environ.get("KERNEL_DEVICE", "cpu")


@pytest.mark.parametrize(
    ("tokens", "sizes", "activation", "has_bias", "has_residual"),
    [
        (1, [72, 24, 40], None, True, False),
        (130, [264, 8, 16], None, False, False),
        (3, [40], None, False, True),
        (70, [136, 136], "silu", False, False),
        (17, [80], "gelu_tanh", True, False),
    ],
)
def test_w8a8_gives_what_the_layers_themselves_do(tokens, sizes, activation, has_bias, has_residual):
    torch.manual_seed(0)
    linears = [torch.nn.Linear(96, size, has_bias, DEVICE).requires_grad_(False) for size in sizes]
    for linear in linears:
        convert(linear, "weight", RUNNABLE["w8a8"].for_rows(96))
    x = torch.randn(tokens, 96, device=DEVICE) * torch.arange(tokens, 0, -1, device=DEVICE)[:, None] / tokens
    residual = torch.randn(tokens, sizes[0], device=DEVICE) if has_residual else None
    assert is_int8(linears)
    found = project_int8(x, linears, activation, residual, {"OVERLAP": False})
    # A value that lies halfway may round either way, and so move a result by one step of each factor.
    expected = Operators(Cpu(), True).project(x, linears, None, activation, residual)
    torch.testing.assert_close(found, expected, rtol=0, atol=4e-3)


@pytest.mark.parametrize(("weights", "shape"), [("w4", (1, 1)), ("w8", (2, 1)), ("w4", (1, 70))])
@torch.no_grad()
def test_a_model_that_our_loop_does_not_know_keeps_its_logits(weights, shape, monkeypatch):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32}
    model = tiny("gpt_oss", DEVICE, **sizes)
    quantise_weights(model, RUNNABLE[weights], DEVICE, convert)
    ids = torch.randint(2, 100, shape, device=DEVICE)
    expected = model(ids).logits
    with UndoLog() as undo, monkeypatch.context() as patch:
        use_quantised_kernels(model, undo)
        for name in ("dequantise", "_product"):
            patch.delattr(QuantisedWeight, name)
        torch.testing.assert_close(model(ids).logits, expected, rtol=1e-3, atol=1e-3)
    assert torch.equal(model(ids).logits, expected)


@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU captures a graph")
def test_eager_attention_and_quantised_experts_are_one_graph():
    model = tiny("gpt_oss", DEVICE, num_local_experts=3, num_experts_per_tok=2).bfloat16()
    quantise_weights(model, RUNNABLE["w4"], DEVICE, convert)
    with UndoLog() as undo:
        decoder = open_decoder(model, 2, 16, undo)
        assert (decoder.path, decoder.has_graph) == ("static_cache", True), decoder.reason
        assert errors_against(model, decoder, [6, 3], 4).median() < 0.05
