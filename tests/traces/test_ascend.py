"""Ascend profiles: work from the shapes of kernels, from operators and from torch_npu's ranges."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.profiles.outside import outside
from tests.traces.recorded import read
from tests.traces.written import kernel_details

STATISTICS = "2,4,4096,8;2,4,4096,8"
HEADS = ";".join(["4096,2,512"] * 3)
CAUSAL = 2 * 4 * (4096 * 4097 // 2) * 4 * 128


@pytest.mark.parametrize(
    ("kernel", "flops", "is_upper_bound"),
    [
        (("MatMulV2", "32,96;48,96;48", "32,48"), 2 * 32 * 96 * 48, False),
        (("MatMulV3", "96,32;96,48", "32,48"), 2 * 32 * 96 * 48, False),
        (("BatchMatMulV2", "5,32,96;96,48", "5,32,48"), 5 * 2 * 32 * 96 * 48, False),
        (("QuantBatchMatmulV3", "32,96;3,6,16,16;48", "32,48", "ND;FRACTAL_NZ;ND"), 2 * 32 * 96 * 48, False),
        (("GroupedMatmul", "32,96;4,96,48;;4", "32,48"), 2 * 32 * 96 * 48, True),
        (("FlashAttentionScore", HEADS, f"{STATISTICS};;4096,2,512"), 2 * 4 * 4096**2 * 4 * 128, False),
        (("FlashAttentionScore", f"{HEADS};;;;2048,2048", f"{STATISTICS};;4096,2,512"), CAUSAL, True),
        (("FlashAttentionScoreGrad", f"{HEADS};4096,2,512;2048,2048;{STATISTICS}", HEADS), 2 * CAUSAL, True),
        (("FlashAttentionScore", "2,4,64,32;2,1,80,32;2,1,80,16", "2,4,64,8"), 2 * 4 * 64 * 80 * 2 * (32 + 16), False),
    ],
)
def test_the_work_of_a_kernel(kernel, flops, is_upper_bound, tmp_path):
    count = read(kernel_details(tmp_path / "kernel_details.csv", kernel)).flops
    assert (count.by_dtype, count.is_upper_bound, count.uncounted) == ({"bf16": flops}, is_upper_bound, [])


def test_a_kernel_whose_shapes_do_not_tell_is_listed(tmp_path):
    packed = "FlashAttentionScore", "64,4,32;64,4,32;64,4,32", "64,4,8;64,4,8"
    kernels = ("MatMulV2", "2,3;3,4", "2,4"), ("MatMulV3", "9,3;5,4", "3,4"), packed
    count = read(kernel_details(tmp_path / "kernel_details.csv", *kernels)).flops
    assert (count.model, len(count.uncounted)) == (2 * 2 * 3 * 4, 2)


def test_ranges_count_with_the_backward_pass_of_attention(tmp_path):
    """At Level0, with no shapes. Only the forward pass has ranges."""
    origin, events, rows = 1736408883000000, [], ["Name,Start Time(us),Duration(us)"]

    def host(name, start, length, **args):
        cat = None if "domain" in args else "cpu_op"
        events.append({"ph": "X", "cat": cat, "name": name, "tid": 1, "ts": f"{origin + start}", "dur": length})
        events[-1]["args"] = args

    def launch(name, at):
        events.append({"ph": "s", "name": "torch_to_npu", "tid": 1, "ts": f"{origin + at}", "id": (origin + at) * 1000})
        rows.append(f"{name},{origin + at},1")

    host("1000-npu_fusion_attention", 0, 9, domain="mfu_flops")
    host("npu::npu_fusion_attention", 1, 5, **{"Sequence number": 7})
    host("30-linear", 10, 9, domain="mfu_flops")
    host("NpuFusionAttentionBackward0", 21, 5, **{"Sequence number": 7, "Fwd thread id": 1})
    host("autograd::engine::evaluate_function: NpuFusionAttentionBackward0", 20, 9)
    for at, name in {2: "FlashAttentionScore", 12: "MatMulV2", 22: "FlashAttentionScoreGrad", 32: "MatMulV3"}.items():
        launch(name, at)
    (tmp_path / "trace_view.json").write_text(json.dumps(events))
    (tmp_path / "kernel_details.csv").write_text("\n".join(rows))
    count = read(tmp_path).flops
    assert (count.model, count.uncounted) == (3 * 1000 + 30, [{"op": "MatMulV3", "calls": 1}])


def write_database(path, strings, more=""):
    """One kernel of 10 µs. The first seven strings describe it."""
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"""
            CREATE TABLE STRING_IDS (id, value);
            CREATE TABLE TASK (globalTaskId, connectionId, startNs, endNs, deviceId);
            CREATE TABLE COMPUTE_TASK_INFO (globalTaskId, name, opType, taskType, inputShapes, inputDataTypes,
                inputFormats, outputShapes, outputFormats);
            INSERT INTO TASK VALUES (1, 1, 50000, 60000, 0);
            INSERT INTO COMPUTE_TASK_INFO VALUES (1, 0, 0, 1, 2, 3, 4, 5, 6);
            {more}
        """)
        database.executemany("INSERT INTO STRING_IDS VALUES (?, ?)", enumerate(strings))
        database.commit()
    return path


def test_a_range_in_a_database_counts_what_shapes_cannot(tmp_path):
    kernel = ["FusedInferAttentionScore", "MIX_AIC", '"1,8"', "FLOAT16", "ND", '"1,8"', "ND"]
    name = "npu_fused_infer_attention_score"
    tables = """
        CREATE TABLE PYTORCH_API (startNs, endNs, globalTid, connectionId, name, sequenceNumber, fwdThreadId,
            inputDtypes, inputShapes, type);
        INSERT INTO PYTORCH_API VALUES ('2000', '3000', 4294967303, 0, 7, -1, 0, NULL, NULL, 50001);
        CREATE TABLE CONNECTION_IDS (id, connectionId);
        INSERT INTO CONNECTION_IDS VALUES (0, 1);
        CREATE TABLE MSTX_EVENTS (startNs, endNs, message, globalTid, domainId);
        INSERT INTO MSTX_EVENTS VALUES (1000, 4000, 8, 4294967303, 9);
    """
    count = read(write_database(tmp_path / "a.db", [*kernel, f"npu::{name}", f"640-{name}", "mfu_flops"], tables)).flops
    assert (count.by_dtype, count.uncounted) == ({"fp16": 640}, [])


def test_a_database_with_the_chips_cores_and_clock(run_here, tmp_path):
    top = tmp_path / "host_1_20260101000000000_ascend_pt"
    for folder in ("ASCEND_PROFILER_OUTPUT", "PROF_1/device_0"):
        (top / folder).mkdir(parents=True)
    (top / "PROF_1/device_0/info.json.0").write_text('{"DeviceInfo": [{"ai_core_num": 20, "aic_frequency": "1800"}]}')
    strings = ["MatMulV2", "AI_CORE", '"1000,1000;1000,1000"', "DT_BF16;DT_BF16", "ND;ND", '"1000,1000"', "ND"]
    write_database(top / "ASCEND_PROFILER_OUTPUT/ascend_pytorch_profiler_0.db", strings)
    case = run_here("workload=trace", f"workload.path={top}").case
    assert case["mfu"] == pytest.approx(2 * 1000**3 / 10e-6 / (20 * 1800e6 * 8192), rel=1e-3)


@pytest.mark.parametrize("file", ["", "kernel_details.csv"])
def test_a_real_step_of_alexnet(file):
    """The layers are torchvision's, on 32 images. The first needs no gradient of its input."""
    first = 55**2 * 64 * 3 * 11**2
    convolutions = 27**2 * 192 * 64 * 25 + 13**2 * 9 * (384 * 192 + 256 * 384 + 256 * 256)
    linear = 4096 * (9216 + 4096 + 1000)
    count = read(outside("ascend/alexnet_ddp_level1") / file).flops
    assert count.by_dtype == {"tf32": 64 * (2 * first + 3 * convolutions), "fp32": 64 * 3 * linear}
    assert (count.is_upper_bound, count.uncounted) == (bool(file), [])


def test_op_summary_reads_as_kernel_details():
    ours, msprofs = (read(outside("ascend/names_2023") / name) for name in ("kernel_details.csv", "op_summary_1.csv"))
    assert (ours.flops, ours.profile.split) == (msprofs.flops, pytest.approx(msprofs.profile.split))
