"""RMSNorm, RoPE and SwiGLU through torch_npu's fused operators."""

from typing import Any

import torch
from torch import Tensor

from runner.optimize.fused.ops import gated_mlp
from runner.optimize.rewrites.ops import composite, kernel


@kernel(lambda x, *_: [x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)])
def ascend_rms_norm(x: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    return list(torch.ops.npu.npu_rms_norm(x, weight, eps))


@kernel(lambda grad_out, x, weight, _: [x.new_empty(x.shape), weight.new_empty(weight.shape, dtype=torch.float32)])
def ascend_rms_norm_backward(grad_out: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor) -> list[Tensor]:
    return list(torch.ops.npu.npu_rms_norm_backward(grad_out, x, weight, inverse_rms))


@kernel(lambda x, *_: x.new_empty(x.shape))
def ascend_rotary_mul(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated: Tensor = torch.ops.npu.npu_rotary_mul(x, cos, sin)
    return rotated


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Any:
        normed, inverse_rms = ascend_rms_norm(x, weight, eps)
        ctx.save_for_backward(x, weight, inverse_rms)
        return normed

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return *ascend_rms_norm_backward(grad_out, *ctx.saved_tensors), None


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        return ascend_rotary_mul(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        # The transpose of the rotation is a rotation too, with the sine's halves exchanged and negated.
        return ascend_rotary_mul(grad_out, cos, -sin.roll(sin.shape[-1] // 2, -1)), None, None


@composite
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    result: Tensor = _RMSNorm.apply(x, weight, eps)
    return result


@composite
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Of (batch, heads, length, width). The operator wants the length before the heads."""
    tables = [each[(None,) * (4 - each.ndim)].transpose(1, 2) for each in (cos, sin)]
    result: Tensor = _Rope.apply(x.transpose(1, 2), *tables)
    return result.transpose(1, 2)


@composite
def swiglu_mlp(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    lora_a: list[Tensor | None],
    lora_b: list[Tensor | None],
    scales: list[float],
    activation: str,
    dropout: float,
) -> Tensor:
    """Called as `mlp` is, with nothing but the weights of gate, up and down."""
    result: Tensor = gated_mlp(x.flatten(0, -2), *weights)
    return result.view(*x.shape[:-1], -1)
