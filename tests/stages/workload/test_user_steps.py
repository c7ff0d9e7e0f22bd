"""The timed step is the labelled step, however the user's function is written."""

import hashlib

import pytest
import torch

from runner.dtypes import DType
from runner.errors import InputError
from runner.report.headline import describe_work
from runner.stages.workload import CallableWorkload
from tests.sample_code import QUICK
from tests.stages.workload import steps
from tests.stages.workload.steps import PARAMETERS, PRODUCT, TRAINING_FLOPS

EAGER = "pipeline=[workload,flops,benchmark]"
TRACED = "compile.backend=aot_eager"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
WAYS = (
    "closure global partial default method object forward attribute slot list decorated tensors plain_tensors argument"
)


@pytest.fixture
def run_step(run_here):
    def run(name, *overrides, **arguments):
        target = name if ":" in name else f"{steps.__name__}:{name}"
        given = [f"workload.arguments.{key}={value}" for key, value in arguments.items()]
        return run_here("workload=callable", f"workload.target={target}", *given, *QUICK, *overrides)

    return run


@pytest.fixture
def opened(make_run, tmp_path):
    def open_step(name, step, dtype=DType("fp32", "float32", "fp32"), **arguments):  # noqa: B008
        run = make_run(dtype=dtype)
        CallableWorkload(step, target=f"{steps.__name__}:{name}", arguments=arguments).run(run, tmp_path)
        return run.cases[0].open("cpu", "reference")

    return open_step


@pytest.mark.parametrize("through", WAYS.split())
def test_a_function_trains_the_weights_that_it_reaches(opened, through):
    with opened("reaches", "train", through=through) as instance:
        weights, x = instance.parameters(), instance.args[-1]
        before = [tensor.clone() for tensor in (*weights, x)]
        instance.step()
        assert sum(weight.numel() for weight in weights) == PARAMETERS
        assert [torch.equal(*pair) for pair in zip(before, (*weights, x), strict=True)] == [False, False, True]


@pytest.mark.parametrize("through", ["closure", "global", "method", "tensors", "argument"])
def test_such_a_function_is_sized_counted_and_checked(run_step, through):
    outcome = run_step("reaches", "workload.step=train", "dtype=fp32", TRACED, through=through)
    case = outcome.case
    assert (outcome.result["error"], outcome.result["teardown"]["leaks"]) == (None, [])
    assert (case["size"]["parameters"], case["size"]["state_bytes"]) == (PARAMETERS, 4 * 4 * PARAMETERS)
    assert case["flops"]["model"] == TRAINING_FLOPS
    assert case["compile"]["compiled"] and case["compile"]["check"]["against"] == "fp64"


@pytest.mark.parametrize("form", ["last", "first", "named", "terms", "auxiliary"])
def test_a_returned_loss_is_the_loss(opened, form):
    with opened("returns", "backward", form=form) as instance:
        first, second = instance.parameters()
        hidden = instance.args[0] @ first.T
        out = hidden @ second.T
        expected = out.sum() + hidden.mean() if form == "auxiliary" else out.square().mean()
        torch.testing.assert_close(instance.step(), expected)


@pytest.mark.parametrize("asked", ["forward", "train"])
@pytest.mark.parametrize(
    ("update", "kind", "copies"),
    [
        ("adamw", "train", 4),
        ("fused", "train", 4),
        ("logged", "train", 4),
        ("by_hand", "train", 2),
        ("none", "backward", 2),
        ("functional", "backward", 2),
    ],
)
def test_a_whole_step_is_labelled_as_what_it_is(run_step, asked, update, kind, copies):
    outcome = run_step("whole_step", f"workload.step={asked}", "dtype=fp32", TRACED, update=update)
    case = outcome.case
    assert (outcome.result["error"], outcome.result["teardown"]["leaks"]) == (None, [])
    assert (case["work"]["step"], case["flops"]["model"]) == (kind, TRAINING_FLOPS)
    # AdamW also keeps a step count for each weight.
    assert case["size"]["state_bytes"] == copies * 4 * PARAMETERS + (8 if copies == 4 else 0)
    assert case["compile"]["compiled"] and case["compile"]["check"]["against"] == "fp64"
    assert case["compile"]["check"]["error"] < 1e-5


def test_a_whole_step_gets_no_second_update(opened):
    with opened("whole_step", "train", update="by_hand") as instance:
        first, second = (weight.detach().clone().requires_grad_() for weight in instance.parameters())
        (instance.args[0] @ first.T @ second.T).square().mean().backward()
        instance.step()
        assert torch.equal(instance.parameters()[0], first - 0.1 * first.grad)


@pytest.mark.parametrize("device", DEVICES)
def test_a_whole_step_is_compiled_by_blocks(run_step, device):
    compiled = run_step("whole_step_of_blocks", f"device={device}", "dtype=fp32", TRACED).case["compile"]
    assert (compiled["strategy"], compiled["compiled"], compiled["check"]["passed"]) == ("regional", True, True)


def test_the_check_sees_the_gradients_of_a_whole_step(run_step):
    wrong = "compile.backend=tests.optimize.compile.workloads:wrong_backward"
    assert "The compiled result is wrong" in run_step("whole_step_of_blocks", "dtype=fp32", wrong).case["reason"]


def test_a_whole_step_may_scale_its_own_loss(run_step):
    case = run_step("with_grad_scaler", TRACED).case
    assert (case["reason"], case["work"]["step"], case["work"]["dtype"]) == (None, "train", "amp_fp16")


def test_a_gradient_on_the_way_to_a_loss_is_no_whole_step(opened):
    with opened("gradient_penalty", "train") as instance:
        before = instance.parameters()[0].clone()
        instance.step()
        assert not torch.equal(instance.parameters()[0], before)


def test_weights_that_cannot_be_found_are_not_passed_over(opened):
    with pytest.raises(InputError, match="cannot be found before it runs"), opened("made_in_the_step", "train"):
        pass


AT_IMPORT = """
import torch
MODEL, SEEN = torch.nn.Linear(16, 16, bias=False), []
ROWS, LARGE = torch.ones(4, 16), torch.ones(2**24)

def step(x):
    SEEN.append((float(x.sum()), MODEL.weight.dtype))
    return MODEL(x.mul_(2))

def model(device, dtype):
    MODEL.to(device, dtype)
    return torch.compiler.disable(step), (ROWS,)

def large(device, dtype):
    return torch.sum, (LARGE,)

def edits_itself(device, dtype):
    with open(__file__, "a") as file:
        file.write("# edited")
    return torch.neg, (torch.ones(1, device=device, dtype=dtype),)
"""


@pytest.fixture
def at_import(tmp_path):
    (file := tmp_path / "at_import.py").write_text(AT_IMPORT)
    return file


def test_a_model_and_input_made_at_import_come_through_every_stage(run_step, at_import):
    from runner.targets import load_module

    case = run_step(f"{at_import}:model", "workload.step=train", "dtype=fp32", TRACED).case
    assert (case["status"], case["size"]["parameters"], case["flops"]["model"]) == ("ok", 256, 2 * PRODUCT)
    seen = load_module(str(at_import)).SEEN
    assert seen[-4:] == [(64, torch.float32)] * 4


def test_peak_memory_holds_an_input_made_at_import(run_step, at_import):
    case = run_step(f"{at_import}:large", "dtype=fp32", EAGER, "benchmark.metrics=[peak_memory]").case
    assert case["peak_memory"] == pytest.approx(2**26, abs=2**23)


def test_sources_are_digested_as_they_were_read(run_step, run_here, at_import, tmp_path):
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()

    sources = run_step(f"{at_import}:edits_itself", EAGER).result["sources"]
    assert sources[str(at_import)] == digest(AT_IMPORT) != digest(at_import.read_text())
    for name, text, *settings in [
        ("config.json", '{"model_type": "gpt2", "n_layer": 1}', "workload=hf", f"workload.model={tmp_path}"),
        ("shapes.yaml", "relu: {shapes: [[4]]}", "workload=operators", f"workload.shape_file={tmp_path}/shapes.yaml"),
    ]:
        (tmp_path / name).write_text(text)
        assert run_here(*settings, "pipeline=[workload]").result["sources"][str(tmp_path / name)] == digest(text)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("step", ["backward", "train"])
def test_our_loss_does_not_overflow_fp16(run_step, device, step):
    case = run_step("many_outputs", f"device={device}", f"workload.step={step}", "dtype=fp16", TRACED).case
    assert case["status"] == "ok", case["reason"]
    assert case["size"]["state_bytes"] == 6 * (20 if step == "train" else 4)


def test_fp16_trains_on_master_weights_with_a_loss_scale(opened):
    with opened("steep", "train", DType("fp16", "float16", "fp16")) as instance:
        for _ in range(100):
            instance.step()
        # Under a constant gradient AdamW moves by its rate, 1e-5, which a weight of 1 in fp16 would round away.
        assert instance.parameters()[0].tolist() == pytest.approx([1 - 100 * 1e-5] * 8, abs=2**-12)
        (state,) = instance.optimizer.state.values()
        assert state["step"] == 100 and state["exp_avg"].tolist() == pytest.approx([1000] * 8, rel=1e-3)


def test_bf16_trains_on_the_plain_sum(opened):
    with opened("many_outputs", "train", DType()) as instance:
        expected = instance.module(*instance.args).sum()
        assert instance.step() == expected
        assert {state["exp_avg"].dtype for state in instance.optimizer.state.values()} == {torch.bfloat16}


@pytest.mark.cuda
def test_fp16_training_is_captured_as_a_graph(run_step):
    case = run_step("steep", "device=cuda", "dtype=fp16", "workload.step=train", "benchmark.mode=graph", EAGER).case
    assert case["status"] == "ok", case["reason"]


@pytest.mark.parametrize(
    ("value", "count", "reason"),
    [
        ("nan", 1, "output 0 is NaN in 1 of 1,000"),
        ("inf", 500, "output 0 is infinite in 500 of 1,000"),
        ("-inf", 1000, "output 0 is -inf throughout"),
        ("-inf", 999, None),
    ],
)
@pytest.mark.parametrize("step", ["forward", "backward"])
def test_values_that_are_not_finite_fail_the_case(run_step, step, value, count, reason):
    outcome = run_step("gives", EAGER, f"workload.step={step}", value=value, count=count)
    assert outcome.exit_status == bool(reason) == (outcome.case["seconds"] is None)
    assert reason is None or reason in outcome.case["reason"]


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("nan_gradient", ["workload.step=backward"], "the gradient of an input is NaN"),
        ("nan_gradient", ["workload.step=train", "dtype=fp16"], "at any loss scale"),
        ("diverges", [], "after timing: the weight weight is NaN"),
    ],
)
def test_so_do_gradients_and_weights(run_step, name, settings, reason):
    assert reason in run_step(name, EAGER, *settings).case["reason"]


@pytest.mark.parametrize("mode", ["operator", "kernel", "wrapper"])
@pytest.mark.parametrize("how", ["argument", "keyword", "data", "shape", "closure", "object", "pop", "replace"])
def test_every_call_finds_the_same_inputs(run_step, how, mode):
    steps.SEEN.clear()
    settings = ["benchmark.metrics=[speedup,peak_memory]", "benchmark.profile=true", "benchmark.warmup=3"]
    assert run_step("writes", EAGER, f"benchmark.mode={mode}", *settings, how=how).exit_status == 0
    assert len(steps.SEEN) > 12 and set(steps.SEEN) == {(1, 2)}


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["operator", "kernel", "wrapper", "graph"])
def test_inputs_are_restored_on_a_gpu(run_step, mode):
    settings = ["device=cuda", f"benchmark.mode={mode}", "benchmark.iters=20", "benchmark.profile=true"]
    case = run_step("exponential_in_place", EAGER, *settings).case
    assert case["status"] == "ok", case["reason"]
    assert len(case["seconds"]["samples"]) == 20 and len(case["profile"]["kernels"]) == 1
    assert bool(case["seconds"]["equivalent"]) == (mode == "graph")


def test_a_dtype_that_is_ignored_is_labelled_as_run_or_refused(run_step):
    case = run_step("always_fp32", EAGER).case
    assert (describe_work(case["work"]), case["flops"]["by_dtype"]) == (
        "forward step, fp32",
        {"fp32": 2 * PRODUCT},
    )
    refused = run_step("always_fp32", EAGER, "dtype=fp16")
    assert refused.exit_status == 2 and "runs in fp32, though dtype=fp16" in refused.result["error"]["message"]


@pytest.mark.parametrize(
    ("how", "asked", "label"),
    [("autocast", "fp32", "amp_bf16"), ("autocast", "bf16", "amp_bf16"), ("to", "fp16", "amp_fp16")],
)
def test_fp32_weights_that_are_cast_are_labelled_so(run_step, how, asked, label):
    case = run_step("casts", EAGER, f"dtype={asked}", how=how).case
    assert case["work"]["dtype"] == label
    assert list(case["flops"]["by_dtype"]) == [label.removeprefix("amp_")]


def test_a_function_has_no_decode_step():
    with pytest.raises(InputError, match=r"use workload\.step=forward"):
        CallableWorkload("decode", target="any:thing")


@pytest.mark.parametrize(
    ("device", "switch", "label"),
    [
        ("cpu", "torch.backends.fp32_precision", "tf32"),
        ("cpu", "torch.backends.cuda.matmul.fp32_precision", "fp32"),
        pytest.param("cuda", "torch.backends.cuda.matmul.fp32_precision", "tf32", marks=pytest.mark.cuda),
    ],
)
def test_a_workload_that_switches_tf32_on_is_rated_as_it_ran(run_step, device, switch, label):
    outcome = run_step("switches", f"device={device}", "dtype=fp32", statement=f"'{switch} = \"tf32\"'")
    assert (outcome.result["error"], outcome.result["teardown"]["leaks"]) == (None, [])
    assert [outcome.case["work"]["dtype"]] == list(outcome.case["flops"]["by_dtype"]) == [label]
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_switch_that_the_count_could_not_see_is_refused(run_step):
    statement = "'torch.set_float32_matmul_precision(\"high\")'"
    outcome = run_step("switches", "dtype=fp32", EAGER, statement=statement, on_meta=False)
    assert outcome.exit_status == 2 and "Set dtype=tf32" in outcome.result["error"]["message"]


def test_a_library_that_build_imports_is_no_leak(run_command):
    target = "workload.target=tests.stages.workload.test_sizes:quantised"
    outcome = run_command("device=cpu", "workload=callable", target, EAGER, *QUICK)
    assert (outcome.exit_status, outcome.result["teardown"]["leaks"]) == (0, [])


@pytest.mark.parametrize(("strategy", "dtype"), [("ddp", "fp32"), ("fsdp2", "fp16")])
def test_a_function_that_holds_its_model_runs_on_two_ranks(run_command, strategy, dtype):
    outcome = run_command(
        *("device=cpu", "workload=callable", f"workload.target={steps.__name__}:reaches", "workload.step=train"),
        *("workload.arguments.through=closure", f"distributed.strategy={strategy}", "distributed.ranks=2"),
        *(f"dtype={dtype}", EAGER, *QUICK, "benchmark.profile=true"),
    )
    assert outcome.exit_status == 0, outcome.output
    assert outcome.case["profile"]["split"]["communication"] > 0
