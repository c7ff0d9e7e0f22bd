"""The Gluon attention kernels against float32. Triton's interpreter cannot run them, so their values need a chip."""

import copy
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from runner import api

pytest.importorskip("triton", minversion="3.6")

from runner.optimize.kernels import hopper_flash
from runner.optimize.kernels.dropout import dropout_factors, new_draws
from runner.optimize.kernels.flash import Grads, by_position, summarise
from runner.optimize.ops.declaration import declaration_of
from runner.optimize.rewrites.ops.attention import flash_attention_backward
from tests.benchmarks.families import from_config, sized

# Of the norm. One rounding to bf16 gives 0.0017, and the kernels round up to four times.
ROUNDING = {torch.bfloat16: 0.006, torch.float16: 0.001}


def masks(kind, batch, heads, queries, keys):
    behind = torch.arange(queries, device="cuda")[:, None] - torch.arange(keys, device="cuda")
    if kind == "window":
        return (behind.abs() < 70)[None, None]
    if kind == "left padded":
        # The first is all padding. With only two or three tokens, the result's rounding would rule the gradients.
        padding = torch.randint(min(queries, keys) - 32, (batch, 1, 1, 1), device="cuda")
        padding[0] = keys
        return (behind >= 0) & (torch.arange(keys, device="cuda") >= padding)
    return torch.rand(1, heads, queries, keys, device="cuda") < 0.5 if kind == "by head" else None


def in_float32(heads, grad_out, visible, factors):
    query, key, value = leaves = [each.float().requires_grad_() for each in heads]
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    sees_any = visible.any(-1, keepdim=True)
    scores = (query @ key.mT * query.shape[3] ** -0.5).masked_fill(~visible & sees_any, -math.inf)
    out = (scores.softmax(-1) * sees_any * factors) @ value
    return [out, *torch.autograd.grad(out, leaves, grad_out.float())]


def by_our_kernels(heads, grad_out, mask, causal, dropout, draws):
    (*_, queries, width), keys = heads[0].shape, heads[1].shape[2]
    summary = None if mask is None else summarise(mask, queries, keys)
    flash = hopper_flash.HopperFlash(*heads, mask, causal, width**-0.5, None, dropout, draws, summary)
    out, *grads = (by_position(each, *each.shape[1:]).fill_(math.nan) for each in (heads[0], *heads))
    tops, log_totals, deltas = (out.new_empty(out.shape[:3], dtype=torch.float32) for _ in range(3))
    flash.forward(out, tops, log_totals, None)
    flash.backward(out, grad_out, Grads(*grads, deltas, None), tops, log_totals)
    return [out, *grads]


def inputs(batch, heads, key_heads, queries, keys, width, dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = [(heads, queries), (key_heads, keys), (key_heads, keys), (heads, queries)]
    *given, grad_out = (torch.randn(batch, *each, width, device="cuda", dtype=dtype) for each in shapes)
    return given, grad_out


def assert_close(given, grad_out, mask=None, causal=False, dropout=0.0):
    (batch, heads, queries, _), keys = given[0].shape, given[1].shape[2]
    draws = [new_draws((batch, heads, each), grad_out.device) for each in (queries, keys)] if dropout else []
    every = torch.ones(queries, keys, dtype=torch.bool, device="cuda")
    visible = mask if mask is not None else every.tril() if causal else every
    expected = in_float32(given, grad_out, visible, dropout_factors(*draws, dropout) if dropout else 1)
    found = by_our_kernels(given, grad_out, mask, causal, dropout, draws)
    for name, ours, theirs in zip(("out", "query", "key", "value"), found, expected, strict=True):
        # By head, so that one wrong job shows.
        errors, sizes = ((each**2).sum((2, 3)).sqrt() for each in (ours - theirs, theirs))
        assert (errors <= ROUNDING[ours.dtype] * (sizes + 0.2 * sizes.mean())).all(), name


# Batch, heads, heads of keys, queries, keys. They reach each kind of schedule, with one job a program and with many.
SHAPES = [
    (1, 2, 2, 40, 130),
    (2, 3, 3, 300, 300),
    (2, 4, 2, 700, 130),
    (2, 4, 1, 130, 700),
    (22, 12, 12, 197, 197),
    (33, 8, 8, 100, 400),
    (33, 4, 4, 500, 129),
    (11, 8, 2, 1400, 1400),
    (11, 8, 4, 640, 640),
]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("width", "causal", "dropout", "dtype"),
    [
        (64, True, 0.0, torch.bfloat16),
        (64, False, 0.1, torch.bfloat16),
        (72, False, 0.0, torch.bfloat16),
        (128, True, 0.0, torch.bfloat16),
        (32, True, 0.0, torch.float16),
    ],
)
def test_any_lengths(width, causal, dropout, dtype):
    for shape in SHAPES:
        assert_close(*inputs(*shape, width, dtype), causal=causal, dropout=dropout)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["window", "left padded", "by head"])
def test_a_mask(kind):
    for batch, heads, key_heads, queries, keys in SHAPES[1:]:
        assert_close(*inputs(batch, heads, key_heads, queries, keys, 64), masks(kind, batch, heads, queries, keys))


@pytest.mark.cuda
@pytest.mark.parametrize("rise", [-200.0, 80.0, 200.0])
def test_scores_far_from_those_of_the_first_keys(rise):
    (query, key, value), grad_out = inputs(11, 8, 4, 640, 640, 64)
    query[..., 0], key[..., 0] = 8.0, 0.0
    key[3:5, :, 300:, 0] = rise
    out, *_ = by_our_kernels([query, key, value], grad_out, None, True, 0.0, [])
    expected, *_ = in_float32([query, key, value], grad_out, torch.ones(640, 640, device="cuda").tril().bool(), 1)
    assert (out - expected).norm() <= ROUNDING[out.dtype] * expected.norm()


@pytest.mark.cuda
def test_a_llama_that_is_not_compiled_gets_them():
    torch.manual_seed(0)
    model = from_config("CausalLM", "llama", num_hidden_layers=2, **sized(256, 512, 4, 2, 512)).cuda()
    plain, ids = copy.deepcopy(model), torch.randint(512, (2, 300), device="cuda")
    backward, grads = declaration_of(flash_attention_backward), []
    api.optimize(model, fuse_from=1, quiet=True)
    try:
        for each in (model, model, plain):
            each.zero_grad()
            calls = backward.calls
            each(input_ids=ids, labels=ids).loss.backward()
            grads.append((backward.calls - calls, each.model.layers[0].self_attn.k_proj.weight.grad.float()))
    finally:
        api.optimization_of(model).undo()
    _, (calls, ours), (_, theirs) = grads
    assert calls == 2
    assert (ours - theirs).norm() <= 0.03 * theirs.norm()


def test_they_compile_fit_shared_memory_and_keep_their_matmuls_asynchronous():
    script = Path(__file__).with_name("on_device") / "compile_attention.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert done.stdout.split() == ["sound"] * 4, done.stderr[-4000:]


@pytest.mark.parametrize(
    ("shape", "causal", "plan"),
    [
        # 32 heads of keys with 16 pairs of blocks each: 512 units are nearly four for each of 132 programs.
        ((4, 32, 8, 4096), True, (4, (512, 2, 16), False)),
        # 2 heads of keys would make 16 units, so each of the 14 heads gets jobs of its own.
        ((1, 14, 2, 2048), True, (1, (112, 2, 8), False)),
        ((128, 12, 12, 197), False, (1, (1536, 2, 1), True)),
        ((2, 12, 12, 512), False, (1, (96, 1, 4), False)),
    ],
)
def test_the_backward_pass_fills_the_chip(monkeypatch, shape, causal, plan):
    monkeypatch.setattr(hopper_flash, "multiprocessors_of", lambda device: 132)
    batch, heads, key_heads, length = shape
    given = [torch.empty(batch, each, length, 64, device="meta") for each in (heads, key_heads, key_heads)]
    assert hopper_flash.HopperFlash(*given, None, causal, 1.0, None, 0.0, [], None).plan() == plan
