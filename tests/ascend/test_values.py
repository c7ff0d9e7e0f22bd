"""Values, which the stand-in cannot show: the references of torch_npu's operators, and the fused model on them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import rms_norm, silu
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
