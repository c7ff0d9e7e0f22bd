"""Each fused op against plain torch in float64, with the formulas written out here."""

import os
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from runner.optimize.fused import blocks, ops
from runner.optimize.kernels.portable import kernels_for
from runner.optimize.ops.declaration import register
from runner.optimize.ops.loading import declarations_in
from runner.pipeline import UndoLog

DEVICE = os.environ["KERNEL_DEVICE"]
# Relative error of a whole tensor after a few roundings; float8 has two or three bits of mantissa.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
FLOAT8_TOLERANCE = 0.2
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
quick = settings(max_examples=4 if DEVICE == "cpu" else 2, deadline=None, derandomize=True, database=None)


@pytest.fixture(autouse=True, scope="module")
def registered():
    with UndoLog() as undo:
        for declared in declarations_in(ops):
            register(declared, undo)
        yield


def random(dtype, *shape, spread=1.0):
    """Never contiguous."""
    return (torch.randn(*shape, 2) * spread).to(DEVICE, dtype)[..., 0].requires_grad_()


def assert_near(got, expected, tolerance, what=""):
    error = (got.cpu().double() - expected.cpu()).norm()
    assert error <= tolerance * expected.cpu().norm() + 1e-30, f"{what}: {error / expected.norm().item():.3g}"


def assert_agree(ours, exact, tensors, tolerance):
    wide = [each.detach().cpu().double().requires_grad_(each.requires_grad) for each in tensors]
    outputs, expected = ours(*tensors), exact(*wide)
    incoming = [random(each.dtype, *each.shape).detach() for each in outputs]
    torch.autograd.backward(outputs, incoming)
    torch.autograd.backward(expected, [each.cpu().double() for each in incoming])
    for index, pair in enumerate(zip(outputs, expected, strict=True)):
        assert_near(*pair, tolerance, f"output {index}")
    for index, (tensor, twin) in enumerate(zip(tensors, wide, strict=True)):
        if tensor.requires_grad:
            assert_near(tensor.grad, twin.grad, tolerance, f"gradient {index}")


def norm(x, gain):
    return x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt() * gain


def check_attention_inputs(dtype, batch, seq, width, head, groups, shared, float8=False, frozen=False):
    torch.manual_seed(0)
    key_width, merged = 2 * head, (2 * groups + 4) * head
    angles = torch.randn(1 if shared else batch, seq, head).to(DEVICE, dtype)

    def ours(x, gain, weight, bias, cos, sin):
        return ops.attention_inputs(
            x, gain, 1e-5, weight, bias, cos.flatten(0, 1), sin.flatten(0, 1), key_width, float8
        )

    def exact(x, gain, weight, bias, cos, sin):
        parts = (norm(x, gain) @ weight.T + bias).split([merged - 2 * key_width, key_width, key_width], 1)
        rotated = apply_rotary_pos_emb(*(each.view(batch, seq, -1, head) for each in parts[:2]), cos, sin, 2)
        return *(each.reshape(batch * seq, -1) for each in rotated), parts[2], x * 1

    weight = random(dtype, merged, width, spread=width**-0.5).requires_grad_(not frozen)
    tensors = [random(dtype, batch * seq, width), random(dtype, width), weight, random(dtype, merged)]
    assert_agree(ours, exact, [*tensors, angles.cos(), angles.sin()], FLOAT8_TOLERANCE if float8 else TOLERANCE[dtype])


@each_dtype
@quick
@given(
    st.integers(1, 3),
    st.integers(1, 5),
    st.integers(5, 70),
    st.sampled_from([2, 6, 48]),
    st.integers(1, 9),
    st.booleans(),
)
def test_attention_inputs_at_odd_sizes(dtype, batch, seq, width, head, groups, shared):
    check_attention_inputs(dtype, batch, seq, width, head, groups, shared, frozen=shared)


def check_feed_forward(dtype, tokens, width, inner, float8=False, gate_spread=1.0, frozen=False):
    torch.manual_seed(0)

    def ours(residual, branch, gain, *weights):
        return [ops.feed_forward(residual, branch, gain, 1e-5, *weights, float8)]

    def exact(residual, branch, gain, gate, up, down):
        x = norm(residual + branch, gain)
        return [residual + branch + (silu(x @ gate.T) * (x @ up.T)) @ down.T]

    gate, up = (random(dtype, inner, width, spread=spread * width**-0.5) for spread in (gate_spread, 1))
    weights = [each.requires_grad_(not frozen) for each in (gate, up, random(dtype, width, inner, spread=inner**-0.5))]
    tensors = [random(dtype, tokens, width), random(dtype, tokens, width), random(dtype, width), *weights]
    assert_agree(ours, exact, tensors, FLOAT8_TOLERANCE if float8 else TOLERANCE[dtype])


@each_dtype
@quick
@given(st.integers(2, 9), st.integers(9, 70), st.integers(9, 1100), st.booleans())
def test_feed_forward_at_odd_sizes(dtype, tokens, width, inner, frozen):
    check_feed_forward(dtype, tokens, width, inner, frozen=frozen)


@pytest.mark.parametrize(("dtype", "frozen"), [(torch.float32, True), (torch.bfloat16, False)], ids=str)
def test_gated_mlp(dtype, frozen):
    def exact(x, gate, up, down):
        return [(silu(x @ gate.T) * (x @ up.T)) @ down.T]

    weights = [random(dtype, *shape, spread=0.2).requires_grad_(not frozen) for shape in ((40, 24), (40, 24), (24, 40))]
    assert_agree(lambda *args: [ops.gated_mlp(*args)], exact, [random(dtype, 7, 24), *weights], TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gate_of_zero_still_gets_its_gradient(dtype):
    x, up, down = random(dtype, 4, 16), random(dtype, 24, 16), random(dtype, 16, 24)
    gate, gain = torch.zeros_like(up, requires_grad=True), torch.ones(16, device=DEVICE, dtype=dtype)
    ops.feed_forward(x, torch.zeros_like(x), gain, 1e-5, gate, up, down, False).sum().backward()
    # silu'(0) is a half.
    normed, up, down = norm(x.cpu().double(), 1), up.cpu().double(), down.cpu().double()
    assert_near(gate.grad, (down.sum(0) * (normed @ up.T) / 2).T @ normed, TOLERANCE[dtype])


def test_gates_far_from_zero_stay_finite():
    check_feed_forward(torch.float32, 5, 16, 40, gate_spread=100)


def check_loss(dtype, tokens, width, classes, spread=1.0, float8=False, frozen=False):
    torch.manual_seed(0)
    labels = torch.randint(classes, (tokens, 2)).to(DEVICE)[:, 0]
    labels[1::3] = -100
    scale = 1 / (labels != -100).sum()

    def ours(x, weight):
        return [ops.linear_cross_entropy(x, weight, labels, scale, -100, True, not frozen, float8)]

    weight = random(dtype, classes, width, spread=spread * width**-0.5).requires_grad_(not frozen)
    tolerance = FLOAT8_TOLERANCE if float8 else TOLERANCE[dtype]
    tensors = [random(dtype, tokens, width), weight]
    assert_agree(ours, lambda x, weight: [cross_entropy(x @ weight.T, labels.cpu())], tensors, tolerance)


@each_dtype
@quick
@given(st.integers(2, 9), st.integers(9, 40), st.integers(9, 9000), st.booleans())
def test_loss_at_odd_sizes_with_ignored_labels(dtype, tokens, width, classes, frozen):
    check_loss(dtype, tokens, width, classes, frozen=frozen)


def test_loss_of_labels_far_below_the_largest_logit():
    check_loss(torch.float32, 9, 16, 300, spread=50)


@pytest.mark.parametrize("float8", [False, True])
def test_loss_in_chunks(monkeypatch, float8):
    kernels = replace(kernels_for(torch.device(DEVICE)), loss_bytes=2000)
    monkeypatch.setattr(blocks, "kernels_for", lambda _: kernels)
    monkeypatch.setattr(blocks, "CHUNK_ALIGNMENT", 16)
    check_loss(torch.bfloat16, 41, 32, 80, float8=float8)


@pytest.mark.parametrize("label", [-1, 20])
def test_a_label_out_of_range_gives_nan(label):
    x, weight = random(torch.float32, 2, 8), random(torch.float32, 20, 8)
    labels, scale = torch.tensor([3, label], device=DEVICE), torch.ones((), device=DEVICE)
    assert ops.linear_cross_entropy(x, weight, labels, scale, -100, False, False, False).isnan()


def test_float8_blocks():
    check_attention_inputs(torch.bfloat16, 3, 7, 48, 16, 2, shared=True, float8=True)
    check_feed_forward(torch.bfloat16, 21, 48, 144, float8=True)


if DEVICE != "cpu":

    @pytest.mark.parametrize("sizes", [(1, 8, 8), (129, 72, 264), (1000, 520, 1400), (3001, 1024, 4104)])
    def test_matmuls_of_many_tiles(sizes):
        check_feed_forward(torch.bfloat16, *sizes)

    @pytest.mark.parametrize("sizes", [(2, 8, 9), (129, 72, 263), (1000, 520, 50257)])
    def test_logits_of_many_tiles(sizes):
        check_loss(torch.bfloat16, *sizes)

    @pytest.mark.parametrize("offset", [-100, 0, 100])
    def test_logits_beyond_the_range_of_exp(offset):
        """Whole numbers, which bf16 holds exactly."""
        logits = (torch.randint(-20, 20, (64, 304)) + offset).to(DEVICE, torch.bfloat16)
        labels, losses = torch.randint(304, (64,)).to(DEVICE), torch.empty(64, device=DEVICE)
        identity = torch.eye(304, device=DEVICE, dtype=torch.bfloat16)
        gradients, factors = kernels_for(logits.device).logit_grads(logits, identity, labels, -100, losses)
        exact = logits.cpu().double().requires_grad_()
        expected = cross_entropy(exact, labels.cpu(), reduction="none")
        assert_near(losses, expected, 1e-5)
        assert_near(gradients * factors[:, None], torch.autograd.grad(expected.sum(), exact)[0], 2**-8)

    def test_more_rows_than_a_grid_has_programs():
        check_attention_inputs(torch.bfloat16, 2, 35000, 32, 16, 1, shared=True)
        check_loss(torch.bfloat16, 70000, 16, 48)

    def test_tensors_past_two_to_the_31_elements():
        """Rows are independent, so the last rows must come out as they do alone."""
        kernels, width, dtype = kernels_for(torch.device(DEVICE)), 4096, torch.bfloat16
        x = torch.randn(2**31 // width + 256, width, device=DEVICE, dtype=dtype)
        gain, angles = random(dtype, width).detach().contiguous(), torch.rand(128, 128, device=DEVICE, dtype=dtype)
        weight = torch.randn(width, 64, device=DEVICE, dtype=dtype)
        labels = torch.randint(width, (len(x),), device=DEVICE)

        def loss(x):
            gradients = torch.empty_like(x)
            kernels.cross_entropy(x, labels[-len(x) :], -100, x.new_empty(len(x), dtype=torch.float32), gradients)
            return gradients

        works = [
            lambda x: kernels.rms_norm(x, None, gain, 1e-5, dtype).normed,
            lambda x: kernels.rms_norm_backward(x, x, x, gain, x.new_ones(len(x), dtype=torch.float32))[0],
            lambda x: kernels.rope(x, angles, angles, 128)[0],
            lambda x: kernels.swiglu(x, x),
            lambda x: kernels.gated_matmul(x[:, :64].contiguous(), weight, weight)[0],
            lambda x: kernels.gated_grads(x[:, :64].contiguous(), weight.T.contiguous(), [x, x])[0],
            loss,
        ]
        for index, work in enumerate(works):
            assert_near(work(x)[-128:], work(x[-128:]).double(), TOLERANCE[dtype], f"kernel {index}")
