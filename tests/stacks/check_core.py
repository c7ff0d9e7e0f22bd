"""What must work on every stack, end to end. `python -m tests.stacks` runs it; the suite covers its own stack."""

import json

import pytest
import torch

from tests.optimize.compile.helpers import on
from tests.test_main_job import LLAMA_1B, llama_step_flops

QUICK = ("benchmark.warmup=1", "benchmark.iters=3")


def test_the_main_job_counts_compiles_checks_times_and_profiles(run_command):
    outcome = run_command("+experiment=mfu_910b", "device=cpu", *QUICK)
    assert outcome.exit_status == 0, outcome.output
    stand_in, full = outcome.result["cases"]
    assert stand_in["flops"]["model"] == pytest.approx(llama_step_flops(1, 64, 128, 512, 2, 4, 2, 1024), rel=1e-5)
    assert full["flops"]["model"] == pytest.approx(LLAMA_1B, rel=1e-7)
    compiled = stand_in["compile"]
    assert (compiled["compiled"], compiled["strategy"], compiled["check"]["passed"]) == (True, "regional", True)
    assert (compiled["recompiles"], outcome.result["teardown"]["leaks"]) == (0, [])
    assert min(stand_in["seconds"]["median"], stand_in["profile"]["split"]["matmul"]) > 0
    assert all(feature in outcome.output for feature in outcome.result["unavailable"])


def test_a_sweep_is_compared_and_archived(run_command):
    sweep = run_command("-m", "device=cpu", "pipeline=[workload,flops,benchmark]", "workload.batch=1,2", *QUICK)
    assert sweep.exit_status == 0, sweep.output
    points = sorted(sweep.folder.glob("*/result.json"))
    one, two = (json.loads(path.read_text())["cases"][0]["flops"]["model"] for path in points)
    assert two == pytest.approx(2 * one, rel=1e-4)
    assert run_command("archive", sweep.folder).exit_status == 0
    compared = run_command("compare", sweep.folder, f"{sweep.folder}.zip")
    assert compared.exit_status == 0, compared.output


def test_operators_are_counted_and_timed(run_here):
    product = ("workload=operators", "workload.ops=[mm]", "workload.shapes=[[1,8,16,32]]", "dtype=fp32")
    outcome = run_here(*product, "pipeline=[workload,flops,benchmark]", *QUICK)
    assert (outcome.case["flops"]["model"], outcome.case["seconds"]["median"] > 0) == (2 * 8 * 16 * 32, True)


@pytest.mark.parametrize("workload", ["break_in_a_loop", "break_in_a_checkpoint"])
def test_code_left_eager_is_never_called_compiled(run_here, workload):
    outcome = run_here(*on(workload, "backward", "eager"))
    assert outcome.exit_status == 0, outcome.result["error"]
    assert not outcome.case["compile"]["compiled"]
    assert outcome.case["compile"]["reason"]


@pytest.mark.parametrize("strategy", ["whole", "piecewise", "aot"])
def test_a_strategy_works_or_is_named_as_left_out(run_here, strategy):
    outcome = run_here(*on("model", "backward", "aot_eager"), f"compile.strategy={strategy}")
    assert outcome.exit_status == 0, outcome.result["error"]
    is_left_out = f"compile.strategy={strategy}" in outcome.result["unavailable"]
    compiled = outcome.case["compile"]
    assert (compiled["strategy"], compiled["check"]["passed"]) == ("whole" if is_left_out else strategy, True)


def test_a_trace_of_this_torch_is_read(run_command, tmp_path):
    layer, inputs = torch.nn.Linear(16, 32, bias=False), torch.ones(8, 16)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(record_shapes=True, schedule=schedule) as profiler:
        for _ in range(4):
            layer(inputs).sum().backward()
            profiler.step()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    outcome = run_command("trace", "trace.json", "hydra.run.dir=traced")
    assert outcome.exit_status == 0, outcome.output
    case = json.loads((tmp_path / "traced/result.json").read_text())["cases"][0]
    # The forward product and the weight's gradient.
    assert case["flops"]["model"] == 2 * (2 * 8 * 16 * 32)


def test_a_script_is_measured(run_command, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "layer = torch.nn.Linear(16, 32, bias=False)\n"
        "optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)\n"
        "for _ in range(20):\n"
        "    layer(torch.ones(8, 16)).sum().backward()\n"
        "    optimizer.step()\n"
    )
    outcome = run_command("measure", "hydra.run.dir=measured", "--", "train.py")
    assert outcome.exit_status == 0, outcome.output
    case = json.loads((tmp_path / "measured/result.json").read_text())["cases"][0]
    assert (case["flops"]["model"], case["seconds"]["median"] > 0) == (2 * (2 * 8 * 16 * 32), True)
