"""The main job at its full size, on torch_npu's own allocator. The stand-in's memory costs nothing until written."""

import torch

from runner import api

GIB = 2**30
# torch sees 29.5 GiB of a 910B4's 32, by users' out-of-memory messages. This leaves 2.5 for CANN's workspaces.
ROOM = 27 * GIB


def test_mfu_910b_fits_a_910b4_in_every_stage(npu, tmp_path, monkeypatch):
    # No kernel writes its output, so the values are whatever the memory held.
    for verdict in ("runner.stages.compile.cases.require_passed", "runner.workloads.timed.require_finite"):
        monkeypatch.setattr(verdict, lambda *_: None)
    torch.npu.set_per_process_memory_fraction(ROOM / npu.properties()["memory"])
    quick = ["custom_ops.check=false", "benchmark.warmup=1", "benchmark.iters=2"]
    result = api.run(["+experiment=mfu_910b", "soc=910b4", *quick], tmp_path)
    assert {stage["status"] for stage in result["stages"]} == {"ok"}, result["error"]
    (case,) = result["cases"]
    assert case["reason"] is None or "above the peak" in case["reason"]  # Kernels that do nothing are quick.
    check = case["compile"]["check"]
    assert case["flops"]["model"] == 134_676_215_758_848
    assert (check["differs_from_timed"], check["work"]) == ([], case["work"])
    print(f"peak GiB: step {case['peak_memory'] / GIB:.1f}, check {check['peak_memory'] / GIB:.1f}")
    # The step holds AdamW's state and more activations than that, and the check the logits in fp32 with their gradient.
    assert 2 * case["size"]["state_bytes"] < case["peak_memory"] < 25 * GIB
    assert 2 * 16384 * 128256 * 4 < check["peak_memory"] < 24 * GIB
