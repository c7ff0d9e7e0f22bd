"""The FLOPs of a recorded step are the counter's."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.devices.precision import precision_restored, set_matmul_precision
from runner.flops.counter import count
from tests.traces.recorded import blocks, causal, convolutions, language_model, read, record, training

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
in_bf16 = partial(blocks, dtype=torch.bfloat16)


def by_kernel(backend):
    def attend(*heads):
        with sdpa_kernel(backend):
            return causal(*heads)

    return partial(in_bf16, attend=attend)


STEPS = {
    "eager": in_bf16,
    "autocast": partial(blocks, autocast=True),
    "unfused attention": by_kernel(SDPBackend.MATH),
    "checkpointed": partial(in_bf16, reentrant=False),
    "reentrant": partial(in_bf16, reentrant=True),
    "convolutions": convolutions,
    "llama": language_model,
}


def both(step, device, tmp_path):
    traced = read(record(step, tmp_path / "trace.json", device))
    assert [each.flops for each in traced.steps] == [traced.flops.model] * 2
    return traced.flops, count(step)


def require_equal(traced, counted):
    assert (traced.model, traced.full_square, traced.by_dtype) == (counted.model, counted.full_square, counted.by_dtype)
    assert not traced.uncounted
    assert not traced.is_upper_bound


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", STEPS)
def test_eager_code(name, device, tmp_path):
    traced, counted = both(STEPS[name](device), device, tmp_path)
    require_equal(traced, counted)
    assert traced.by_phase == counted.by_phase


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_fused_attention(backend, tmp_path):
    require_equal(*both(by_kernel(getattr(SDPBackend, backend))("cuda"), "cuda", tmp_path))


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_code_that_recomputes(device, tmp_path):
    traced, counted = both(in_bf16(device, reentrant=False, compiled=True), device, tmp_path)
    require_equal(traced, counted)
    assert traced.by_phase["recompute"] > traced.by_phase["forward"] / 2


def test_a_compiled_gradient_that_looks_like_a_forward_matmul(tmp_path):
    layer = torch.nn.Linear(32, 32, bias=False)
    both_ways = torch.compile(lambda x: (layer(x).relu() @ layer.weight).square().sum(), backend="aot_eager")
    require_equal(*both(training(layer, both_ways, torch.ones(8, 32, requires_grad=True)), "cpu", tmp_path))


@pytest.mark.cuda
def test_compiled_code(tmp_path):
    require_equal(*both(in_bf16("cuda", compiled=True), "cuda", tmp_path))


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "dtype"), [("highest", "fp32"), ("high", "tf32")])
def test_the_kernel_tells_tf32(precision, dtype, tmp_path):
    x = torch.ones(512, 512, device="cuda")
    with precision_restored():
        set_matmul_precision(precision)
        assert read(record(lambda: x @ x, tmp_path / "trace.json", "cuda")).flops.by_dtype == {dtype: 2 * 512**3}


@pytest.mark.parametrize("device", DEVICES)
def test_experts(device, tmp_path):
    traced, counted = both(language_model(device, "mixtral", num_local_experts=4), device, tmp_path)
    assert (traced.model, traced.uncounted) == (counted.model, [])


def masked(query, key, value):
    return functional.scaled_dot_product_attention(query, key, value, torch.ones(16, 16).to(query).tril().bool())


def plain(query, key, value):
    return (query @ key.mT + torch.full((16, 16), -torch.inf).to(query).triu(1)).softmax(-1) @ value


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("attend", [masked, plain])
def test_a_mask_makes_an_upper_bound(attend, device, tmp_path):
    traced, counted = both(in_bf16(device, attend), device, tmp_path)
    assert traced.is_upper_bound
    assert traced.model == counted.full_square > counted.model


def test_plain_attention_with_no_mask_is_exact(tmp_path):
    require_equal(*both(blocks("cpu", lambda q, k, v: (q @ k.mT).softmax(-1) @ v), "cpu", tmp_path))


def test_a_second_derivative_is_no_recomputation(tmp_path):
    layer = torch.nn.Linear(8, 24)

    def penalty(x):
        return torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)[0].square().sum()

    require_equal(*both(training(layer, penalty, torch.ones(4, 8, requires_grad=True)), "cpu", tmp_path))


def test_an_operator_with_no_formula_is_listed(tmp_path):
    x = torch.eye(8)
    traced, counted = both(lambda: torch.linalg.matrix_exp(x @ x), "cpu", tmp_path)
    assert [each["op"] for each in traced.uncounted] == [each["op"] for each in counted.uncounted] != []
    assert traced.model == counted.model
