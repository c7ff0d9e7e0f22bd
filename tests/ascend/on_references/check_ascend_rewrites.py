"""The rewrites for Ascend on a CPU, where torch_npu's operators are their references."""

import pytest
import torch

from runner.optimize.fused import ops
from runner.optimize.ops.declaration import register
from runner.optimize.ops.loading import declarations_in
from runner.optimize.rewrites import catalog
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


def test_a_block_that_is_not_llamas_goes_to_the_fused_operators(rewrite, chip):
    model, inputs = families.text("phi3", (2, 6), 1, **families.sized(64, 96, 2, 1, 96, pad_token_id=0))
    model.float().set_attn_implementation("eager")
    expected = result_and_grads(lambda: model(**inputs).logits, (), list(model.parameters()))
    (block,) = families.blocks_of(model)
    block.forward = rewrite.compile(block.forward, backend="aot_eager")
    model(**inputs)
    chip.calls.clear()
    assert_agree(result_and_grads(lambda: model(**inputs).logits, (), list(model.parameters())), expected)
    assert rewrite.applied == {"attention", "mlp", "rms_norm", "rope"}, rewrite.reasons
    # SwiGLU's result is made again in the backward pass.
    assert chip.calls == {
        "npu_rms_norm": 2,
        "npu_rms_norm_backward": 2,
        "npu_rotary_mul": 4,
        "npu_swiglu": 2,
        "npu_swiglu_backward": 1,
    }


def by_hand(x, weight):
    return x / torch.sqrt((x * x).mean(-1, keepdim=True) + 1e-5) * (1 + weight)


def test_a_norm_written_by_hand(rewrite):
    assert rewrite(by_hand, random(3, 5, 64), random(64)) == {"rms_norm"}


def test_an_operator_that_we_had_misread_is_passed_over(rewrite, chip):
    chip.wrong["npu_rms_norm_backward"] = lambda grads: (grads[0], 1.01 * grads[1])
    assert not rewrite(by_hand, random(3, 5, 64), random(64))
    assert "differs from the model's code" in rewrite.reasons
