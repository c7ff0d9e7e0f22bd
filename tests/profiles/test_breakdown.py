"""What is made of a profiler's records."""

import random

import pytest

from runner.profiles.breakdown import break_down
from runner.profiles.events import Kernel
from runner.profiles.kinds import kind_of
from runner.results.records import OperatorCount


@pytest.mark.parametrize(
    ("name", "operator", "kind"),
    [
        ("kernel", "aten::addmm", "matmul"),
        ("kernel", "aten::_scaled_mm", "matmul"),
        ("kernel", "aten::convolution_backward", "matmul"),
        ("aclnnMatmul_MatMulCommon_MatMulV2", None, "matmul"),
        ("kernel", "aten::_scaled_dot_product_cudnn_attention_backward", "attention"),
        ("gloo:all_reduce", None, "communication"),
        ("kernel", "aten::gamma", "other"),
        ("triton_poi_fused__scaled_dot_product_flash_attention_mm_3", None, "other"),
        ("rotate", "mine::attention_block", "other"),
    ],
)
def test_kinds(name, operator, kind):
    assert kind_of(Kernel(name, 0, 1, operator)) == kind


def test_communication_counts_only_where_it_is_exposed():
    kernels = [Kernel("gemm", 0, 4), Kernel("all_reduce", 3, 3), Kernel("add", 7, 1)]
    split = break_down(kernels, 10, {}).split
    assert split == {"matmul": 4, "attention": 0, "other": 1, "communication": 2, "idle": 3}


@pytest.mark.parametrize("seed", range(20))
def test_the_split_sums_to_the_step_however_kernels_overlap(seed):
    draw = random.Random(seed)
    starts = sorted(draw.randrange(90) for _ in range(20))
    kernels = [Kernel(draw.choice(["gemm", "attn", "add", "allreduce"]), at, draw.randint(1, 9)) for at in starts]
    busy = {moment for kernel in kernels for moment in range(kernel.start, kernel.start + kernel.seconds)}
    split = break_down(kernels, 100, {}).split
    assert split["idle"] == 100 - len(busy) and sum(split.values()) == 100


def test_flops_are_joined_only_to_the_calls_that_they_describe():
    kernels = [Kernel("a", 0, 3, "aten::mm", 1), Kernel("b", 3, 1, "aten::mm", 1), Kernel("a", 4, 2, "aten::bmm", 2)]
    counted = {"aten::mm": OperatorCount(calls=1, flops=80), "aten::bmm": OperatorCount(calls=2, flops=50)}
    rows = break_down(kernels, 6, counted).operators
    assert [(row.name, row.seconds, row.flops) for row in rows] == [
        ("aten::mm", 4, 80),
        ("aten::bmm", 2, None),
    ]


def test_flops_are_not_joined_where_another_operator_took_part_of_the_work():
    kernels = [Kernel("a", 0, 3, "aten::mm", 1), Kernel("a", 3, 1, "aten::addmm", 2)]
    rows = break_down(kernels, 4, {"aten::mm": OperatorCount(calls=1, flops=80)}).operators
    assert [row.flops for row in rows] == [None, None]


def test_only_the_kernels_of_attention_are_booked_as_attention():
    kernels = [
        Kernel("flash_fwd", 0, 5, "aten::_scaled_dot_product_cudnn_attention", 1),
        Kernel("gemm", 5, 2, "mfu_runner::attention_inputs", 2),
        Kernel("mfu_runner::attention_inputs_backward", 7, 1, "mfu_runner::attention_inputs_backward", 3),
    ]
    counted = {
        "aten::scaled_dot_product_attention" + end: OperatorCount(calls=1, flops=80) for end in ("", "_backward")
    }
    profile = break_down(kernels, 8, counted)
    assert [(row.name, row.seconds, row.flops) for row in profile.operators] == [
        ("aten::scaled_dot_product_attention", 5, 80),
        ("mfu_runner::attention_inputs", 2, None),
        ("mfu_runner::attention_inputs_backward", 1, None),
    ]
    assert profile.split["attention"] == 5
