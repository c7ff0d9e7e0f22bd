"""The main job on the real npu device code and the real NPU Inductor. Values and times mean nothing there."""

import json
from pathlib import Path

import pytest

from runner.optimize.compile.watch import SPANS
from tests.ascend.stand_in import environment, logged

STAGES = ["inductor", "workload", "custom_ops", "flops", "compile", "benchmark", "predict"]
QUICK = ("benchmark.warmup=0", "benchmark.iters=2")


def test_mfu_910b_goes_through_every_stage_on_a_910b3(run_command, tmp_path):
    log = tmp_path / "calls.tsv"
    small = ("workload=tiny", "workload.config.num_hidden_layers=2", "custom_ops.fuse_from=1", "flops.ranges=true")
    # No kernel writes its output. Fresh memory is all zeros, so the accuracy checks run and find no difference.
    env = environment(log=log) | {"PYTORCH_NO_NPU_MEMORY_CACHING": "1"}
    outcome = run_command("+experiment=mfu_910b", *small, *QUICK, env=env, timeout=3000)
    assert outcome.exit_status == 0, outcome.output
    result, case = outcome.result, outcome.case
    assert [(stage["name"], stage["status"]) for stage in result["stages"]] == [(name, "ok") for name in STAGES]
    assert (result["teardown"]["clean"], result["teardown"]["leaks"]) == (True, [])

    assert (result["device"]["kind"], result["device"]["name"]) == ("npu", "Ascend910B3")
    assert (result["soc"], case["role"], case["bound"]["soc"]) == (
        {"name": "910B2", "present": False},
        "measured",
        "910B2",
    )
    # Some releases of transformers make the rotary table with a small fp32 matmul, which has a lower peak.
    assert (result["peak"]["soc"], result["peak"]["flops"]) == ("910B3", pytest.approx(20 * 1800e6 * 8192, rel=1e-4))
    assert case["mfu"] == pytest.approx(case["flops"]["model"] / case["seconds"]["median"] / result["peak"]["flops"])
    assert (case["flops"]["uncounted"], case["cpu_fallbacks"]) == ([], [])
    ranges = [message for domain, message in logged(log, "range_start") if domain == "mfu_flops"]
    assert sum(int(message.partition("-")[0]) for message in ranges) >= case["flops"]["model"]

    assert case["swaps"]
    assert all(swap["ran"] for swap in case["swaps"])
    # Only a torch_npu that cannot trace attention breaks the graph, and only there.
    breaks = [Path(entry["where"]).name.partition(":")[0] for entry in case["compile"]["breaks"]]
    expected = (False, ["sdpa_attention.py"]) if "compiling attention" in result["unavailable"] else (True, [])
    assert (case["compile"]["backend"], case["compile"]["compiled"], breaks) == ("inductor", *expected)
    assert not result["unavailable"] or "STAND_IN_TORCH_NPU" in env
    assert SPANS in result["unavailable"] or any(
        "torch_npu" in path.read_text() for path in outcome.stage_folder("compile").glob("**/inductor_output*.py")
    )
    launched = {name for name, _ in logged(log, "kernel")}
    assert any(name.startswith("triton_") for name in launched)
    assert any("FlashAttentionScoreGrad" in name for name in launched)

    assert min(case["profile"]["split"]["matmul"], case["profile"]["split"]["attention"]) > 0
    assert json.loads((outcome.stage_folder("benchmark") / case["profile"]["trace"]).read_text())
    assert "Ascend910B3" in (outcome.folder / "report.html").read_text()


def test_kernel_times_are_summed_per_call_and_a_fallback_is_named(run_command, tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\n\ndef build(device, dtype):\n"
        "    return lambda x: torch.special.bessel_j0(x @ x + x), (torch.ones(64, 64).to(device),)\n"
    )
    workload = ("workload=callable", "workload.target=model.py:build", "pipeline=[workload,benchmark]", "dtype=fp32")
    outcome = run_command(*workload, *QUICK, "benchmark.mode=kernel", "benchmark.profile=false", env=environment())
    assert outcome.exit_status == 0, outcome.output
    # The stand-in msprof gives each of the two kernels a microsecond.
    assert outcome.case["seconds"]["samples"] == pytest.approx([2e-6, 2e-6])
    assert outcome.case["cpu_fallbacks"] == ["aten::special_bessel_j0"]
    assert "bessel_j0" in outcome.output


def test_two_ranks_meet_over_hccl(run_command, tmp_path):
    log = tmp_path / "calls.tsv"
    sharded = ("workload.step=train", "distributed.strategy=fsdp2", "distributed.ranks=2")
    stages = ("pipeline=[workload,benchmark]", "benchmark.profile=false", "workload.config.num_hidden_layers=2")
    outcome = run_command(*sharded, *stages, *QUICK, env=environment(devices=2, log=log))
    assert outcome.exit_status == 0, outcome.output
    assert (outcome.result["device"]["count"], outcome.result["teardown"]["leaks"]) == (2, [])
    assert ("HcclAllGather", "") in logged(log, "collective")


def test_a_second_run_builds_no_kernel_again(run_command, tmp_path):
    small = ("workload=tiny", "workload.config.num_hidden_layers=2", "workload.step=backward", "custom_ops=fused")
    # Sizes of the kernels' own examples, so that the check and the step use the same builds.
    small += ("custom_ops.fuse_from=1", "workload.config.vocab_size=336", "workload.batch=1", "workload.seq=144")
    compiled = ("pipeline=[workload,custom_ops,compile]", "compile.backend=eager", "compile.check=false")
    env = environment() | {"PYTORCH_NO_NPU_MEMORY_CACHING": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    built = []
    for _ in range(2):
        outcome = run_command(*small, *compiled, env=env)
        assert outcome.exit_status == 0, outcome.output
        built.append(set(tmp_path.glob("cache/**/triton/*")))
    assert {op["check"].get("remembered") for op in outcome.facts("custom_ops")["ops"]} >= {True}
    assert built[1] == built[0]
