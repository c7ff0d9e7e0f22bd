"""Norms and RoPE through torch_npu's fused operators."""

from typing import Any

import torch
from torch import Tensor

from runner.optimize.rewrites.ops import composite, kernel


def _by_row(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


@kernel(lambda x, *_: [x.new_empty(x.shape), _by_row(x)])
def ascend_rms_norm(x: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    return list(torch.ops.npu.npu_rms_norm(x, weight, eps))


@kernel(lambda grad_out, x, weight, _: [x.new_empty(x.shape), weight.new_empty(weight.shape, dtype=torch.float32)])
def ascend_rms_norm_backward(grad_out: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor) -> list[Tensor]:
    return list(torch.ops.npu.npu_rms_norm_backward(grad_out, x, weight, inverse_rms))


@kernel(lambda x, *_: [x.new_empty(x.shape), _by_row(x), x.new_empty(x.shape)])
def ascend_add_rms_norm(x: Tensor, branch: Tensor, weight: Tensor, eps: float) -> list[Tensor]:
    return list(torch.ops.npu.npu_add_rms_norm(x, branch, weight, eps))


@kernel(lambda x, *_: [x.new_empty(x.shape), _by_row(x), _by_row(x), x.new_empty(x.shape)])
def ascend_add_layer_norm(x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, eps: float) -> list[Tensor]:
    return list(torch.ops.npu.npu_add_layer_norm(x, branch, weight, bias, eps, True))


@kernel(lambda x, *_: [x.new_empty(x.shape), *(x.new_empty(x.shape[-1], dtype=torch.float32) for _ in range(2))])
def ascend_add_layer_norm_backward(grad_out: Tensor, grad_total: Tensor, saved: list[Tensor]) -> list[Tensor]:
    """The operator gives the same gradient for both terms of the sum."""
    return list(torch.ops.npu.npu_add_layer_norm_backward(grad_out, *saved, grad_total)[1:])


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


class _AddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, weight: Tensor, eps: float) -> Any:
        normed, inverse_rms, total = ascend_add_rms_norm(x, branch, weight, eps)
        ctx.save_for_backward(total, weight, inverse_rms)
        return normed, total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        grad, grad_weight = ascend_rms_norm_backward(grad_out, *ctx.saved_tensors)
        grad = grad + grad_total
        return grad, grad, grad_weight, None


class _AddLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        normed, mean, inverse_deviation, total = ascend_add_layer_norm(x, branch, weight, bias, eps)
        ctx.save_for_backward(x, branch, inverse_deviation, mean, weight)
        return normed, total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        grad, *of_parameters = ascend_add_layer_norm_backward(grad_out, grad_total, list(ctx.saved_tensors))
        return grad, grad, *of_parameters, None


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
def add_norm(x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> list[Tensor]:
    """The norm of the sum, and the sum. With a bias it is LayerNorm, and else RMSNorm."""
    if bias is None:
        return list(_AddRMSNorm.apply(x, branch, weight, eps))
    return list(_AddLayerNorm.apply(x, branch, weight, bias, eps))


@composite
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Of (batch, heads, length, width). The operator wants the length before the heads."""
    tables = [each[(None,) * (4 - each.ndim)].transpose(1, 2) for each in (cos, sin)]
    result: Tensor = _Rope.apply(x.transpose(1, 2), *tables)
    return result.transpose(1, 2)
