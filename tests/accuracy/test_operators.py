import math

import pytest
import torch

from runner.accuracy.norms import elementwise
from runner.errors import RunError
from runner.pipeline import UndoLog
from runner.stages.workload.operators import Operator
from runner.workloads.operators.recipe import OperatorRecipe, Precision

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "int32": torch.int32}


def verify(reference, candidate, dtype, seed=0, **fields):
    recipe = OperatorRecipe(Operator("op", reference, **fields), (64, 256), Precision(dtype, DTYPES[dtype]), seed=seed)
    plain, other = recipe.build("cpu", UndoLog()), recipe.build("cpu", UndoLog())
    other.call = candidate
    return recipe.verify(plain, other)


def with_last_element(value):
    def candidate(x):
        result = x.tanh()
        result[-1, -1] += value
        return result

    return candidate


def running_sum(x):
    return sum(x.unbind(1))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_a_candidate_more_exact_than_eager_passes(dtype, seed):
    assert verify(running_sum, lambda x: x.double().sum(1).to(x.dtype), dtype, seed).passed


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x.tanh() * 1.02,
        with_last_element(0.25),
        with_last_element(math.nan),
        with_last_element(math.inf),
        torch.zeros_like,
        lambda x: x.tanh().double(),
        lambda x: x.tanh().flatten(),
        lambda x: (x.tanh(), x),
        lambda x: None,
    ],
)
def test_a_wrong_candidate_fails(wrong, dtype):
    with pytest.raises(RunError, match="Wrong result"):
        verify(torch.tanh, wrong, dtype)


def test_fp32_work_done_in_half_precision_fails_unless_it_is_allowed():
    with pytest.raises(RunError, match="relative error"):
        verify(torch.tanh, lambda x: x.half().tanh().float(), "fp32")
    assert verify(torch.tanh, lambda x: x.half().tanh().float(), "fp32", tolerance=1e-3).tolerance == 1e-3


def test_integers_must_be_equal():
    with pytest.raises(RunError, match="output 0 differs"):
        verify(lambda x: x * 10**6, lambda x: x * 10**6 + 1, "int32")


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_error_is_relative_and_ignores_what_both_lack(scale):
    expected = torch.tensor([scale, -scale, math.nan, math.inf])
    assert elementwise(expected * 1.25, expected) == pytest.approx((0.25, 1))


@pytest.mark.parametrize("reference", [lambda x: x * math.nan, torch.log, lambda x: x.abs() / 0])
def test_results_that_agree_but_are_not_finite_fail(reference):
    with pytest.raises(RunError, match="Not finite: output 0 of the reference"):
        verify(reference, reference, "fp32")


def test_masked_results_pass():
    def masked(x):
        return x.masked_fill(x < 0, -math.inf)

    assert verify(masked, masked, "fp32").passed
