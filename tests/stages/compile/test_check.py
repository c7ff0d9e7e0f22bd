import math
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from runner.accuracy.sketch import WIDTH
from runner.pipeline import Case
from runner.stages.compile import ROUNDING, CompileStage, Sketch, check, judge
from runner.workloads.instance import Instance
from tests.stages.compile import workloads
from tests.stages.compile.helpers import WORKLOADS, on, succeeded


def noise(count, seed):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(1, 5 * WIDTH), st.integers(0, 1000))
def test_a_sketch_keeps_distances_and_misses_no_element(count, seed):
    one, other = noise(count, seed), noise(count, seed + 1)
    assert Sketch.of(one).distance(Sketch.of(other), 2) == pytest.approx(float(torch.dist(one, other)), rel=0.02)
    changed = one.clone()
    changed[-1 - seed % count] += 3
    assert Sketch.of(one).distance(Sketch.of(changed), math.inf) == pytest.approx(3, rel=1e-4)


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
    assert judge(compiled, [eager], exact, 3.0, ROUNDING["bf16"])["passed"] is passes


def test_integers_get_no_room_for_rounding():
    right, wrong = ({"count": Sketch.of(torch.tensor(count))} for count in (1000, 1001))
    assert judge(wrong, [right], right, 3.0, ROUNDING["bf16"])["passed"] is False


def verdict_on(compiled, eager, truth):
    sketches = [{name: Sketch.of(tensor) for name, tensor in each.items()} for each in (compiled, eager, truth)]
    return judge(sketches[0], [sketches[1]], sketches[2], 3.0, ROUNDING["fp16"])


@pytest.mark.parametrize("count", [8, 3 * WIDTH])
@pytest.mark.parametrize(
    ("name", "value", "where", "reason"),
    [
        ("output", math.nan, slice(None), "NaN"),
        ("output", math.nan, slice(1), "1 NaN"),
        ("output", math.inf, slice(1), "1 +inf"),
        ("output", -math.inf, slice(None), "-inf"),
        ("output", -1e6, slice(2), "2 -inf"),
        ("output", 1e6, slice(2), "the dtype overflows"),
        ("the gradient of weight", -math.inf, slice(1), "1 -inf"),
    ],
)
def test_a_result_that_is_not_finite_fails_though_eager_agrees(count, name, value, where, reason):
    truth = noise(count, 0)
    truth[where] = value
    verdict = verdict_on({name: truth.half()}, {name: truth.half()}, {name: truth})
    assert (verdict["passed"], verdict["conclusive"]) == (False, False)
    assert reason in verdict["reason"]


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
    assert verdict_on(eager, eager, truth)["passed"] is True
    for wrong in (masked(scores.to(dtype) * 1.2), masked(scores.to(dtype), slice(1, None, 2))):
        verdict = verdict_on(wrong, eager, truth)
        assert (verdict["passed"], verdict["conclusive"]) == (False, True)


def test_gradients_that_all_underflow_prove_nothing_but_one_that_is_noise_is_only_named():
    truth = {"output": noise(8, 0), "the gradient of a": noise(8, 1) * 1e-9, "the gradient of b": noise(8, 2) * 1e-9}
    eager = {name: tensor.half() for name, tensor in truth.items()}
    assert "all gradients are off by 1 of their size" in verdict_on(eager, eager, truth)["reason"]
    truth["the gradient of b"] = noise(8, 2)
    eager["the gradient of b"] = noise(8, 2).half()
    verdict = verdict_on(eager, eager, truth)
    assert (verdict["passed"], verdict["noisy"]) == (True, ["the gradient of a"])
    assert verdict["error"] < 2.0**-10


@pytest.mark.parametrize(("workload", "reason"), [("root_of_negatives", "64 NaN"), ("cancelling", "outputs are off")])
def test_a_workload_that_eager_cannot_compute_fails_and_the_compiler_is_not_blamed(run_here, workload, reason):
    case = run_here(*on(workload, backend="eager")).case
    assert (case["status"], case["compile"]["check"]["passed"]) == ("failed", False)
    assert "cannot be checked" in case["reason"]
    assert reason in case["reason"]


@pytest.mark.parametrize(("workload", "dtype"), [("masked_row", "fp32"), ("stored_mask", "fp16")])
def test_a_higher_precision_that_a_mask_spoils_is_set_aside(run_here, workload, dtype):
    facts = succeeded(run_here(*on(workload, backend="eager"), f"dtype={dtype}"))
    assert facts["check"]["against"].startswith("eager")


@pytest.mark.parametrize(
    ("dtype", "against"), [("bf16", "fp32"), ("fp16", "fp32"), ("amp_bf16", "fp32"), ("fp32", "fp64")]
)
def test_right_results_pass(run_here, dtype, against):
    found = succeeded(run_here(*on("model", "backward", "eager"), f"dtype={dtype}"))["check"]
    # Logits, loss, and the gradients of an embedding, three blocks of four tensors and a head of two.
    assert (found["against"], found["tensors"], found["differs_from_timed"]) == (against, 2 + 1 + 3 * 4 + 2, [])
    assert found["eager_error"] > 0


@pytest.mark.parametrize(
    ("backend", "step", "reason"),
    [
        ("wrong_forward", "forward", "output"),
        ("wrong_backward", "train", "the gradient of"),
        ("gives_nan", "train", "finite"),
    ],
)
def test_a_wrong_result_fails_the_run(run_here, backend, step, reason):
    outcome = run_here(*on("model", step, f"{WORKLOADS}:{backend}"))
    assert (outcome.exit_status, outcome.case["status"]) == (1, "failed")
    assert reason in outcome.case["compile"]["check"]["reason"]


def test_a_wrong_inductor_kernel_fails_the_run_though_the_right_one_is_cached(run_here, monkeypatch):
    from torch._inductor.lowering import lowerings

    succeeded(run_here(*on("sine", backend="inductor")))
    monkeypatch.setitem(lowerings, torch.ops.aten.sin.default, lambda x: lowerings[torch.ops.aten.tanh.default](x))
    assert "The compiled result is wrong" in run_here(*on("sine", backend="inductor")).case["reason"]


def test_inputs_changed_in_place_are_put_back(run_here):
    succeeded(run_here(*on("in_place")))


@pytest.mark.parametrize(("backend", "passes"), [("aot_eager", True), (f"{WORKLOADS}:wrong_backward", False)])
def test_dropout_is_turned_off_for_the_check(run_here, backend, passes):
    facts = run_here(*on("model", "backward", backend), "workload.arguments.dropout=0.3").case["compile"]
    assert (facts["check"]["passed"], facts["graphs"]) == (passes, 3)
    assert "dropout off" in facts["check"]["differs_from_timed"][0]


@dataclass
class Shrinking:
    """Eager runs out of memory above two layers."""

    layers: int

    def build(self, device, undo):
        torch.manual_seed(0)
        module, args = workloads.model(device, torch.bfloat16, self.layers)

        def overflow(*_):
            if self.layers > 2 and module.head.weight.dtype == torch.float32:
                torch.empty(2**60, dtype=torch.uint8)

        module.register_forward_pre_hook(overflow)
        return Instance(module, module, device, "backward", args)

    def describe(self):
        return {"layers": self.layers}

    def smaller(self):
        return Shrinking(self.layers // 2) if self.layers % 2 == 0 else None


def check_of(make_run, case, peak=0):
    return check.Check(CompileStage(), make_run(), lambda: lambda instance, undo: None)(case, peak)


def test_a_check_that_does_not_fit_shrinks_and_says_so(make_run):
    found = check_of(make_run, Case("deep", Shrinking(8)))
    assert (found["passed"], found["work"]) == (True, {"layers": 2})
    assert "smaller size" in found["differs_from_timed"][0]


def test_a_check_that_cannot_fit_is_not_a_pass(make_run):
    assert check_of(make_run, Case("odd", Shrinking(3)))["passed"] is None


def test_recomputing_blocks_changes_no_result(make_run):
    plain = check_of(make_run, Case("plain", Shrinking(2)))
    assert check_of(make_run, Case("recomputed", Shrinking(2)), peak=check.RECOMPUTE_ABOVE_BYTES + 1) == plain


class Router(nn.Module):
    """Its two scores differ by less than one rounding, so either choice is right."""

    def __init__(self, chooses):
        super().__init__()
        self.scores = nn.Parameter(torch.ones(16, 2, dtype=torch.bfloat16))
        self.chooses, self.nudge = chooses, 0.0

    def forward(self, x):
        scores = self.scores.float() + torch.tensor([0.0, self.nudge])
        return x * (scores.argmax(1) if self.chooses else scores[:, 1] > scores[:, 0]).add(1)


@dataclass
class Routed:
    chooses: bool

    def build(self, device, undo):
        module = Router(self.chooses)
        return Instance(module, module, device, args=(torch.ones(16, dtype=torch.bfloat16),))

    def describe(self):
        return {}


@pytest.mark.parametrize("chooses", [True, False])
def test_only_a_model_that_makes_discrete_choices_is_allowed_for_them(make_run, chooses):
    case = Case("routed", Routed(chooses))
    case.add_transform("compile", lambda instance, undo: undo.set_attribute(instance.module, "nudge", 1e-4))
    assert check_of(make_run, case)["passed"] is chooses
