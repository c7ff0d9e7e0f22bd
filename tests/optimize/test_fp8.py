import pytest
import torch

from runner.optimize.fp8 import quantise
from runner.results.records import Float8Layers
from runner.undo import UndoLog


def test_fitting_layers_are_quantised_in_place_and_put_back():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.Linear(48, 10)).bfloat16()
    x = torch.randn(21, 32).bfloat16()

    def gradient():
        return torch.autograd.grad(model(x).sum(), model[0].weight)[0].float()

    exact = gradient()
    with UndoLog() as undo:
        assert quantise(model, undo) == Float8Layers(converted=1, left=["1"])
        # Rounding to 2 and 3 bits of mantissa.
        assert 0.01 < (gradient() - exact).norm() / exact.norm() < 0.15
    assert [type(layer) for layer in model] == [torch.nn.Linear] * 2


def test_a_model_with_nothing_to_quantise_is_not_timed_as_fp8(run_ops):
    outcome = run_ops("dtype=fp8", stages="workload,flops,compile")
    assert outcome.exit_status == 1
    assert "nothing would run in float8" in outcome.result["error"]["message"]


def test_linear_layers_count_as_fp8_and_attention_as_bf16(run_ops):
    outcome = run_ops("dtype=fp8", "soc=h100_sxm", workload=["workload=tiny"], stages="workload,flops")
    assert outcome.case["fp8"] == {"converted": 2 * 7 + 1, "left": []}
    weights = 2 * (2 * 128 * 128 + 2 * 128 * 64 + 3 * 128 * 256) + 128 * 512
    attention = 3 * 2 * 2 * 4 * (64 * 65 // 2) * 4 * 32
    assert outcome.case["flops"]["by_dtype"]["fp8"] == 6 * 128 * weights
    assert outcome.case["flops"]["by_dtype"]["bf16"] == attention
    assert outcome.case["bound"]["compute_seconds"] == pytest.approx(
        (3 * 128 * weights + attention) / 989.4e12, rel=0.01
    )
