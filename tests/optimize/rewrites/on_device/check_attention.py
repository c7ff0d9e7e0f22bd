"""Attention in its many spellings against the same code in eager."""

import math

import pytest
import torch
from torch.nn.functional import linear, softmax
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils.checkpoint import checkpoint

from runner.optimize.kernels.dropout import dropout_factors, new_draws
from runner.optimize.rewrites.ops.attention import attention
from tests.optimize.rewrites.rewriting import DEVICE, DTYPE, assert_agree, random, result_and_grads

LENGTH = 150
POSITIONS = torch.arange(LENGTH, device=DEVICE)
BEHIND = POSITIONS[:, None] - POSITIONS
DOCUMENTS = torch.bucketize(POSITIONS, torch.tensor([7, 130], device=DEVICE))
LEFT_PADDED = (BEHIND >= 0) & (POSITIONS >= 70)
MASKS = {
    "window": (BEHIND >= 0) & (BEHIND < 20),
    "packed": (BEHIND >= 0) & (DOCUMENTS[:, None] == DOCUMENTS),
    "padding": (POSITIONS < 9).view(1, 1, 1, -1),
    "holes": (BEHIND % 3 == 0) & (BEHIND.abs() > 64) | (BEHIND == 0),
}
WIDTHS = [16] if DEVICE == "cpu" else [64, 72, 256]


def heads(count=1, length=LENGTH, width=WIDTHS[0], key_heads=None):
    return [random(1, length, each, width).transpose(1, 2) for each in (count, *[key_heads or count] * 2)]


def joined(result):
    return result.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("mask", MASKS)
def test_a_boolean_mask(rewrite, mask, width):
    assert rewrite(lambda *given: joined(attend(*given)), *heads(width=width), MASKS[mask]) == {"attention"}


def test_a_bias_with_a_gradient_and_shared_keys(rewrite):
    def attend_with_bias(query, key, value, bias):
        hidden = torch.where(MASKS["window"], bias, torch.finfo(DTYPE).min)
        key, value = (each[:, :, None].expand(-1, -1, 2, -1, -1).reshape(query.shape) for each in (key, value))
        return joined(attend(query, key, value, hidden, scale=0.3))

    assert rewrite(attend_with_bias, *heads(2, key_heads=1), random(LENGTH, LENGTH), backend="aot_eager") == {
        "attention"
    }
    assert "expand" not in rewrite.graphs[0]


def by_hand(query, key, value):
    scores = (query @ key.transpose(-2, -1)) * (1.0 / math.sqrt(key.size(-1)))
    return softmax(scores.masked_fill(BEHIND < 0, float("-inf")), dim=-1) @ value


def rows_filled_whole(query, key, value):
    scores = torch.einsum("bhid,bhjd->bhij", query, key) / 8
    return torch.einsum("bhij,bhjd->bhid", scores.masked_fill(~LEFT_PADDED, -1e4).softmax(-1), value)


def rows_of_the_least_float(query, key, value):
    bias = torch.where(LEFT_PADDED, 0.0, torch.finfo(DTYPE).min).to(DTYPE)
    return (query @ key.mT * 0.125 + bias).float().softmax(-1).to(DTYPE) @ value


def capped(query, key, value):
    return (torch.tanh(query @ key.mT * 0.25 / 2.0) * 2.0).softmax(-1) @ value


def unmasked(query, key, value):
    return torch.bmm(torch.bmm(query[0], key[0].mT).div(8).softmax(-1), value[0])[None]


@pytest.mark.parametrize("spelling", [by_hand, rows_filled_whole, rows_of_the_least_float, capped, unmasked])
def test_plain_products(rewrite, spelling):
    assert rewrite(lambda *given: joined(spelling(*given)), *heads()) == {"attention"}, rewrite.reasons


def test_sinks(rewrite):
    def with_sinks(query, key, value, sinks):
        scores = torch.cat([query @ key.mT * 0.2, sinks.reshape(1, -1, 1, 1).expand(1, -1, 40, -1)], dim=-1)
        return joined((scores - scores.max(dim=-1, keepdim=True).values).softmax(-1)[..., :-1] @ value)

    assert rewrite(with_sinks, *heads(2, 40), random(2)) == {"attention"}, rewrite.reasons


def over_queries(query, key, value):
    return (query @ key.mT * 0.1).softmax(-2) @ value


def weights_returned(query, key, value):
    weights = (query @ key.mT * 0.1).softmax(-1)
    return weights @ value + weights[..., :1]


def mildly_filled(query, key, value):
    return (query @ key.mT * 0.1).masked_fill(BEHIND < 0, -5.0).softmax(-1) @ value


def viewed_later(query, key, value):
    return (by_hand(query, key, value) * 2).view(-1)


@pytest.mark.parametrize("code", [over_queries, weights_returned, mildly_filled, viewed_later])
def test_what_only_looks_like_attention_stays(rewrite, code):
    assert not rewrite(code, *heads(2))


def test_dropout_is_the_same_in_both_passes(rewrite):
    inputs = heads()
    torch.manual_seed(1)
    factors = dropout_factors(*(new_draws((1, 1, LENGTH), torch.device(DEVICE)) for _ in range(2)), 0.25)

    def expected(query, key, value):
        weights = (query @ key.mT * 0.2).masked_fill(BEHIND < 0, -math.inf).softmax(-1)
        return (weights * factors).to(DTYPE) @ value

    torch.manual_seed(1)
    found = result_and_grads(
        lambda *given: attention.overload(list(given), None, None, True, 0.2, None, 0.25), inputs, inputs
    )
    assert_agree(found, result_and_grads(expected, inputs, inputs))


def test_heads_from_one_layer_get_one_gradient(rewrite):
    def packed(x):
        return joined(attend(*x.reshape(2, 40, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind(0), is_causal=True))

    assert rewrite(packed, random(2, 40, 96), backend="aot_eager") == {"attention"}, rewrite.reasons
    assert "permute" not in rewrite.graphs[0]


@pytest.mark.parametrize("scale", [None, 0.5])
def test_scaled_and_copied_heads_are_read_where_they_lie(rewrite, scale):
    def layer(x, *weights):
        query, key, value = (linear(x, each) for each in weights)
        split = [each.view(2, 70, 2, 16).transpose(1, 2).contiguous() for each in (0.3 * query, key, value)]
        return joined(attend(*split, scale=scale))

    applied = rewrite(layer, random(2, 70, 32), *(random(32, 32, scale=0.3) for _ in range(3)), backend="aot_eager")
    assert applied == {"query_scale", "projections", "attention"}, rewrite.reasons
    assert "layout = " in rewrite.graphs[0]


def test_scaled_queries_that_are_the_keys_too_keep_their_scale(rewrite):
    def layer(x, value):
        scaled = 0.3 * x
        return joined(attend(scaled, scaled, value) + attend(other := x * 0.5, key=other, value=value))

    assert rewrite(layer, *heads()[:2]) == {"attention"}, rewrite.reasons


HEAD = 32
# Each takes (batch, length, 6 heads, width) apart.
LAYOUTS = {
    "in turn": lambda rows: rows.split(2, 2),
    "keys first": lambda rows: (rows[:, :, 4:], rows[:, :, :2], rows[:, :, 2:4]),
    "by head": lambda rows: rows.unflatten(2, (2, 3)).unbind(3),
    "shared keys": lambda rows: rows.split([4, 1, 1], 2),
}


def by_halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def by_neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., 0::2]), dim=-1).flatten(-2)


def rotary_layer(x, weight, cos, sin, layout="in turn", turn=by_halves, peek=False):
    def rotated(head):
        part, rest = head[..., : cos.shape[-1]], head[..., cos.shape[-1] :]
        return torch.cat([(part.float() * cos + turn(part.float()) * sin).to(head.dtype), rest], -1)

    rows = linear(x, weight)
    query, key, value = (each.transpose(1, 2) for each in LAYOUTS[layout](rows.unflatten(-1, (6, HEAD))))
    query, key = (query, key) if turn is None else (rotated(query), rotated(key))
    result = joined(attend(query, key, value, is_causal=True, enable_gqa=layout == "shared keys"))
    return result + rows[..., :1] if peek else result


def rotary_inputs(columns=HEAD, tables=1, length=70):
    """The two halves of the tables differ, so that a kernel cannot take one for the other."""
    cos, sin = torch.rand(2, tables, 1, length, columns, device=DEVICE)
    return random(2, length, 24), random(6 * HEAD, 24, scale=0.2), cos, sin


@pytest.mark.parametrize("layout", LAYOUTS)
def test_heads_in_any_order_get_one_gradient(rewrite, layout):
    assert rewrite(rotary_layer, *rotary_inputs(), layout, None, backend="aot_eager") == {"attention"}, rewrite.reasons
    assert "layout = " in rewrite.graphs[0]


@pytest.mark.parametrize(
    ("layout", "turn", "columns", "tables"),
    [
        ("in turn", by_halves, HEAD, 2),
        ("by head", by_halves, 8, 1),
        ("shared keys", by_halves, 24, 1),
        ("keys first", by_neighbours, 12, 2),
    ],
)
def test_rope_turns_packed_heads_where_they_lie(rewrite, layout, turn, columns, tables):
    for backend in ("eager", "aot_eager"):
        applied = rewrite(rotary_layer, *rotary_inputs(columns, tables), layout, turn, backend=backend)
        assert applied == {"rotary_attention"}, rewrite.reasons


def test_inductor_copies_nothing_for_rope_and_a_checkpoint_turns_once(rewrite):
    from torch._inductor.utils import run_and_get_code

    def recomputed(*given):
        return checkpoint(rotary_layer, *given, use_reentrant=False)

    for code, turns in [(rotary_layer, 2), (recomputed, 3)]:
        with torch.compiler.config.patch(force_disable_caches=True):
            _, sources = run_and_get_code(rewrite, code, *rotary_inputs(), backend="inductor")
        generated = "".join(sources)
        assert generated.count("rotate_in_place.default(") == turns, rewrite.reasons
        assert "_fused_" not in generated


def test_rope_with_changing_shapes_and_autocast(rewrite):
    # The interpreter has no matmul of bf16.
    code = torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE != "cpu")(rotary_layer)
    compiled = rewrite.compile(code, backend="aot_eager", dynamic=None)
    for length in (70, 81, 93):
        x, weight, *tables = rotary_inputs(8, length=length)
        inputs = [each.detach().float().requires_grad_() for each in (x, weight)]
        assert_agree(*(result_and_grads(each, [*inputs, *tables], inputs) for each in (compiled, code)))
    assert ["cos = " in each for each in rewrite.graphs] == [True, True], rewrite.reasons
    assert rewrite.applied == {"rotary_attention"}


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_rope_overwrites_nothing_that_other_code_can_read(rewrite, backend):
    def given_rows(rows, cos, sin):
        query, key, value = (each.transpose(1, 2) for each in rows.unflatten(-1, (6, HEAD)).split(2, 2))
        return joined(attend(*(each * cos + by_halves(each) * sin for each in (query, key)), value))

    x, weight, *tables = rotary_inputs()
    before = (rows := random(2, 70, 6 * HEAD)).clone()
    rewrite(rotary_layer, x, weight, *tables, "in turn", by_halves, True, backend=backend)
    rewrite(given_rows, rows, *(each.to(DTYPE) for each in tables), backend=backend)
    assert rewrite.applied == {"rotary_attention"} and torch.equal(rows, before)


@pytest.mark.parametrize("width", WIDTHS[:2])
def test_causal_attention_with_shared_keys(rewrite, width):
    def causal(*given):
        return joined(attend(*given, is_causal=True, enable_gqa=True))

    assert rewrite(causal, *heads(2, width=width, key_heads=1)) == {"attention"}, rewrite.reasons


def test_a_few_queries_stay_with_torch(rewrite):
    query, key, value = heads()
    assert not rewrite(lambda *given: joined(attend(*given)), query[:, :, :3], key, value)


@pytest.mark.skipif(DEVICE == "cpu", reason="the interpreter runs one program at a time")
def test_gradients_repeat_exactly_where_torch_is_to_be_deterministic(rewrite):
    inputs = heads(16, 4096, key_heads=4)
    compiled = rewrite.compile(lambda *given: joined(attend(*given, enable_gqa=True)), backend="aot_eager")
    usual = [result_and_grads(compiled, inputs, inputs) for _ in range(3)]
    torch.use_deterministic_algorithms(True)
    try:
        first, *later = (result_and_grads(compiled, inputs, inputs) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    assert rewrite.applied == {"attention"}
    assert all(all(map(torch.equal, first, each)) for each in later)
    assert_agree(first, usual[-1])
