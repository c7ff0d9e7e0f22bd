import json
import subprocess
import sys

from tests.sample_code import LINEAR, PROBE

TIMED = ("benchmark.warmup=1", "benchmark.iters=3", "benchmark.metrics=[latency]")
# Two 16 x 16 layers on 4 rows: forward, both weight gradients, and the second layer's input gradient.
FLOPS_OF_A_RANK = 5 * 2 * 4 * 16 * 16


def check_two_ranks(result):
    (case,) = result["cases"]
    assert (result["status"], result["device"]["count"], result["teardown"]["leaks"]) == ("ok", 2, [])
    assert case["flops"]["model"] == 2 * FLOPS_OF_A_RANK
    assert len(case["seconds"]["by_rank"]) == 2
    assert case["seconds"]["median"] >= max(case["seconds"]["by_rank"])
    assert case["profile"]["split"]["communication"] > 0


def test_ddp_and_fsdp2_on_two_gloo_ranks_and_a_rank_that_dies(run_command):
    settings = ("device=cpu", *LINEAR, *TIMED, *PROBE, "workload.step=train", "distributed.ranks=2")
    compiled = ("pipeline=[workload,probe,flops,compile,benchmark]", "compile.backend=aot_eager")
    axes = ("distributed.strategy=ddp,fsdp2,ddp", "probe.then=nothing,nothing,SIGSEGV")
    paired = "sweep.paired=[distributed.strategy,probe.then]"
    outcome = run_command("-m", *settings, *compiled, "probe.after_changes=0", "probe.only_rank=1", *axes, paired)
    ddp, fsdp2, dead = (json.loads(path.read_text()) for path in sorted(outcome.folder.glob("*/result.json")))
    assert dead["status"] == "crashed"
    assert dead["error"]["message"].startswith("Rank 1 was killed by SIGSEGV")
    assert (ddp["error"], fsdp2["error"]) == (None, None)
    check_two_ranks(ddp)
    check_two_ranks(fsdp2)


def test_under_torchrun_rank_0_writes_the_one_result(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = ("device=cpu", *LINEAR, *TIMED, "workload.step=train", "distributed.strategy=ddp")
    command = [*torchrun, "-m", "runner", *settings, "pipeline=[workload,flops,benchmark]"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    (path,) = tmp_path.rglob("result.json")
    check_two_ranks(json.loads(path.read_text()))
