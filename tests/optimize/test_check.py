from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

from runner.optimize.check import check_model
from runner.optimize.compile.cache import Cache
from runner.optimize.compile.graphs import Compiler
from runner.optimize.compile.model import compile_model
from runner.optimize.compile.options import CompileOptions
from runner.optimize.compile.timeline import Timeline
from runner.optimize.compile.watch import Watcher
from runner.pipeline import Case
from runner.results.records import Compilation
from runner.stages.compile import CompileStage
from runner.stages.compile.check import RECOMPUTE_ABOVE_BYTES, check_case
from runner.workloads.instance import Instance
from runner.workloads.recipe import Recipe
from tests.optimize.compile import workloads
from tests.optimize.compile.helpers import WORKLOADS, on, succeeded


@pytest.mark.parametrize(
    ("workload", "reason"), [("root_of_negatives", "NaN in 64 of 64"), ("cancelling", "outputs are off")]
)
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
class Shrinking(Recipe):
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
    stage, run = CompileStage(), make_run()
    compiler = Compiler(stage, lambda graph, _: graph.forward, Watcher(Timeline(), run.undo), Cache(run.undo, str))
    return replace(
        check_case(case, stage, run, compiler, Compilation(peak_memory=peak)), seconds=None, peak_memory=None
    )


def test_a_check_that_does_not_fit_shrinks_and_says_so(make_run):
    found = check_of(make_run, Case("deep", Shrinking(8)))
    assert (found.passed, found.work) == (True, {"layers": 2})
    assert "smaller size" in found.differs_from_timed[0]


def test_a_check_that_cannot_fit_is_not_a_pass(make_run):
    assert check_of(make_run, Case("odd", Shrinking(3))).passed is None


def test_recomputing_blocks_changes_no_result(make_run):
    plain = check_of(make_run, Case("plain", Shrinking(2)))
    assert check_of(make_run, Case("recomputed", Shrinking(2)), peak=RECOMPUTE_ABOVE_BYTES + 1) == plain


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
class Routed(Recipe):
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
    assert check_of(make_run, case).passed is chooses


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(("backend", "passes"), [("eager", True), (f"{WORKLOADS}:wrong_backward", False)])
def test_a_plain_model_is_checked_and_left_as_it_was(backend, passes, dropout):
    model, tokens = workloads.Model(dropout=dropout).bfloat16(), torch.randint(50, (2, 12))
    random_state = torch.get_rng_state()
    check = check_model(model, lambda copy, undo: compile_model(copy, undo, CompileOptions(backend=backend)), tokens)
    assert (check.passed, check.against, bool(check.differs_from_timed)) == (passes, "fp32", bool(dropout))
    assert {(weight.dtype, weight.grad) for weight in model.parameters()} == {(torch.bfloat16, None)}
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)
