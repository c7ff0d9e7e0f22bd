"""From a call of an operator to its kernels."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from runner.predict.calibration import recorded_calls
from runner.predict.kernels import Attention, GroupedMatmul, Matmul, MemoryBound


def kernels(work):
    with recorded_calls(keep=False) as calls:
        work()
    return [kernel for call in calls for kernel in call.kernels]


def empty(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=grad)


def test_a_linear_layer_is_three_matmuls_in_three_layouts():
    x, weight, grad = empty(6, 10, grad=True), empty(20, 10, grad=True), empty(6, 20)
    found = kernels(lambda: torch.autograd.grad(F.linear(x, weight), (x, weight), grad))
    assert set(found) == {Matmul(6, 20, 10), Matmul(6, 10, 20, layout="nn"), Matmul(20, 10, 6, layout="tn")}


@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_a_convolution_has_the_flops_that_torch_counts(convolve):
    image, weight = empty(2, 8, 12, 12, grad=True), empty(8, 8, 3, 3, grad=True)

    def work():
        torch.autograd.grad(convolve(image, weight, stride=2).sum(), (image, weight))

    with FlopCounterMode(display=False) as counter:
        work()
    assert sum(kernel.flops for kernel in kernels(work)) == counter.get_total_flops()


def test_attention_keeps_its_shape_and_direction():
    query, key = torch.ones(2, 4, 16, 8, requires_grad=True), torch.ones(2, 4, 16, 8)
    found = kernels(lambda: F.scaled_dot_product_attention(query, key, key, is_causal=True).sum().backward())
    expected = [Attention(2, 4, 4, 16, 16, 8, "fp32", causal=True, backward=backward) for backward in (False, True)]
    assert [kernel for kernel in found if isinstance(kernel, Attention)] == expected


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped matmul")
@pytest.mark.parametrize(("rows", "expected"), [(64, GroupedMatmul(8, 8, 32, 16)), (2, GroupedMatmul(2, 1, 32, 16))])
def test_experts_share_the_rows_and_an_idle_one_reads_nothing(rows, expected):
    x, weights, offsets = empty(rows, 16), empty(8, 32, 16), empty(8, dtype=torch.int32)
    assert kernels(lambda: F.grouped_mm(x, weights.mT, offs=offsets)) == [expected]


X, ROW, IDS = empty(100, 64), empty(64), empty(10, dtype=torch.int64)
WHOLE = 100 * 64 * 2


@pytest.mark.parametrize(
    ("work", "kind", "moved", "row"),
    [
        (lambda: X + X, "pointwise", 3 * WHOLE, 0),
        (lambda: X * ROW, "strided", 2 * WHOLE + 128, 0),
        (lambda: -X[:, :32], "strided", WHOLE, 0),
        (lambda: X.t().contiguous(), "transpose", 2 * WHOLE, 0),
        (lambda: X.float(), "cast", 3 * WHOLE, 0),
        (lambda: torch.zeros_like(X), "fill", WHOLE, 0),
        (lambda: X.sum(1), "reduction", WHOLE + 200, 64),
        (lambda: X.sum(0), "column_reduction", WHOLE + 128, 100),
        (lambda: X.softmax(-1), "softmax", 2 * WHOLE, 64),
        (lambda: F.embedding(IDS, X), "index", 2 * 10 * 128 + 80, 0),
    ],
)
def test_the_class_and_bytes_of_memory_bound_work(work, kind, moved, row):
    (found,) = kernels(work)
    assert isinstance(found, MemoryBound)
    assert (found.kind, found.bytes, found.row) == (kind, moved, row)


def test_views_and_allocations_launch_nothing():
    assert kernels(lambda: (X.view(-1), X.t(), X.detach(), torch.empty_like(X), X[:0] + 1)) == []
