"""Model FLOPs are what the results need, whatever the code runs. Each figure is derived beside its test."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from runner.flops import mask_rows
from runner.flops.formulas import pairs
from runner.stages.flops import count, on_meta
from tests.flops.devices import on_each_device, tensors

LENGTH, WIDTH, HEADS = 12, 8, 6
CAUSAL, SQUARE = LENGTH * (LENGTH + 1) // 2, LENGTH**2
PER_PAIR = 4 * HEADS * WIDTH


def counted_on(device, build):
    """`build` makes the tensors and gives the step."""
    if device != "meta":
        return count(build())
    with on_meta():
        return count(build())


def by_hand(scores):
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights / weights.sum(-1, keepdim=True)


def with_sink(scores):
    return torch.cat([scores, scores.new_ones(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


MASKINGS = {
    "masked_fill": lambda scores, seen: scores.masked_fill(~seen, -torch.inf).softmax(-1),
    "in place": lambda scores, seen: scores.mul(0.1).masked_fill_(seen == 0, -1e9).float().softmax(-1),
    "where": lambda scores, seen: torch.where(seen, scores, torch.finfo(scores.dtype).min).softmax(-1),
    "added": lambda scores, seen: (scores.tanh() * 5 + torch.where(seen, 0.0, -1e4)).softmax(-1),
    "subtracted": lambda scores, seen: (scores - 1e30 * (~seen).float()).softmax(-1),
    "dropout": lambda scores, seen: F.dropout(scores.masked_fill(~seen, -torch.inf).softmax(-1), 0.5),
    "softmax by hand": lambda scores, seen: by_hand(scores.masked_fill(~seen, -torch.inf)),
    "sink": lambda scores, seen: with_sink(scores.masked_fill(~seen, -torch.inf)),
    "linear, tril": lambda scores, seen: scores.tril(),
    "linear, times a mask": lambda scores, seen: scores * seen.float(),
}


@on_each_device
@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("passes", ["forward", "backward", "checkpointed", "reentrant"])
def test_attention_as_plain_matmuls_counts_its_visible_pairs(device, masking, passes):
    def build():
        qkv = tensors(device, *[(2, 3, LENGTH, WIDTH)] * 3, requires_grad=passes != "forward")
        seen = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=device).tril()

        def attend(q, k, v):
            return MASKINGS[masking](q @ k.mT, seen) @ v

        if passes in ("forward", "backward"):
            return lambda: attend(*qkv) if passes == "forward" else attend(*qkv).sum().backward()
        return lambda: checkpoint(attend, *qkv, use_reentrant=passes == "reentrant").sum().backward()

    counted, times = counted_on(device, build), 1 if passes == "forward" else 3
    assert (counted.model, counted.full_square) == (times * PER_PAIR * CAUSAL, times * PER_PAIR * SQUARE)
    assert counted.hardware >= counted.full_square
    assert sum(counted.by_module.values()) == sum(counted.by_dtype.values()) == counted.model


@on_each_device
def test_two_masks_hide_what_either_hides(device):
    def build():
        q, k, v = tensors(device, *[(1, HEADS, LENGTH, WIDTH)] * 3)
        positions = torch.arange(LENGTH, device=device)
        padding = torch.where(positions < 10, 0.0, -torch.inf)
        return lambda: ((q @ k.mT).masked_fill(positions > positions[:, None], -1e9) + padding).softmax(-1) @ v

    assert counted_on(device, build).model == PER_PAIR * (CAUSAL - 1 - 2)


@on_each_device
def test_torchs_multi_head_attention_counts_the_same_when_it_returns_its_weights(device):
    def build(need_weights):
        layer, (x,) = nn.MultiheadAttention(HEADS * WIDTH, HEADS, device=device), tensors(device, (LENGTH, 1, 48))
        hidden = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
        return lambda: layer(x, x, x, attn_mask=hidden, need_weights=need_weights)

    expected = 2 * LENGTH * 4 * 48 * 48 + PER_PAIR * CAUSAL
    assert [counted_on(device, lambda each=each: build(each)).model for each in (True, False)] == [expected] * 2


@on_each_device
def test_a_flex_score_function_can_be_a_mask(device):
    def build():
        qkv = tensors(device, *[(2, 3, LENGTH, 16)] * 3)
        return lambda: flex_attention(*qkv, lambda score, b, h, q, k: torch.where(q >= k, score, -torch.inf))

    assert counted_on(device, build).model == 2 * PER_PAIR * CAUSAL


def test_what_only_looks_like_a_mask_hides_nothing():
    q, k, v = (1e3 * each for each in tensors("cpu", *[(2, 3, LENGTH, WIDTH)] * 3))
    assert count(lambda: by_hand(q @ k.mT) @ v).model == PER_PAIR * SQUARE
    x, weight = tensors("cpu", (LENGTH, WIDTH), (WIDTH, WIDTH))
    padding = torch.arange(LENGTH)[:, None] > 4
    assert count(lambda: (x @ weight).masked_fill(padding, 0) @ weight).model == 4 * LENGTH * WIDTH**2


MASKS = {
    "window": lambda at, w: (at <= at[:, None]) & (at > at[:, None] - w),
    "chunks": lambda at, w: torch.where(at // w == at[:, None] // w, 0.0, -torch.inf).bfloat16(),
    "triangles": lambda at, w: torch.ones(len(at), len(at), dtype=torch.bool, device=at.device).tril().triu(-w),
    "transposed": lambda at, w: (at * w >= at[:, None]).T,
    "cut": lambda at, w: (torch.arange(len(at) + 5, device=at.device) % w < at[:, None])[:, 5:],
    "in place": lambda at, w: torch.full((len(at), len(at)), -1e9, device=at.device).masked_fill_(at < w, 0),
    "both sides": lambda at, w: (at - at[:, None]).abs() <= w,
    "zero between": lambda at, w: (at - at[:, None]).bool() & ~(at[:, None] - at == w),
    "wraps round": lambda at, w: (at[:, None] - at).mul(w * 9).to(torch.int8) > 0,
    "sum wraps": lambda at, w: (at.to(torch.int8) * 3 + (at[:, None] * w).to(torch.int8)) >= 0,
    "product": lambda at, w: ((at - w).float() * (at[:, None] - 2 * w) > 1) | (at != at[:, None]).logical_not(),
    "one minus": lambda at, w: (1.0 - (at <= at[:, None] + w).float()) * torch.finfo(torch.float32).min,
    "stripes": lambda at, w: ((at[:, None] - at) % w == 0) & (at <= at[:, None]),
    "bits": lambda at, w: (at & at[:, None]) < w,
}


@settings(max_examples=120, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(sorted(MASKS)), st.integers(2, 40), st.integers(1, 9), st.integers(4, 300), st.booleans())
def test_a_mask_read_in_parts_equals_the_real_one(name, length, width, at_once, causal):
    real = MASKS[name](torch.arange(length), width)
    real = real if real.dtype == torch.bool else real == 0
    with pytest.MonkeyPatch.context() as patch, on_meta():
        patch.setattr(mask_rows, "COMPUTED_WHOLE_BYTES", 0)
        patch.setattr(pairs, "MOST_PAIRS_AT_ONCE", at_once)
        patch.setattr(pairs, "SMALLEST_TILE", at_once)
        mask = MASKS[name](torch.arange(length, device="meta"), width)
        found = pairs.mask_pairs(mask, (2, 3, length, length), causal=causal)
    assert found == (6 * int((real.tril() if causal else real).sum()), None)


@pytest.mark.parametrize("name", ["window", "chunks", "triangles", "both sides", "one minus"])
def test_only_the_edges_of_a_long_mask_are_computed(name, monkeypatch):
    length, tiles = 2**15, []
    monkeypatch.setattr(pairs, "_by_rows", lambda *tile: tiles.append(tile) or 0)
    with on_meta():
        pairs.mask_pairs(MASKS[name](torch.arange(length, device="meta"), 5000), (1, 1, length, length))
    # Two edges cross at most two tiles each, in each of 32 rows of 32 tiles.
    assert 0 < len(tiles) <= 4 * 32


def test_a_mask_too_large_to_hold_is_still_known():
    length, window = 24_000, 128
    with on_meta():
        at, q = torch.arange(length, device="meta"), torch.empty(1, 2, length, 4, device="meta")
        mask = torch.where(MASKS["window"](at, window), 0.0, -torch.inf)
        counted = count(lambda: (q @ q.mT + mask).softmax(-1) @ q)
    assert mask.nbytes > 2**31
    assert (counted.model, counted.notes) == (4 * 2 * 4 * (length * window - window * (window - 1) // 2), [])


TOKENS, EXPERTS, CHOSEN, INNER = 16, 4, 2, 10


def scattered(logits):
    top = logits.topk(CHOSEN)
    return torch.zeros_like(logits).scatter(1, top.indices, top.values.sigmoid())


GATES = {
    "scatter": scattered,
    "one_hot": lambda logits: logits.sigmoid() * F.one_hot(logits.topk(CHOSEN).indices, EXPERTS).sum(1),
    "threshold": lambda logits: logits.masked_fill(logits < logits.topk(CHOSEN).values[:, -1:], -torch.inf).softmax(-1),
}
MIXTURES = {
    "loop": lambda x, g, up, down: sum(g[:, e, None] * (F.gelu(x @ up[e]) @ down[e]) for e in range(EXPERTS)),
    "outputs": lambda x, g, up, down: (F.gelu(x @ up) @ down * g.T[..., None]).sum(0),
    "inputs": lambda x, g, up, down: (F.silu((x * g.T[..., None]) @ up) @ down).sum(0),
}


@on_each_device
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("mixture", MIXTURES)
def test_a_mixture_that_runs_every_expert_counts_those_that_are_routed_to(device, gate, mixture):
    def build():
        shapes = (TOKENS, WIDTH), (WIDTH, EXPERTS), (WIDTH, WIDTH), (EXPERTS, WIDTH, INNER), (EXPERTS, INNER, WIDTH)
        x, router, shared, up, down = (0.3 * each for each in tensors(device, *shapes, requires_grad=True))

        def step():
            # The projections before and after serve every token.
            (MIXTURES[mixture](x @ shared, GATES[gate](x @ router), up, down) @ shared).sum().backward()

        return step

    counted = counted_on(device, build)
    others, expert = WIDTH * EXPERTS + 2 * WIDTH * WIDTH, 2 * WIDTH * INNER
    assert counted.model == counted.full_square == 6 * TOKENS * (others + CHOSEN * expert)
    assert counted.hardware == 6 * TOKENS * (others + EXPERTS * expert)


ONE = 2 * 4 * 16 * 16


@on_each_device
def test_work_that_reaches_no_result_is_hardware_flops_only(device):
    x, body, head = tensors(device, (4, 16), (16, 16), (16, 160))

    def step():
        hidden = x @ body
        (hidden @ head).relu()
        return hidden

    counted = count(step)
    assert (counted.model, counted.hardware, counted.unused) == (ONE, 11 * ONE, 10 * ONE)
    assert counted.unavoidable_bytes == 2 * x.nbytes + body.nbytes


def test_work_that_is_kept_read_or_passed_to_unseen_code_is_needed():
    x, weight, cache = tensors("cpu", (4, 16), (16, 16), (4, 16))
    kept = []
    sides = [
        lambda: kept.append(x @ weight),
        lambda: cache.copy_(x @ weight),
        lambda: (x @ weight).sum().item(),
        lambda: torch.from_numpy((x @ weight).numpy() * 2) + 1,
    ]
    assert [count(lambda side=side: (side(), x @ weight)[1]).model for side in sides] == [2 * ONE] * 4


def test_a_step_that_returns_no_tensor_keeps_all_its_work():
    x, weight = tensors("cpu", (4, 16), (16, 16))
    assert count(lambda: (x @ weight).shape).model == ONE


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has no such loss")
@on_each_device
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_chunked_linear_cross_entropy(device, reduction):
    x, weight = tensors(device, (20, 32), (50, 32), requires_grad=True)
    labels, options = torch.zeros(20, dtype=torch.long, device=device), nn.LinearCrossEntropyOptions(batch_chunk_size=8)
    loss = lambda: F.linear_cross_entropy(x, weight, labels, reduction=reduction, options=options)  # noqa: E731
    counted, logits = count(lambda: loss().sum().backward()), 2 * 20 * 32 * 50
    assert (counted.model, counted.uncounted) == (3 * logits, [])
    assert counted.hardware == (4 if reduction == "none" else 3) * logits


@on_each_device
def test_torchaos_int8_layers(device):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model = nn.Sequential(nn.Linear(256, 128, device=device))
    quantize_(model, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    counted = count(lambda: model(torch.ones(64, 256, device=device)))
    assert (counted.by_dtype, counted.uncounted) == ({"int8": 2 * 64 * 256 * 128}, [])
