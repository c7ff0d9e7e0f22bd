"""The check of a step on a chip with no fp64. tests/ascend has the checks that ask the host."""

import pytest
import torch

from runner.optimize.check import check_model
from tests.optimize.compile.helpers import WORKLOADS, on, succeeded


@pytest.fixture(autouse=True)
def casts_to_fp64_give_fp32(monkeypatch):
    monkeypatch.setattr("runner.optimize.check.has_fp64", lambda device: False)


def test_a_gradient_that_is_only_noise_does_not_fail_a_right_model(run_here):
    """The gradient of a ViT's key bias is zero in exact arithmetic."""
    vit = ("workload=vit", "workload.on_cpu=stand_in", "workload.step=backward", "pipeline=[workload,compile]")
    check = succeeded(run_here(*vit, "dtype=fp32"))["check"]
    assert (check["against"], check["jittered_runs"]) == ("eager, as the device has no fp64", 4)
    assert check["eager_error"] > 0
    assert check["noisy"] and all("bias" in name for name in check["noisy"])


@pytest.mark.parametrize("workload", ["sine", "masked_row", "stored_mask", "in_place"])
def test_functions_with_no_weights_pass(run_here, workload):
    succeeded(run_here(*on(workload), "dtype=fp32"))


@pytest.mark.parametrize("backend", ["wrong_forward", "wrong_backward", "gives_nan"])
def test_a_wrong_result_still_fails(run_here, backend):
    case = run_here(*on("model", "backward", f"{WORKLOADS}:{backend}"), "dtype=fp32").case
    assert "The compiled result is wrong" in case["reason"]


@pytest.mark.parametrize(("factor", "passes"), [(1 + 1e-6, True), (1 + 3e-4, False)])
def test_a_small_error_is_told_from_rounding(factor, passes):
    def scale(model, undo):
        undo.defer("a hook", model[1].register_forward_hook(lambda _, args, output: output * factor).remove)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
    assert check_model(model, scale, torch.randn(16, 32)).passed is passes
