"""The rewritten blocks on the real torch_npu: what reaches CANN, and that each op's fake results are its real ones."""

from functools import partial

import pytest
import torch

from runner import api
from runner.optimize.call import regional
from runner.optimize.ops.declaration import ANY_DEVICE, Declaration
from runner.optimize.rewrites import rewriter
from runner.tensors import tensors_in
from tests.benchmarks import families

ATTENTION = {"FlashAttentionScore", "FlashAttentionScoreGrad"}
MODELS = {
    "gpt2": ({}, {"AddLayerNorm", "AddLayerNormGrad", "GeluV2", "GeluBackwardV2"}),
    "gemma": ({"head_dim": 32}, {"GeGluV3", "GeGluV3Backward", "RmsNormGrad"}),
    "mixtral": ({"num_local_experts": 4}, {"MoeTokenPermute", "MoeTokenUnpermuteGrad", "SwiGluGrad", "AddRmsNorm"}),
}


def comparing_with_its_fake(declared, *arguments, **named):
    results = declared.kernels[ANY_DEVICE](*arguments, **named)
    assert declared.is_composite or described(results) == described(declared.fake(*arguments)), declared.name
    return results


def described(results):
    return [(each.shape, each.stride(), each.dtype, each.device) for each in tensors_in(results)]


@pytest.mark.parametrize("kind", MODELS)
def test_a_block_reaches_the_fused_kernels(npu, calls, monkeypatch, kind):
    """The stand-in computes nothing, so the check of values is left out."""
    monkeypatch.setattr(rewriter, "require_agreement", lambda *_: None)
    monkeypatch.setattr(regional, "difference", lambda *_: None)
    monkeypatch.setattr(Declaration, "kernel_for", lambda self, _: partial(comparing_with_its_fake, self))
    settings, kernels = MODELS[kind]
    model, inputs = families.text(kind, (2, 16), 2, **families.sized(64, 96, 2, 1, 96, **settings))
    model.set_attn_implementation("eager")
    layers = api.optimize(model.base_model.to(npu.torch_device).train(), backend="aot_eager", fuse_from=1)
    layers(inputs["input_ids"].to(npu.torch_device))[0].sum().backward()
    api.optimization_of(layers).undo()
    assert {name.removeprefix("aclnn") for name, _ in calls("kernel")} >= ATTENTION | kernels


def test_torchs_fused_adamw_is_one_kernel_a_weight(npu, calls):
    layer = torch.nn.Linear(8, 8).to(npu.torch_device)
    for weight in layer.parameters():
        weight.grad = torch.zeros_like(weight)
    torch.optim.AdamW(layer.parameters(), fused=True).step()
    assert [name for name, _ in calls("kernel")].count("aclnnApplyAdamWV2") == 2
