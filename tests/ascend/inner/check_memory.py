"""The main job at its full size, on torch_npu's own allocator. The stand-in's memory costs nothing until written."""

from unittest.mock import Mock

import pytest
import torch

from runner import api
from runner.errors import NoCompilerError

GIB = 2**30
# torch sees 29.5 GiB of a 910B4's 32, by users' out-of-memory messages. This leaves 2.5 for CANN's workspaces.
ROOM = 27 * GIB
FLOPS_OF_A_SEQUENCE = 134_676_215_758_848 // 4
QUICK = ["custom_ops.check=false", "benchmark.warmup=1", "benchmark.iters=2"]


@pytest.fixture
def main_job(npu, tmp_path, monkeypatch):
    # No kernel writes its output, so the values are whatever the memory held.
    for verdict in ("runner.stages.compile.cases.require_passed", "runner.workloads.timed.require_finite"):
        monkeypatch.setattr(verdict, lambda *_: None)

    def run(room, *overrides):
        torch.npu.set_per_process_memory_fraction(room / npu.properties()["memory"])
        result = api.run(["+experiment=mfu_910b", "soc=910b4", *QUICK, *overrides], tmp_path)
        assert {stage["status"] for stage in result["stages"]} == {"ok"}, result["error"]
        (case,) = result["cases"]
        assert case["reason"] is None or "above the peak" in case["reason"]  # Kernels that do nothing are quick.
        return case

    return run


def test_mfu_910b_fits_a_910b4_in_every_stage(main_job):
    case = main_job(ROOM)
    check = case["compile"]["check"]
    assert (case["work"]["batch"], case["flops"]["model"]) == (4, 4 * FLOPS_OF_A_SEQUENCE)
    assert (check["differs_from_timed"], check["work"]) == ([], case["work"])
    print(f"peak GiB: step {case['peak_memory'] / GIB:.1f}, check {check['peak_memory'] / GIB:.1f}")
    # The step holds AdamW's state and more activations than that, and the check the logits in fp32 with their gradient.
    assert 2 * case["size"]["state_bytes"] < case["peak_memory"] < 25 * GIB
    assert 2 * 16384 * 128256 * 4 < check["peak_memory"] < 24 * GIB


@pytest.mark.parametrize(("room", "batch"), [(ROOM, 1), (58 * GIB, 2)], ids=["910B4", "910B2"])
def test_without_triton_it_takes_the_batch_that_fits_and_says_so(main_job, monkeypatch, caplog, room, batch):
    monkeypatch.setattr("runner.optimize.providers.fused.find_spec", lambda name: None)
    monkeypatch.setattr("runner.devices.npu.Npu.load_compiler", Mock(side_effect=NoCompilerError("It is absent.")))
    case = main_job(room, "benchmark.profile=false")
    assert case["compile"]["compiled"] is False
    assert (case["work"]["batch"], case["tokens"], case["swaps"]) == (batch, batch * 4096, [])
    assert case["flops"]["model"] == batch * FLOPS_OF_A_SEQUENCE
    assert f"has a batch of {batch}, since 4 does not fit" in caplog.text
    print(f"peak GiB: eager step of batch {batch} {case['peak_memory'] / GIB:.1f}")
