import pytest
import torch

from runner.optimize.fp8 import quantise_cases
from runner.pipeline import Case, UndoLog
from runner.workloads.instance import Instance


class Layers:
    def __init__(self, *widths):
        self.widths = widths

    def describe(self):
        return {"kind": "callable"}

    def build(self, device, undo: UndoLog):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*map(torch.nn.Linear, self.widths, self.widths[1:])).bfloat16()
        return Instance(model, model, device, "backward", (torch.randn(21, self.widths[0]).bfloat16(),))


def test_fitting_layers_are_quantised_in_place_and_put_back(make_run):
    run, case = make_run(), Case("layers", Layers(32, 48, 10))
    run.add_cases([case])
    quantise_cases(run)
    with case.open("cpu", "reference") as reference:
        reference.step()
        exact = reference.leaves[0].grad.float()
        with case.transformed(reference, "candidate") as quantised:
            quantised.step()
        error = (reference.leaves[0].grad - exact).norm() / exact.norm()
        # Rounding to 2 and 3 bits of mantissa.
        assert 0.01 < error < 0.15
        assert [type(layer) for layer in reference.module] == [torch.nn.Linear] * 2
    assert case.facts["fp8"] == {"converted": 1, "left": ["1"]}


def test_a_model_with_nothing_to_quantise_is_not_timed_as_fp8(run_ops):
    outcome = run_ops("dtype=fp8", stages="workload,flops,compile")
    assert outcome.exit_status == 1
    assert "nothing would run in float8" in outcome.result["error"]["message"]


def test_linear_layers_count_as_fp8_and_attention_as_bf16(run_ops):
    outcome = run_ops("dtype=fp8", "soc=h100_sxm", workload=["workload=tiny"], stages="workload,flops")
    weights = 2 * (2 * 128 * 128 + 2 * 128 * 64 + 3 * 128 * 256) + 128 * 512
    attention = 3 * 2 * 2 * 4 * (64 * 65 // 2) * 4 * 32
    assert outcome.case["flops"]["by_dtype"]["fp8"] == 6 * 128 * weights
    assert outcome.case["flops"]["by_dtype"]["bf16"] == attention
    assert outcome.case["bound"]["compute_seconds"] == pytest.approx(
        (3 * 128 * weights + attention) / 989.4e12, rel=0.01
    )
