import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.accuracy.calls import check_piece
from runner.accuracy.check import compare_sketches
from runner.accuracy.norms import sketch_l2, sketch_max
from runner.accuracy.samples import Sample
from runner.accuracy.sketch import WIDTH, Sketch
from runner.accuracy.tolerances import ROUNDING, default_tolerances


def noise(count, seed):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(1, 5 * WIDTH), st.integers(0, 1000))
def test_a_sketch_keeps_distances_and_misses_no_element(count, seed):
    one, other = noise(count, seed), noise(count, seed + 1)
    assert sketch_l2(Sketch.of(one), Sketch.of(other))[0] == pytest.approx(float(torch.dist(one, other)), rel=0.02)
    changed = one.clone()
    changed[-1 - seed % count] += 3
    assert sketch_max(Sketch.of(one), Sketch.of(changed))[0] == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize(
    ("spoil", "passes"),
    [
        (lambda x: (x * (1 + 2.0**-9)).bfloat16(), True),
        (lambda x: x * 1.03, False),
        (lambda x: torch.cat([x[:-1], x[-1:] + 4]), False),
        (lambda x: torch.cat([x[:-1], torch.tensor([math.nan])]), False),
        (lambda x: x[:-1], False),
    ],
)
def test_rounding_passes_and_errors_do_not(spoil, passes):
    truth = noise(1_000_000, 0)
    compiled, eager, exact = ({"x": Sketch.of(tensor)} for tensor in (spoil(truth), truth.bfloat16(), truth))
    assert compare_sketches(compiled, [eager], exact, 3.0, ROUNDING["bf16"]).passed is passes


def test_integers_get_no_room_for_rounding():
    right, wrong = ({"count": Sketch.of(torch.tensor(count))} for count in (1000, 1001))
    assert compare_sketches(wrong, [right], right, 3.0, ROUNDING["bf16"]).passed is False


def verdict_on(compiled, eager, truth):
    sketches = [{name: Sketch.of(tensor) for name, tensor in each.items()} for each in (compiled, eager, truth)]
    return compare_sketches(sketches[0], [sketches[1]], sketches[2], 3.0, ROUNDING["fp16"])


@pytest.mark.parametrize("count", [8, 3 * WIDTH])
@pytest.mark.parametrize(
    ("name", "value", "where", "reason"),
    [
        ("output", math.nan, slice(None), "NaN"),
        ("output", math.nan, slice(1), "NaN in 1 of"),
        ("output", math.inf, slice(1), "infinite in 1 of"),
        ("output", -math.inf, slice(None), "-inf"),
        ("output", -1e6, slice(2), "infinite in 2 of"),
        ("output", 1e6, slice(2), "the dtype overflows"),
        ("the gradient of weight", -math.inf, slice(1), "infinite in 1 of"),
    ],
)
def test_a_result_that_is_not_finite_fails_though_eager_agrees(count, name, value, where, reason):
    truth = noise(count, 0)
    truth[where] = value
    verdict = verdict_on({name: truth.half()}, {name: truth.half()}, {name: truth})
    assert (verdict.passed, verdict.conclusive) == (False, False)
    assert reason in verdict.reason


@pytest.mark.parametrize("count", [8, 3 * WIDTH])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fill", [lambda dtype: -math.inf, lambda dtype: torch.finfo(dtype).min])
def test_masked_logits_pass_and_hide_no_error(count, dtype, fill):
    def masked(scores, places=slice(0, None, 2)):
        scores = scores.clone()
        scores[places] = fill(scores.dtype)
        return {"output": scores}

    scores = noise(count, 0)
    eager, truth = masked(scores.to(dtype)), masked(scores)
    assert verdict_on(eager, eager, truth).passed is True
    for wrong in (masked(scores.to(dtype) * 1.2), masked(scores.to(dtype), slice(1, None, 2))):
        verdict = verdict_on(wrong, eager, truth)
        assert (verdict.passed, verdict.conclusive) == (False, True)


def test_gradients_that_all_underflow_prove_nothing_but_one_that_is_noise_is_only_named():
    truth = {"output": noise(8, 0), "the gradient of a": noise(8, 1) * 1e-9, "the gradient of b": noise(8, 2) * 1e-9}
    eager = {name: tensor.half() for name, tensor in truth.items()}
    assert "all gradients are off by 1 of their size" in verdict_on(eager, eager, truth).reason
    truth["the gradient of b"] = noise(8, 2)
    eager["the gradient of b"] = noise(8, 2).half()
    verdict = verdict_on(eager, eager, truth)
    assert (verdict.passed, verdict.noisy) == (True, ["the gradient of a"])
    assert verdict.error < 2.0**-10


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        # fp32 allows 1e-4 of the largest magnitude, which is 100 here, and 1e-5.
        (lambda x, y, n: (y + 0.009, n), None),
        (lambda x, y, n: (y + 0.011, n), "output 0 is off"),
        (lambda x, y, n: (y.nan_to_num(), n), "output 0 differs"),
        (lambda x, y, n: (y, n + 1), "output 1 differs"),
        (lambda x, y, n: (y,), "output 1 is missing"),
        (lambda x, y, n: (y[:-1], n), "output 0 has shape"),
        (lambda x, y, n: (y.detach() + (y - y.detach()).nan_to_num() * 2, n), "the gradient of argument 0"),
        (lambda x, y, n: (y, n, x.detach().zero_()), "argument 0 after the call"),
    ],
)
def test_a_piece_is_held_to_eager_element_by_element(spoil, reason):
    def eager(x):
        return x + torch.tensor([0.0, 0.0, math.nan]), torch.tensor(2**40)

    sample = Sample([torch.tensor([100.0, 0.0, 1.0], requires_grad=True)])
    check = check_piece(lambda x: spoil(x, *eager(x)), eager, sample, default_tolerances())
    assert check.passed is (reason is None)
    assert reason is None or check.reason.startswith(reason)
