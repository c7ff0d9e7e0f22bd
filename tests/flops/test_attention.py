import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from runner.flops.formulas.flash_attn import flash_attention, flash_attention_varlen
from runner.flops.work import UNKNOWN_BIAS, UNKNOWN_LENGTHS, UNKNOWN_MASK
from runner.stages.flops import count, counting, visible_pairs
from tests.flops.devices import backward_of, on_each_device, tensors

SHAPE = (1, 2, 8, 16)
PER_PAIR = 2 * (16 + 16)


@on_each_device
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_plain_causal_and_grouped(device, mode):
    with mode():
        q, k, v, many = tensors(device, SHAPE, SHAPE, SHAPE, (1, 8, 8, 16))
        assert count(lambda: sdpa(q, k, v)).model == 8_192
        causal = count(lambda: sdpa(q, k, v, is_causal=True))
        assert (causal.model, causal.full_square) == (4_608, 8_192)
        assert count(lambda: sdpa(many, k, v, enable_gqa=True)).model == 32_768


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        *itertools.product(["cpu", "meta"], ["MATH", "FLASH_ATTENTION"]),
        *[
            pytest.param("cuda", backend, marks=pytest.mark.cuda)
            for backend in ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]
        ],
    ],
)
def test_the_back_end_changes_nothing(device, backend):
    q, k, v = tensors(device, *[(1, 2, 128, 64)] * 3, dtype=torch.bfloat16, requires_grad=True)
    forward = 2 * (128 * 129 // 2) * 2 * 128
    with sdpa_kernel(getattr(SDPBackend, backend)):
        counted = count(backward_of(sdpa, q, k, v, is_causal=True))
        assert counted.by_phase == {"forward": forward, "backward": 2 * forward, "recompute": forward // 2}
        assert (counted.by_dtype, counted.uncounted) == ({"bf16": 3 * forward}, [])
        if backend != "MATH" and device != "meta":
            # Here the counter meets the kernel's own backward operator.
            assert count(sdpa(q, k, v, is_causal=True).sum().backward).model == 2 * forward


@settings(max_examples=200, derandomize=True, database=None)
@given(st.integers(0, 9), st.integers(0, 9), *[st.none() | st.integers(-10, 10)] * 2, st.booleans())
def test_visible_pairs_against_a_loop(q_len, k_len, left, right, bottom_right):
    shift = k_len - q_len if bottom_right else 0
    visible = [
        (left is None or k >= q + shift - left) and (right is None or k <= q + shift + right)
        for q, k in itertools.product(range(q_len), range(k_len))
    ]
    assert visible_pairs(q_len, k_len, left, right, bottom_right) == sum(visible)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_attention_against_a_loop_over_pairs(data):
    batch, kv_heads, group, q_len, k_len, width, v_width = (data.draw(st.integers(1, 3)) for _ in range(7))
    needs = data.draw(st.tuples(*[st.booleans()] * 3).filter(any))
    kind = data.draw(st.sampled_from(["none", "causal", "boolean", "additive"]))
    full = batch, kv_heads * group, q_len, k_len
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 99)))
    visible = torch.rand([size if data.draw(st.booleans()) else 1 for size in full], generator=generator) < 0.6
    visible = {"none": torch.tensor(True), "causal": torch.ones(q_len, k_len).tril().bool()}.get(kind, visible)
    pairs = sum(bool(visible.expand(full)[index]) for index in itertools.product(*map(range, full)))
    gradients = width * (needs[0] + needs[1]) + v_width * (needs[2] + (needs[0] or needs[1]))
    mask = {"boolean": visible, "additive": torch.where(visible, 0.5, -torch.inf)}.get(kind)
    for device in ("cpu", "meta"):
        shapes = (*full[:3], width), (batch, kv_heads, k_len, width), (batch, kv_heads, k_len, v_width)
        qkv = [each.requires_grad_(need) for each, need in zip(tensors(device, *shapes), needs, strict=True)]
        with counting():
            moved = None if mask is None else mask.to(device)
            counted = count(backward_of(sdpa, *qkv, moved, is_causal=kind == "causal", enable_gqa=True))
        assert (counted.model, counted.uncounted) == (2 * pairs * (width + v_width + gradients), [])


@on_each_device
def test_a_sliding_window_built_in_the_step(device):
    q, k, v = tensors(device, SHAPE, SHAPE, SHAPE)

    def step():
        positions = torch.arange(8, device=device)
        mask = torch.zeros(8, 8, device=device)
        mask.masked_fill_(positions[:, None] < positions, -torch.inf)
        for row in range(3, 8):
            mask[row, : row - 2] = torch.finfo(mask.dtype).min
        sdpa(q, k, v, mask)

    assert count(step).model == 2 * (1 + 2 + 6 * 3) * PER_PAIR


@on_each_device
@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_gradient_that_is_not_asked_for_does_not_count(device, is_leaf):
    q, k, v = (each if is_leaf else each * 2 for each in tensors(device, SHAPE, SHAPE, SHAPE, requires_grad=True))
    assert count(lambda: torch.autograd.grad(sdpa(q, k, v).sum(), v)).model == 8_192 + 4_096


@on_each_device
def test_dropout_changes_nothing(device):
    q, k, v = tensors(device, SHAPE, SHAPE, SHAPE, requires_grad=True)
    assert count(backward_of(sdpa, q, k, v, dropout_p=0.5, is_causal=True)).model == 3 * 4_608


@on_each_device
def test_causal_from_the_bottom_right(device):
    q, k, v = tensors(device, (1, 2, 3, 16), SHAPE, SHAPE, dtype=torch.bfloat16)
    mask = causal_lower_right(3, 8)
    assert count(lambda: sdpa(q, k, v, mask)).model == 2 * (6 + 7 + 8) * PER_PAIR


def test_a_mask_that_cannot_be_known_counts_in_full_and_says_so():
    q, k, v = tensors("meta", SHAPE, SHAPE, SHAPE)
    mask = torch.empty(8, 8, dtype=torch.bool, device="meta")
    counted = count(lambda: sdpa(q, k, v, mask))
    assert (counted.model, counted.notes) == (8_192, [UNKNOWN_MASK])


@on_each_device
def test_a_learned_bias_leaves_the_mask_that_it_is_joined_to_known(device):
    q, k, v, bias = tensors(device, SHAPE, SHAPE, SHAPE, (1, 2, 8, 8), requires_grad=True)

    def attend():
        return sdpa(q, k, v, torch.where(torch.ones(8, 8, dtype=torch.bool, device=device).tril(), bias, -torch.inf))

    counted = count(backward_of(attend))
    assert counted.model == 3 * 4_608
    assert (UNKNOWN_BIAS in counted.notes) == (device == "meta")


def test_a_mask_made_from_unknown_scores_is_unknown():
    q, k, v, scores = tensors("meta", SHAPE, SHAPE, SHAPE, (1, 2, 8, 8))
    counted = count(lambda: sdpa(q, k, v, scores + torch.zeros(8, 8, device="meta") > 0))
    assert (counted.model, counted.notes) == (8_192, [UNKNOWN_MASK])


@on_each_device
def test_attention_in_plain_products_counts_as_it_ran(device):
    q, k, v = tensors(device, SHAPE, SHAPE, SHAPE)
    assert count(lambda: (q @ k.mT).tril().softmax(-1) @ v).model == 8_192


@on_each_device
@pytest.mark.parametrize("need_weights", [True, False])
def test_multi_head_fast_path(device, need_weights):
    layer = nn.MultiheadAttention(16, 2, batch_first=True, device=device).eval()
    (x,) = tensors(device, (1, 8, 16))
    with torch.no_grad():
        counted = count(lambda: layer(x, x, x, need_weights=need_weights))
    assert counted.model == 20_480
    assert ("aten::_native_multi_head_attention" in counted.by_operator) == (device != "meta")


@on_each_device
@pytest.mark.parametrize("hidden", ["nothing", "the future", "padding"])
def test_encoder_layer_fast_path(device, hidden):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device).eval()
    (x,) = tensors(device, (1, 8, 16))
    masks, pairs = {
        "nothing": ({}, 64),
        "the future": ({"src_mask": torch.ones(8, 8).triu(1).bool()}, 36),
        "padding": ({"src_key_padding_mask": torch.arange(8)[None] >= 5}, 40),
    }[hidden]
    with torch.no_grad():
        counted = count(lambda: layer(x, **{name: mask.to(device) for name, mask in masks.items()}))
    assert counted.model == 2 * 8 * (4 * 16 * 16 + 2 * 16 * 32) + 2 * pairs * 2 * (8 + 8)
    assert ("aten::_transformer_encoder_layer_fwd" in counted.by_operator) == (device != "meta")


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_drops_its_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 8, 16), torch.arange(8) >= torch.tensor([[8], [3]])
    with torch.no_grad():
        counted = count(lambda: encoder(x, src_key_padding_mask=padding))
    assert (counted.model, counted.uncounted) == (2 * 11 * (4 * 256 + 2 * 512) + 2 * (64 + 9) * 32, [])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_jagged_sequences(device):
    parts = tensors(device, (5, 2, 16), (3, 2, 16), dtype=torch.bfloat16)
    x = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    counted = count(lambda: sdpa(x, x, x))
    assert (counted.model, counted.uncounted) == (2 * (25 + 9) * PER_PAIR, [])


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_variable_lengths_with_a_window(device):
    from torch.nn.attention.varlen import varlen_attn

    q, k, v = tensors(device, *[(8, 2, 16)] * 3, dtype=torch.bfloat16, requires_grad=True)

    def attend():
        starts = torch.tensor([0, 5, 8], dtype=torch.int32).to(device)
        return varlen_attn(q, k, v, starts, starts, 5, 5, window_size=(2, 0))

    counted = count(backward_of(attend))
    assert (counted.model, counted.uncounted) == (3 * 2 * ((1 + 2 + 3 * 3) + (1 + 2 + 3)) * PER_PAIR, [])


def test_flash_attn_formulas():
    q, k = tensors("meta", (1, 3, 4, 16), (1, 8, 2, 16))
    assert flash_attention(q, k, k, causal=True).flops == 4 * (6 + 7 + 8) * PER_PAIR
    assert flash_attention(q, k, k, window_size=(1, 1)).flops == 4 * (3 + 3 + 2) * PER_PAIR
    packed, starts = k[0], torch.tensor([0, 5, 8])
    assert flash_attention_varlen(*[packed] * 3, starts, starts, 5, 5, causal=True).flops == 2 * (15 + 6) * PER_PAIR
    unknown = flash_attention_varlen(*[packed] * 3, *[starts.to("meta")] * 2, 5, 5)
    assert (unknown.flops, unknown.note) == (2 * (25 + 25) * PER_PAIR, UNKNOWN_LENGTHS)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@on_each_device
def test_flex_attention(device):
    trains = device != "cpu"  # Torch has no backward pass for it there.
    q, k, v = tensors(device, *[(2, 2, 256, 16)] * 3, requires_grad=trains)
    with counting():
        documents = (torch.arange(256) // 100).to(device)
        mask = create_block_mask(
            lambda b, h, q, k: (q >= k) & (documents[q] == documents[k]), None, None, 256, 256, device
        )
        step = (backward_of if trains else lambda *call: lambda: call[0](*call[1:]))(
            flex_attention, q, k, v, None, mask
        )
        counted = count(step)
    pairs = 2 * (100 * 101 // 2) + 56 * 57 // 2
    assert (counted.model, counted.uncounted) == ((3 if trains else 1) * 4 * pairs * PER_PAIR, [])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_with_no_mask_function():
    q, k, v = tensors("cpu", *[(1, 2, 256, 16)] * 3)
    assert count(lambda: flex_attention(q, k, v)).model == 2 * 256 * 256 * PER_PAIR
    three_blocks = BlockMask.from_kv_blocks(torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[0, 1], [0, 1]]]]).int())
    assert count(lambda: flex_attention(q, k, v, block_mask=three_blocks)).model == 2 * 3 * 128 * 128 * PER_PAIR


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["flash", "flash with a window", "efficient", "efficient with a window"])
def test_a_kernels_own_result_shows_the_pairs_that_we_count(kernel):
    """With equal scores and one-hot values, a query's result is not zero just where it sees a key."""
    q, k = (torch.zeros(1, length, 1, 16, dtype=torch.bfloat16, device="cuda") for length in (5, 16))
    v = torch.eye(16, dtype=torch.bfloat16, device="cuda").view(1, 16, 1, 16)
    flash, efficient = torch.ops.aten._flash_attention_forward, torch.ops.aten._efficient_attention_forward
    attend = {
        "flash": lambda: flash(q, k, v, None, None, 5, 16, 0.0, True, False),
        "flash with a window": lambda: flash(
            q, k, v, None, None, 5, 16, 0.0, False, False, window_size_left=3, window_size_right=1
        ),
        "efficient": lambda: efficient(q, k, v, None, None, None, None, None, 0.0, 1),
        "efficient with a window": lambda: efficient(q, k, v, None, None, None, None, None, 0.0, 2, window_size=3),
    }[kernel]
    assert count(attend).model == attend()[0].count_nonzero() * PER_PAIR
