import itertools
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from runner.stages.flops import count
from tests.flops.devices import backward_of, on_each_device, tensors

seeded = settings(max_examples=30, derandomize=True, deadline=None, database=None)

# A function, the shapes of its arguments, and its multiply-adds.
PRODUCTS = {
    "mm": (torch.mm, [(3, 4), (4, 5)], 3 * 4 * 5),
    "mm into out": (lambda a, b, out: torch.mm(a, b, out=out), [(3, 4), (4, 5), (3, 5)], 3 * 4 * 5),
    "mv": (torch.mv, [(16, 16), (16,)], 256),
    "dot": (torch.dot, [(7,), (7,)], 7),
    "vdot": (torch.vdot, [(7,), (7,)], 7),
    "addmv": (torch.addmv, [(3,), (3, 4), (4,)], 12),
    "addmv_": (torch.Tensor.addmv_, [(3,), (3, 4), (4,)], 12),
    "addr": (torch.addr, [(3, 4), (3,), (4,)], 12),
    "addmm_": (torch.Tensor.addmm_, [(3, 5), (3, 4), (4, 5)], 60),
    "addbmm": (torch.addbmm, [(3, 5), (2, 3, 4), (2, 4, 5)], 120),
    "baddbmm_": (torch.Tensor.baddbmm_, [(2, 3, 5), (2, 3, 4), (2, 4, 5)], 120),
    "addmm with activation": (torch._addmm_activation, [(5,), (3, 4), (4, 5)], 60),
    "broadcast": (torch.matmul, [(2, 1, 3, 4), (6, 4, 5)], 2 * 6 * 60),
    "einsum": (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [(2, 3, 4), (2, 5, 4)], 120),
    "tensordot": (torch.tensordot, [(3, 4, 5), (4, 5, 6)], 3 * 20 * 6),
    "linear": (F.linear, [(2, 3, 4), (5, 4), (5,)], 120),
    "bilinear": (F.bilinear, [(2, 3), (2, 4), (5, 3, 4)], 2 * 5 * 3 * 4),
    "distances": (torch.cdist, [(3, 4), (5, 4)], 60),
    "triangular solve": (partial(torch.linalg.solve_triangular, upper=True), [(4, 4), (4, 5)], 4 * 4 * 5 // 2),
    "empty": (torch.mm, [(0, 4), (4, 5)], 0),
}


@on_each_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_kind_of_product(device, mode):
    for name, (function, shapes, multiply_adds) in PRODUCTS.items():
        with mode():
            arguments = tensors(device, *shapes)
            counted = count(lambda: function(*arguments))  # noqa: B023
        assert (counted.model, counted.uncounted) == (2 * multiply_adds, []), name


@seeded
@given(st.data())
def test_matmul_against_its_own_sum(data):
    """With ones for operands, the result adds up to the multiply-adds made."""
    inner = data.draw(st.integers(1, 4))
    batch = data.draw(st.lists(st.integers(1, 3), max_size=2))

    def operand(is_left):
        if data.draw(st.booleans()):
            return torch.ones(inner)
        own = [size if data.draw(st.booleans()) else 1 for size in batch[data.draw(st.integers(0, 2)) :]]
        outer = data.draw(st.integers(1, 4))
        return torch.ones(*own, *((outer, inner) if is_left else (inner, outer)))

    a, b = operand(True), operand(False)
    for mode, device in itertools.product([torch.no_grad, torch.inference_mode], ["cpu", "meta"]):
        with mode():
            assert count(lambda: a.to(device) @ b.to(device)).model == 2 * (a @ b).sum()  # noqa: B023


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_grouped_product_and_its_gradients(device, dtype):
    x, weights = tensors(device, (32, 16), (2, 16, 16), dtype=dtype, requires_grad=True)
    ends = torch.tensor([16, 32], dtype=torch.int32).to(device)
    assert count(lambda: torch._grouped_mm(x, weights, ends)).model == 16_384
    assert count(backward_of(lambda: torch._grouped_mm(x, weights, ends).square())).model == 3 * 16_384


@on_each_device
def test_rows_past_the_last_group_do_not_count(device):
    x, weights = tensors(device, (32, 16), (2, 16, 16), dtype=torch.bfloat16)
    ends = torch.tensor([8, 24], dtype=torch.int32)
    assert count(lambda: torch._grouped_mm(x, weights, ends.to(device))).model == 2 * 24 * 16 * 16


@on_each_device
def test_int8_and_fp8_products_keep_their_formats(device):
    a, b = tensors(device, (32, 16), (32, 16))
    scale = torch.ones((), device=device)

    def step():
        torch._int_mm(a.to(torch.int8), b.to(torch.int8).t())
        a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        torch._scaled_mm(a8, b8.t(), scale, scale, out_dtype=torch.bfloat16)
        a.half() @ b.half().t()

    assert count(step).by_dtype == dict.fromkeys(["int8", "fp8", "fp16"], 2 * 32 * 16 * 32)


def test_weight_only_products_count_in_the_format_of_the_activations():
    x = torch.randn(4, 64, dtype=torch.bfloat16)
    int8 = torch.ones(32, 64, dtype=torch.int8)
    int4 = torch._convert_weight_to_int4pack_for_cpu(int8.int(), 2)
    scales = torch.ones(2, 32, 2, dtype=torch.bfloat16)
    expected = {"bf16": 2 * 4 * 64 * 32}
    assert count(lambda: torch._weight_int8pack_mm(x, int8, scales[0, :, 0].contiguous())).by_dtype == expected
    assert count(lambda: torch._weight_int4pack_mm_for_cpu(x, int4, 32, scales)).by_dtype == expected


def test_quantised_modules_with_packed_weights():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantised = torch.ao.nn.quantized
        image = torch.quantize_per_tensor(torch.randn(1, 4, 6, 6), 0.1, 0, torch.quint8)
        line = torch.quantize_per_tensor(torch.randn(1, 4, 6), 0.1, 0, torch.quint8)
        for module, x, multiply_adds in [
            (quantised.Linear(6, 5), line, 4 * 6 * 5),
            (quantised.Conv2d(4, 8, 3, stride=2, padding=1), image, 8 * 9 * 4 * 9),
            (quantised.Conv1d(4, 8, 3, padding=1), line, 8 * 6 * 4 * 3),
            (quantised.dynamic.Linear(6, 5), torch.randn(4, 6), 4 * 6 * 5),
            (quantised.dynamic.LSTM(6, 5), torch.randn(3, 2, 6), 6 * 4 * 5 * 11),
            (quantised.dynamic.GRUCell(6, 5), torch.randn(2, 6), 2 * 3 * 5 * 11),
        ]:
            counted = count(lambda: module(x))  # noqa: B023
            assert (counted.by_dtype, counted.uncounted) == ({"int8": 2 * multiply_adds}, []), module


def test_a_sparse_operand_counts_what_it_stores():
    sparse, dense = torch.eye(8).to_sparse(), torch.randn(8, 5)
    assert count(lambda: torch.sparse.mm(sparse, dense)).model == 2 * 8 * 5


def test_a_complex_multiply_add_is_four_real_ones():
    a, b = tensors("cpu", (3, 4), (4, 5), dtype=torch.complex64)
    assert count(lambda: a @ b).by_dtype == {"fp32": 8 * 60}


@on_each_device
def test_only_needed_gradients_count(device):
    """LoRA: a frozen weight gets none, and neither does the first layer's input."""
    frozen, down, up = (nn.Linear(*sizes, bias=False, device=device) for sizes in [(16, 16), (16, 2), (2, 16)])
    frozen.requires_grad_(False)
    (x,) = tensors(device, (4, 16))
    counted = count(backward_of(lambda: frozen(x) + up(down(x))))
    thin = 2 * 4 * 16 * 2
    assert counted.by_phase == {"forward": 2 * 4 * 16 * 16 + 2 * thin, "backward": 3 * thin}


@on_each_device
def test_bilinear_backward(device):
    layer = nn.Bilinear(3, 4, 5, device=device)
    a, b = tensors(device, (2, 3), (2, 4), requires_grad=True)
    assert count(backward_of(layer, a, b)).model == 4 * 2 * (2 * 3 * 4 * 5)


@on_each_device
def test_depthwise_convolution_and_both_gradients(device):
    layer = nn.Conv2d(8, 8, 3, padding=1, groups=8, device=device)
    (x,) = tensors(device, (1, 8, 8, 8), requires_grad=True)
    assert count(backward_of(layer, x)).model == 27_648


@seeded
@given(st.data())
def test_convolutions_against_a_loop_over_taps(data):
    def draw(least, most):
        return data.draw(st.integers(least, most))

    rank, groups, batch, transposed = draw(1, 3), draw(1, 3), draw(1, 2), data.draw(st.booleans())
    kernel, stride, dilation = ([draw(1, 2) for _ in range(rank)] for _ in range(3))
    ins, outs, padding = groups * draw(1, 2), groups * draw(1, 2), [draw(0, 1) for _ in range(rank)]
    kind = getattr(nn, f"Conv{'Transpose' if transposed else ''}{rank}d")
    layer = kind(ins, outs, kernel, stride, padding, dilation=dilation, groups=groups)
    x = torch.randn(batch, ins, *[draw(3, 4) for _ in range(rank)], requires_grad=data.draw(st.booleans()))
    positions = (x if transposed else layer(x)).shape[2:]
    loops = [batch, *positions, *kernel, groups, ins // groups, outs // groups]
    multiply_adds = sum(1 for _ in itertools.product(*map(range, loops)))
    for device in ("cpu", "meta"):
        counted = count(backward_of(layer.to(device), x.detach().to(device).requires_grad_(x.requires_grad)))
        assert (counted.model, counted.uncounted) == (2 * multiply_adds * (2 + x.requires_grad), [])


@pytest.mark.cuda
def test_quantised_products_that_only_cuda_has():
    x = torch.randn(32, 256, dtype=torch.bfloat16, device="cuda")
    packed = torch._convert_weight_to_int4pack(torch.ones(64, 128, dtype=torch.uint8, device="cuda"), 2)
    scales = torch.ones(8, 64, 2, dtype=torch.bfloat16, device="cuda")
    assert count(lambda: torch._weight_int4pack_mm(x, packed, 32, scales)).by_dtype == {"bf16": 2 * 32 * 256 * 64}
    if torch.cuda.get_device_capability() == (9, 0):
        a, b = x.to(torch.float8_e4m3fn), torch.randn(2, 64, 256, device="cuda").to(torch.float8_e4m3fn).mT
        by_row, by_column = torch.ones(32, device="cuda"), torch.ones(2, 64, device="cuda")
        ends = torch.tensor([16, 32], dtype=torch.int32, device="cuda")
        counted = count(lambda: torch._scaled_grouped_mm(a, b, by_row, by_column, ends, out_dtype=torch.bfloat16))
        assert counted.by_dtype == {"fp8": 2 * 32 * 256 * 64}
