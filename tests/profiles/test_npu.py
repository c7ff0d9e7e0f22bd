"""The reader of the NPU profiler's files. tests/ascend/ has the files from torch_npu's own parser."""

import json

import pytest

from runner.analysis.answers import derive
from runner.config.composer import Composer
from runner.profiles.ascend.labels import kernel_label
from runner.profiles.npu import read_output
from runner.profiles.sources import Recorded
from runner.results.records import Count, Profile, Timing
from runner.results.result import CaseResult, DeviceInfo, Presets, Result

HEADERS = {
    "2.13": "Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Wait Time(us),Block Num",
    "2.7": "Step Id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Wait Time(us),Block Dim",
}
ROWS = """
0,aclnnMatmul_MatMulCommon_MatMulV2,MatMulV2,AI_CORE,1798797482306030.125\t,40.5,0,20
0,aclnnMatmul_CastAiCore_Cast,Cast,AI_VECTOR_CORE,1798797482306020.001\t,2.25,0,40
0,aclnnFlashAttentionScore_FlashAttentionScore_FlashAttentionScore,FlashAttentionScore,MIX_AIC,1798797482306100.000\t,9,0,20
0,triton_poi_fused_matmul_0,triton_poi_fused_matmul_0,AI_VECTOR_CORE,1798797482306200.000\t,1,0,40
0,hcom_allReduce__503_0_1,hcom_allReduce_,COMMUNICATION,1798797482306300.000\t,70,0,0
0,aclnnAdd_AddAiCore_Add,Add,AI_VECTOR_CORE,N/A,N/A,N/A,0
"""


def host(name, start, microseconds, thread=1):
    return {
        "ph": "X",
        "cat": "cpu_op",
        "name": name,
        "tid": thread,
        "ts": f"17987974823060{start:02}.000",
        "dur": microseconds,
    }


def flow(start, kernel_start, thread=1):
    return {"ph": "s", "name": "torch_to_npu", "id": kernel_start, "tid": thread, "ts": f"17987974823060{start:02}.000"}


@pytest.mark.parametrize("header", HEADERS.values(), ids=HEADERS)
def test_kernels_keep_their_nanoseconds_and_find_their_operators(header, tmp_path):
    (tmp_path / "kernel_details.csv").write_text(header + ROWS)
    events = [
        *(host("aten::linear", 1, 9), host("aten::matmul", 2, 7), host("aclnnMatmul", 3, 1)),
        *(flow(3, 1798797482306020001), flow(3, 1798797482306030125)),
        *(host("autograd::engine::evaluate_function: A", 1, 9, 2), host("npu::attention", 4, 1, 2)),
        *(flow(4, 1798797482306100000, 2), host("triton_poi_fused_matmul_0", 11, 1), flow(11, 1798797482306200000)),
    ]
    (tmp_path / "trace_view.json").write_text(json.dumps(events))
    cast, product, attention, *_ = kernels = read_output(Recorded(), tmp_path, name_operators=True).kernels
    assert [kernel.kind for kernel in kernels] == ["other", "matmul", "attention", None, "communication"]
    assert [kernel.operator for kernel in kernels] == ["aten::matmul", "aten::matmul", "npu::attention", None, None]
    assert (cast.start, product.start) == (0, 10.124e-6)
    assert cast.call == product.call != attention.call
    assert cast.seconds + product.seconds == pytest.approx(42.75e-6)


def test_a_profile_that_failed_has_no_kernels(tmp_path):
    assert read_output(Recorded(), tmp_path, name_operators=True).kernels == []


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("RINGMLAPrefillBF16Kernel", "attention"),
        ("aclnnFlashAttentionScoreGrad_FlashAttentionScoreGrad_FlashAttentionScoreGrad", "attention"),
        ("MoeDistributeDispatchV2", "communication"),
        ("MoeDistributeCombineV2", "communication"),
        ("AivKernel", "communication"),
        ("DispatchFFNCombine", "matmul"),
        ("AllGatherMatmul", "matmul"),
        ("aclnnMatmul_TransData_TransData", "format_conversion"),
        ("trans_TransData_12", "format_conversion"),
        ("aclnnMatmul_MemSet_MemSet", "other"),
    ],
)
def test_a_kernels_own_name_gives_its_kind(name, kind):
    assert kernel_label(name).kind == kind


@pytest.mark.parametrize(("rated", "hertz"), [(None, 1500e6), (1650e6, 1650e6)])
def test_the_profiles_clock_sets_the_peak_where_the_driver_told_none(rated, hertz):
    (chip,) = (soc for soc in Composer().presets if soc.name == "910B4")
    count, profile = Count(10**14, by_dtype={"bf16": 10**14}), Profile(clock_hz=1500e6)
    case = CaseResult(name="step", status="ok", role="measured", flops=count, seconds=Timing(1), profile=profile)
    device = DeviceInfo("npu", extra={"rated_clock_hz": rated})
    derive(Result(status="ok", cases=[case], device=device, presets=Presets(None, chip)))
    assert case.mfu == pytest.approx(1e14 / (20 * hertz * 8192))
