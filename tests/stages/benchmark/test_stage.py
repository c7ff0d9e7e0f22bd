import json
from statistics import median

import pytest
import torch

from runner.errors import InputError
from runner.stages.benchmark import BenchmarkStage
from tests.stages.benchmark import workloads
from tests.stages.benchmark.workloads import MEBIBYTE

BARE = ("benchmark.metrics=[latency]", "benchmark.profile=false")
QUICK = ("benchmark.warmup=2", "benchmark.iters=3")


@pytest.fixture
def time_it(run_here):
    def run(name, *overrides, pipeline="workload,benchmark"):
        target = name if ":" in name else f"tests.stages.benchmark.workloads:{name}"
        return run_here("workload=callable", f"workload.target={target}", f"pipeline=[{pipeline}]", *overrides)

    return run


@pytest.mark.parametrize("mode", ["null", "kernel", "wrapper"])
def test_a_step_of_known_length(time_it, mode):
    seconds = time_it("sleeps", f"benchmark.mode={mode}", "benchmark.iters=7", "benchmark.warmup=1", *BARE).case[
        "seconds"
    ]
    assert len(seconds["samples"]) == 7 and seconds["median"] == median(seconds["samples"])
    assert 0.02 <= min(seconds["samples"]) < 0.04
    assert seconds["mode"] == mode.replace("null", "operator")
    assert bool(seconds["equivalent"]) == (mode != "null")


def test_a_cpu_has_no_graphs(time_it):
    outcome = time_it("sleeps", "benchmark.mode=graph")
    assert outcome.exit_status == 2 and "no device graphs" in outcome.result["error"]["message"]


def test_defaults_for_a_model(time_it):
    case = time_it("sleeps", "benchmark.budget=0.2").case
    assert case["seconds"]["stopped"] in ("precision", "budget")
    assert case["seconds"]["warmup"]["stopped"] in ("steady", "budget")
    assert (case["baseline_seconds"], case["speedup"], case["energy"], case["cpu_fallbacks"]) == (None, None, None, [])
    assert all(case["seconds"]["gauge"][name] > 0 for name in ("compute", "memory"))


def test_the_baseline_is_timed_in_alternation(time_it):
    workloads.CALLS.clear()
    case = time_it("logs_its_calls", *QUICK, "benchmark.metrics=[speedup]", "benchmark.profile=false").case
    _trial, *calls = [call for call in workloads.CALLS if call != "built"]
    assert calls[0] != calls[1] and calls == calls[:2] * 5 + calls[:1], "the last step is checked"
    assert case["speedup"] == case["baseline_seconds"]["median"] / case["seconds"]["median"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_peak_memory_leaves_out_the_baseline_and_the_flush(time_it, device):
    settings = [f"device={device}", "benchmark.baseline=true", "benchmark.mode=kernel", "benchmark.iters=1"]
    case = time_it("holds_64_and_takes_128_mebibytes", *settings, "benchmark.warmup=0", "benchmark.profile=false").case
    assert case["peak_memory"] == pytest.approx(192 * MEBIBYTE, abs=16 * MEBIBYTE)


@pytest.mark.parametrize(
    ("call", "times", "warmup", "reason"),
    [(4, 1, 2, "recompiled during timing"), (2, 99, 12, "recompile limit"), (3, 1, 5, None)],
)
def test_a_recompile_fails_the_case_unless_the_warm_up_absorbs_it(time_it, call, times, warmup, reason):
    torch.compiler.reset()
    arguments = f"workload.arguments={{call:{call},times:{times}}}"
    outcome = time_it("recompiles_from_call", arguments, f"benchmark.warmup={warmup}", "benchmark.iters=4", *BARE)
    assert outcome.exit_status == bool(reason) == (outcome.case["seconds"] is None)
    assert reason is None or reason in outcome.case["reason"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_profile_says_where_the_time_went(time_it, device):
    settings = [f"device={device}", "workload.step=backward", "dtype=fp32", *QUICK]
    outcome = time_it("transformer_layer", *settings, pipeline="workload,flops,benchmark")
    profile = outcome.case["profile"]
    assert all(profile["split"][part] > 0 for part in ("matmul", "attention", "other"))
    assert profile["split"]["communication"] == 0
    assert sum(profile["split"].values()) == pytest.approx(profile["seconds"])
    operators = {row["name"]: row for row in profile["operators"]}
    assert operators["aten::scaled_dot_product_attention"]["flops"] == 2 * 2 * (2 * 4 * 32 * 32) * 16
    # The four linear layers, forward and twice backward, less the gradient of the input.
    weights = [64 * 192, 64 * 64, 64 * 256, 256 * 64]
    products = sum(row["flops"] or 0 for name, row in operators.items() if name.endswith("mm"))
    assert products == 2 * 64 * (3 * sum(weights) - weights[0])
    times = [row["seconds"] for row in profile["kernels"]]
    assert times == sorted(times, reverse=True)
    events = json.loads((outcome.stage_folder("benchmark") / profile["trace"]).read_text())["traceEvents"]
    assert any(event.get("name") == "aten::addmm" and event["ph"] == "X" for event in events)
    assert outcome.case["ceiling"]["dtype"] == "fp32" and outcome.case["of_ceiling"] > 0
    assert outcome.result["teardown"]["leaks"] == []


def test_ranks_take_the_same_number_of_steps(run_command):
    outcome = run_command(
        *("device=cpu", "dtype=fp32", "workload=callable", "pipeline=[workload,benchmark]", "workload.step=train"),
        *("workload.target=tests.stages.benchmark.workloads:transformer_layer", "benchmark.budget=0.2"),
        *("distributed.strategy=ddp", "distributed.ranks=2"),
    )
    assert outcome.exit_status == 0, outcome.output
    assert outcome.case["profile"]["split"]["communication"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "cudagraph"}, "Did you mean 'graph'"),
        ({"iters": 0}, "benchmark.iters must be from 1"),
        ({"warmup": -1}, "benchmark.warmup"),
        ({"metrics": ["tflop"]}, "Did you mean 'tflops'"),
        ({"record": "json"}, "none"),
        ({"parallel": 0}, "benchmark.parallel"),
        ({"budget": float("nan")}, "benchmark.budget"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        BenchmarkStage(**settings)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("mode", "least", "most"), [("kernel", 600, 612), ("operator", 600, None), ("graph", 600, None)]
)
def test_kernels_of_known_length(time_it, mode, least, most):
    target = "tests.stages.benchmark.spin_cuda:spin_three_times"
    case = time_it(target, "device=cuda", f"benchmark.mode={mode}", "benchmark.warmup=3", "benchmark.iters=30").case
    assert least <= min(case["seconds"]["samples"]) * 1e6 <= (most or 2 * least)
    assert case["seconds"]["equivalent"] is None


@pytest.mark.cuda
def test_wrapper_mode_does_not_wait_for_the_device(time_it):
    target = "tests.stages.benchmark.spin_cuda:spin_three_times"
    case = time_it(target, "device=cuda", "benchmark.mode=wrapper", "benchmark.warmup=3", "benchmark.iters=30").case
    assert min(case["seconds"]["samples"]) < 300e-6


@pytest.mark.cuda
def test_a_training_step_as_a_graph_with_energy_and_clocks(time_it):
    settings = ["device=cuda", "workload.step=train", "benchmark.mode=graph", "benchmark.metrics=[energy,speedup]"]
    case = time_it("transformer_layer", *settings, *QUICK).case
    assert case["status"] == "ok", case["reason"]
    assert case["energy"] > 10 * case["seconds"]["median"]
    assert 1e8 < case["telemetry"]["clock_hz"] < 5e9


def test_a_rate_far_above_the_ceiling_fails_the_case_and_keeps_its_time(time_it):
    outcome = time_it("skips_its_work_after_a_while", "dtype=fp32", *QUICK, pipeline="workload,flops,benchmark")
    case = outcome.case
    assert (outcome.exit_status, case["status"], case["of_ceiling"]) == (1, "failed", None)
    assert case["seconds"]["median"] > 0
    assert "times the rate of a large matmul" in case["reason"] and "less work than was counted" in case["reason"]
