"""Each fused op against its formula in float64, on both sides of each limit of torch_npu's operators."""

from dataclasses import replace

import pytest
import torch

from runner.optimize.fused import blocks
from tests.optimize.fused.on_device.check_ops import (
    check_attention_inputs,
    check_feed_forward,
    check_loss,
    each_dtype,
    registered,  # noqa: F401
)


@each_dtype
@pytest.mark.parametrize("shared", [False, True])
def test_attention_inputs(chip, dtype, shared):
    check_attention_inputs(dtype, batch=3, seq=5, width=21, head=6, groups=3, shared=shared, frozen=shared)
    assert chip.calls == {"npu_rms_norm": 1, "npu_rms_norm_backward": 1, "npu_rotary_mul": 4}


@pytest.mark.parametrize(("groups", "rotations"), [(497, 4), (500, 0)])
def test_a_thousand_heads_are_left_to_triton(chip, groups, rotations):
    check_attention_inputs(torch.float32, batch=1, seq=2, width=8, head=2, groups=groups, shared=True)
    assert chip.calls["npu_rotary_mul"] == rotations


@each_dtype
@pytest.mark.parametrize(("inner", "frozen", "swiglus"), [(48, False, 2), (48, True, 1), (44, False, 0)])
def test_feed_forward(chip, dtype, inner, frozen, swiglus):
    check_feed_forward(dtype, tokens=7, width=21, inner=inner, frozen=frozen)
    assert (chip.calls["npu_add_rms_norm"], chip.calls["npu_swiglu"]) == (1, swiglus)


@each_dtype
def test_a_loss_in_several_chunks(chip, monkeypatch, dtype):
    chip.kernels = replace(chip.kernels, loss_bytes=1000)
    monkeypatch.setattr(blocks, "CHUNK_ALIGNMENT", 4)
    check_loss(dtype, tokens=11, width=16, classes=80)


@pytest.mark.parametrize(
    "wrong",
    [
        {"npu_swiglu_backward": lambda grads: grads.roll(grads.shape[1] // 2, 1)},
        {"npu_add_rms_norm": lambda results: (results[0], 1 / results[1], results[2])},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_an_operator_that_we_had_misread_would_show(chip, wrong):
    chip.wrong = wrong
    with pytest.raises(AssertionError, match="gradient"):
        check_feed_forward(torch.float32, tokens=7, width=21, inner=48)
