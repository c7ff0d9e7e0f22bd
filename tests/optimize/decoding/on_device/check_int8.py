import os

import pytest
import torch

from runner.devices.cpu import Cpu
from runner.formats import RUNNABLE
from runner.optimize.decoding.int8 import is_int8, project_int8
from runner.optimize.decoding.operators import Operators
from runner.optimize.quantise import convert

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
