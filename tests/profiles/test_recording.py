import pytest
import torch

from runner.devices.cpu import Cpu
from runner.devices.cuda import Cuda
from runner.flops.counter import count
from runner.profiles.kinds import kind_by
from runner.profiles.kineto import WORDS
from runner.profiles.recording import profile_step, record_kernels


def test_a_plain_callable_is_profiled():
    x = torch.ones(64, 64)
    profile = profile_step(Cpu(), lambda: (x @ x).relu(), counted=count(lambda: x @ x).by_operator)
    assert {row.name: row.flops for row in profile.operators} == {"aten::mm": 2 * 64**3, "aten::relu": None}
    assert profile.split["matmul"] > 0 and profile.trace is None


def test_kernels_are_the_operators_that_a_count_sees():
    x = torch.ones(8, 8)
    kernels = record_kernels(Cpu(), lambda: torch.nn.functional.linear(x, x, x[0]).relu())
    assert [kernel.operator for kernel in kernels] == ["aten::select", "aten::t", "aten::addmm", "aten::relu"]
    assert all(a.start + a.seconds <= b.start for a, b in zip(kernels, kernels[1:], strict=False))  # noqa: RUF007


def test_generated_code_is_a_kernel_too():
    compiled, x = torch.compile(lambda x: (x @ x).sin()), torch.ones(64, 64)
    compiled(x)
    assert {"aten::mm", "generated code"} <= {kernel.name for kernel in record_kernels(Cpu(), lambda: compiled(x))}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "matmul"),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", "matmul"),
        ("fmha_cutlassF_f32_aligned_64x64_rf_sm80", "attention"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("ncclDevKernel_AllReduce_Sum_bf16_RING_LL", "communication"),
        ("void cudnn::engines_precompiled::nchwToNhwcKernel<__half, __half, float>", "format_conversion"),
        ("triton_poi_fused__scaled_dot_product_flash_attention_3", None),
    ],
)
def test_the_kinds_of_nvidias_kernels(name, kind):
    assert kind_by(WORDS, name) == kind


@pytest.mark.cuda
def test_kernels_name_their_operators(tmp_path):
    x = torch.ones(256, 256, device="cuda")
    kernels = record_kernels(Cuda(), lambda: torch.nn.functional.linear(x, x).relu(), tmp_path / "trace.json")
    assert (kernels[-1].operator, kernels[0].operator) == ("aten::relu", "aten::mm")
    assert all(0 < kernel.seconds < 0.1 for kernel in kernels)
