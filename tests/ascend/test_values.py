"""Values, which the stand-in cannot show: the references of torch_npu's operators, and the fused model on them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import gelu, layer_norm, rms_norm, scaled_dot_product_attention, silu
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.ascend import references
from tests.conftest import ROOT

CALLS = references.example_calls(torch.float32)


def test_each_operator_that_we_call_has_a_reference():
    sources = (path.read_text() for folder in ("runner", "stages") for path in (ROOT / folder).rglob("*.py"))
    called = {
        name
        for source in sources
        for name in re.findall(r"(?:ops\.npu|torch_npu)\.(npu_\w+|scatter_update_)\(", source)
    }
    assert called == {function.__name__ for function in references.REFERENCES.values()} == CALLS.keys()


def test_the_references_agree_with_torch_and_its_autograd():
    grad, x, gamma, rstd = CALLS["npu_rms_norm_backward"]
    expected, backward = torch.func.vjp(lambda x, gamma: rms_norm(x, gamma.shape, gamma, 1e-6), x, gamma)
    torch.testing.assert_close(references.npu_rms_norm(x, gamma)[0], expected)
    torch.testing.assert_close(references.npu_add_rms_norm(x / 2, x / 2, gamma), (expected, rstd, x))
    torch.testing.assert_close(references.npu_rms_norm_backward(grad, x, gamma, rstd), backward(grad))

    grad, x = CALLS["npu_swiglu_backward"]
    expected, backward = torch.func.vjp(lambda x: silu(x[:, :64]) * x[:, 64:], x)
    torch.testing.assert_close(references.npu_swiglu(x), expected)
    torch.testing.assert_close((references.npu_swiglu_backward(grad, x),), backward(grad))

    x, cos, sin = CALLS["npu_rotary_mul"]
    expected, _ = apply_rotary_pos_emb(x, x, cos[:, :, 0], sin[:, :, 0], unsqueeze_dim=2)
    torch.testing.assert_close(references.npu_rotary_mul(x, cos, sin), expected)


def test_the_references_of_attention_geglu_and_layer_norm_do_too():
    *heads, grad, count, layout, named = CALLS["npu_fusion_attention_grad"]
    bias = (named["pse"] * named["scale_value"]).masked_fill(named["atten_mask"], -torch.inf)

    def attend(*heads):
        heads = [each.transpose(1, 2) for each in heads]
        return scaled_dot_product_attention(*heads, bias, scale=named["scale_value"], enable_gqa=True).transpose(1, 2)

    expected, backward = torch.func.vjp(attend, *heads)
    torch.testing.assert_close(named["attention_in"], expected)
    found = references.npu_fusion_attention_grad(*heads, grad, count, layout, **named)
    torch.testing.assert_close(found[:3], backward(grad))

    grad, x, kept = CALLS["npu_geglu_grad"]
    expected, backward = torch.func.vjp(lambda x: x[:, :64] * gelu(x[:, 64:], approximate="tanh"), x)
    torch.testing.assert_close(references.npu_geglu(x)[0], expected)
    torch.testing.assert_close((references.npu_geglu_grad(grad, x, kept),), backward(grad))

    grad, x, branch, _, _, gamma, grad_sum = given = CALLS["npu_add_layer_norm_backward"]
    expected, backward = torch.func.vjp(
        lambda x, branch, gamma, beta: (layer_norm(x + branch, gamma.shape, gamma, beta), x + branch),
        *(x, branch, gamma, gamma),
    )
    torch.testing.assert_close(references.npu_add_layer_norm(x, branch, gamma, gamma, 1e-5, True)[::3], expected)
    torch.testing.assert_close(references.npu_add_layer_norm_backward(*given), backward((grad, grad_sum)))


def test_the_ascend_form_of_the_fused_model_is_right():
    """Triton picks its interpreter when it is imported, so these need a process of their own."""
    checks = sorted(Path(__file__).with_name("on_references").glob("check_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *checks]
    variables = os.environ | {"KERNEL_DEVICE": "cpu", "TRITON_INTERPRET": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


@pytest.mark.npu
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-4), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
def test_the_chip_agrees_with_the_references(dtype, rounding):
    for name, real, ours in references.beside_the_real_operators(dtype):
        torch.testing.assert_close(real, ours, rtol=rounding, atol=rounding, msg=f"{name}: {{}}".format)
