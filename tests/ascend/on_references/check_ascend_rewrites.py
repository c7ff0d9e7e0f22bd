"""The rewrites for Ascend on a CPU, where torch_npu's operators are their references."""

from functools import partial
from unittest.mock import ANY, Mock

import pytest
import torch
from torch.nn.functional import gelu, linear, scaled_dot_product_attention, silu
from torch.utils.checkpoint import checkpoint

from runner.optimize.fused import ops
from runner.optimize.kernels import npu_masks
from runner.optimize.ops.declaration import register
from runner.optimize.ops.loading import declarations_in
from runner.optimize.rewrites import catalog
from runner.optimize.rewrites.ops.ascend_experts import ascend_experts
from runner.undo import UndoLog
from tests.benchmarks import families
from tests.optimize.rewrites.rewriting import assert_agree, random, result_and_grads, rewriting


@pytest.fixture
def rewrite(monkeypatch):
    monkeypatch.setattr(catalog, "rewrites_on", lambda device: catalog.on_ascend())
    with UndoLog() as undo, rewriting() as rewritten:
        for declared in declarations_in(ops):
            register(declared, undo)
        yield rewritten


def through_blocks(rewrite, chip, model, inputs):
    """Gives the calls of one step, once the logits and each gradient are found to be the plain model's."""
    step = partial(result_and_grads, lambda: model(**inputs).logits, (), list(model.parameters()))
    expected = step()
    for block in families.blocks_of(model):
        block.forward = rewrite.compile(block.forward, backend="aot_eager")
    step()
    chip.calls.clear()
    # Some gradients, such as that of the keys' bias, are zero but for rounding.
    assert_agree(*([each[0], torch.cat([grad.flatten() for grad in each[1:]])] for each in (step(), expected)))
    return {name.removeprefix("npu_"): count for name, count in chip.calls.items()}


def small(kind, attention, task="CausalLM", **settings):
    sizes = families.sized(64, 96, 2, 1, 96, pad_token_id=0, initializer_range=0.1, **settings)
    model, inputs = families.text(kind, (2, 6), 1, task, **sizes)
    model.float().eval().set_attn_implementation(attention)
    return model, inputs | {"attention_mask": (torch.arange(6) < torch.tensor([[6], [4]])).long()}


ATTENTION = {"fusion_attention": 1, "fusion_attention_grad": 1}
RMS_NORMS = {"rms_norm": 1, "add_rms_norm": 1, "rms_norm_backward": 2, "rotary_mul": 4}
LAYER_NORM = {"add_layer_norm": 1, "add_layer_norm_backward": 1}
EXPERTS = {"moe_token_permute": 1, "moe_token_unpermute": 2, "moe_token_unpermute_grad": 1, "grouped_matmul": 6}
MODELS = {
    # SwiGLU's result is made again in the backward pass.
    "phi3": (["eager"], {}, RMS_NORMS | {"swiglu": 2, "swiglu_backward": 1}),
    "gemma": (["sdpa"], {"head_dim": 32}, RMS_NORMS | {"geglu": 1, "geglu_grad": 1}),
    "gpt2": (["sdpa"], {}, LAYER_NORM | {"gelu": 1, "gelu_backward": 1}),
    "bert": (["eager", "MaskedLM"], {}, dict.fromkeys(LAYER_NORM, 2)),
    "mixtral": (["sdpa"], {"num_local_experts": 4}, RMS_NORMS | EXPERTS | {"swiglu": 1, "swiglu_backward": 1}),
    # It has sinks, a window, and experts with a bias.
    "gpt_oss": (
        ["eager"],
        {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 3},
        {"rms_norm": 1, "add_rms_norm": 1, "rms_norm_backward": 2, "grouped_matmul": 6},
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_block_goes_to_the_fused_operators(rewrite, chip, kind):
    given, settings, calls = MODELS[kind]
    assert through_blocks(rewrite, chip, *small(kind, *given, **settings)) == ATTENTION | calls, rewrite.reasons
    assert ("projections" in rewrite.applied) == (kind not in ("phi3", "gpt2"))


def heads():
    return [random(2, count, 12, 16) for count in (4, 2, 2)]


def attend(query, key, value, mask, dropout=0.0):
    return scaled_dot_product_attention(query, key, value, mask, dropout, enable_gqa=True).transpose(1, 2).flatten(2)


ROW = torch.arange(12)[:, None]
CAUSAL, DOCUMENT = ROW.T <= ROW, torch.tensor([[0] * 5 + [1] * 7, [0] * 2 + [1] * 9 + [2]])
ALIBI = (ROW.T - ROW) * torch.tensor([0.5, 0.25, 0.1, 0.01])[:, None, None]
MASKS = {
    "window": (CAUSAL & (ROW - ROW.T < 4), {"pre_tockens": 3, "next_tockens": 0}),
    "both sides": (torch.where((ROW - ROW.T).abs() <= 2, 0.0, -1e30), {"pre_tockens": 2, "next_tockens": 2}),
    "documents": (
        (CAUSAL & (DOCUMENT[..., None] == DOCUMENT[:, None]))[:, None],
        {"actual_seq_qlen": [5, 12, 14, 23, 24]},
    ),
    "left padding": (CAUSAL & (ROW.T >= 3), {"pre_tockens": 8, "next_tockens": 0, "inner_precise": 2}),
    "padded keys": ((DOCUMENT == 1)[:, None, None], {"pre_tockens": 9, "next_tockens": 11}),
    "alibi": (ALIBI.masked_fill(~CAUSAL, -torch.inf), {"pre_tockens": 11, "next_tockens": 0, "pse": ANY}),
}


@pytest.mark.parametrize("name", MASKS)
def test_the_operator_is_told_what_a_mask_lets_it_skip(rewrite, chip, name):
    mask, told = MASKS[name]
    assert rewrite(attend, *heads(), mask) == {"attention"}, rewrite.reasons
    options = chip.keywords["npu_fusion_attention_grad"]
    assert {each: options[each] for each in told} == told and ("pse" in options) == ("pse" in told)


def test_a_mask_is_read_once_and_again_after_a_write(rewrite, monkeypatch):
    mask, given, compiled = MASKS["window"][0].clone(), heads(), rewrite.compile(attend, backend="aot_eager")
    compiled(*given, mask)
    monkeypatch.setattr(npu_masks, "_sparse", reads := Mock(wraps=npu_masks._sparse))
    for count in range(2):
        assert_agree(*(result_and_grads(each, (*given, mask), given) for each in (compiled, attend)))
        assert reads.call_count == count
        mask[0] = True


def test_a_mask_from_inside_the_graph_and_a_row_that_it_hides_whole(rewrite):
    def plain(query, key, value, visible):
        weights = (query @ key.mT / 4 + torch.where(visible, ALIBI[:2], -1e30)).softmax(-1)
        result = (weights @ value).transpose(1, 2).flatten(2)
        # torch gives such a row's scores a gradient, though they change nothing.
        return torch.where(visible.any(-1, keepdim=True), result, result.detach())

    assert rewrite(plain, *(random(2, 2, 12, 16) for _ in range(3)), MASKS["left padding"][0]) == {"attention"}


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_both_passes_drop_the_same_weights(rewrite, is_checkpointed):
    """The result is linear in the values. So for one draw, it sums to the values times their gradient."""

    def dropped(*given):
        return checkpoint(attend, *given, 0.5, use_reentrant=False) if is_checkpointed else attend(*given, 0.5)

    given, compiled = heads(), rewrite.compile(dropped, backend="aot_eager")
    result, other = (compiled(*given, MASKS["documents"][0]) for _ in range(2))
    (grad,) = torch.autograd.grad(result.sum(), given[2])
    torch.testing.assert_close((grad * given[2]).sum(), result.sum(), rtol=1e-4, atol=1e-4)
    assert rewrite.applied == {"attention"} and not torch.allclose(result, other)


def test_a_learned_bias_stays_with_torch(rewrite):
    assert not rewrite(attend, *heads(), random(1, 4, 12, 12))
    assert "no gradient for a bias" in rewrite.reasons


def test_an_operator_that_is_wrong_only_on_documents_is_passed_over(rewrite, chip):
    chip.wrong["npu_fusion_attention"] = lambda results: (results[0] * (5 - results[0].dim()), *results[1:])
    assert not rewrite(attend, *heads(), CAUSAL)
    assert "differs from the model's code" in rewrite.reasons


def gelu_mlp(x, up, down):
    return gelu(x @ up) @ down


def test_a_missing_operator_is_passed_over(rewrite, chip):
    given = [random(*shape, scale=0.2, dtype=torch.bfloat16) for shape in ((5, 32), (32, 64), (64, 32))]
    chip.wrong["npu_gelu_backward"] = Mock(side_effect=RuntimeError("aclnnGeluBackwardV2 not in libopapi.so"))
    assert not rewrite(gelu_mlp, *given)
    assert "not in libopapi.so" in rewrite.reasons
    chip.wrong.clear()
    torch.compiler.reset()
    assert rewrite(gelu_mlp, *given) == {"mlp"}


def test_a_choice_past_the_last_expert_adds_nothing(rewrite):
    given = x, weights, gate_up, down = random(3, 16), random(3, 2), random(2, 32, 16), random(2, 16, 16)
    choices = torch.tensor([[0, 2], [2, 2], [1, 0]])

    def plain():
        gates, ups = torch.einsum("th,eih->tei", x, gate_up).chunk(2, -1)
        shares = (weights[..., None] * (choices[..., None] == torch.arange(2))).sum(1)
        return torch.einsum("te,tei,ehi->th", shares, silu(gates) * ups, down)

    ours = partial(ascend_experts.overload, x, choices, weights, gate_up, down, "silu")
    assert_agree(*(result_and_grads(each, (), given) for each in (ours, plain)))


def by_hand(x, weight):
    return x / torch.sqrt((x * x).mean(-1, keepdim=True) + 1e-5) * (1 + weight)


def test_a_norm_written_by_hand(rewrite):
    assert rewrite(by_hand, random(3, 5, 64), random(64)) == {"rms_norm"}


def test_an_operator_that_we_had_misread_is_passed_over(rewrite, chip):
    chip.wrong["npu_rms_norm_backward"] = lambda grads: (grads[0], 1.01 * grads[1])
    assert not rewrite(by_hand, random(3, 5, 64), random(64))
    assert "differs from the model's code" in rewrite.reasons


def test_frozen_projections_are_merged_where_sizes_change(rewrite):
    def both(x, first, second):
        return linear(x, first) * linear(x, second)

    weights = [random(16, 32).detach() for _ in range(2)]
    for x in (random(2, 5, 32), random(3, 7, 32)):
        assert rewrite(both, x, *weights, backend="aot_eager", dynamic=None) == {"projections"}
    assert len(rewrite.graphs) == 2 and not rewrite.reasons
