"""MLPs through torch_npu's fused activations."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.optimize.fused.ops import gated_mlp
from runner.optimize.kernels.epilogues import ACTIVATIONS
from runner.optimize.kernels.npu import SWIGLU_ROW_BYTES, swiglu, swiglu_backward
from runner.optimize.rewrites.ops import composite, kernel

GELUS = {"gelu": "none", "gelu_tanh": "tanh"}


def _half_as_wide(both: Tensor) -> Tensor:
    return both.new_empty((*both.shape[:-1], both.shape[-1] // 2))


@kernel(lambda x, _: x.new_empty(x.shape))
def ascend_gelu(x: Tensor, approximate: str) -> Tensor:
    result: Tensor = torch.ops.npu.npu_gelu(x, approximate=approximate)
    return result


@kernel(lambda grad_out, x, _: x.new_empty(x.shape))
def ascend_gelu_backward(grad_out: Tensor, x: Tensor, approximate: str) -> Tensor:
    grad: Tensor = torch.ops.npu.npu_gelu_backward(grad_out, x, approximate=approximate)
    return grad


@kernel(lambda both, activation: [_half_as_wide(both) for _ in range(1 + (activation in GELUS))])
def ascend_gate(both: Tensor, activation: str) -> list[Tensor]:
    """After GeGLU's result comes the GELU alone, which its gradient needs."""
    if activation not in GELUS:
        return [swiglu(both)]
    return list(torch.ops.npu.npu_geglu(both, -1, int(GELUS[activation] == "tanh"), True))


@kernel(lambda grad_out, saved, _: saved[0].new_empty(saved[0].shape))
def ascend_gate_backward(grad_out: Tensor, saved: list[Tensor], activation: str) -> Tensor:
    if activation not in GELUS:
        return swiglu_backward(grad_out.contiguous(), saved[0])
    grad: Tensor = torch.ops.npu.npu_geglu_grad(grad_out, *saved, -1, int(GELUS[activation] == "tanh"), True)
    return grad


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, approximate: str) -> Any:
        ctx.save_for_backward(x)
        ctx.approximate = approximate
        return ascend_gelu(x, approximate)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return ascend_gelu_backward(grad_out, *ctx.saved_tensors, ctx.approximate), None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, activation: str) -> Any:
        result, *kept = ascend_gate(both, activation)
        ctx.save_for_backward(both, *kept)
        ctx.activation = activation
        return result

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return ascend_gate_backward(grad_out, list(ctx.saved_tensors), ctx.activation), None


def gated(both: Tensor, activation: str) -> Tensor:
    """Of the gate and up projections, side by side."""
    if activation in GELUS or (activation == "silu" and both.shape[-1] * both.element_size() % SWIGLU_ROW_BYTES == 0):
        result: Tensor = _Gate.apply(both, activation)
        return result
    gate, up = both.chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


@composite
def ascend_mlp(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    lora_a: list[Tensor | None],
    lora_b: list[Tensor | None],
    scales: list[float],
    activation: str,
    dropout: float,
) -> Tensor:
    """Called as `mlp` is: SwiGLU or GeGLU with no bias, or GELU. It has no adapters and no dropout."""
    if activation == "silu":
        result: Tensor = gated_mlp(x.flatten(0, -2), *weights)
        return result.view(*x.shape[:-1], -1)
    *first, down = weights
    if len(first) == 2:
        return functional.linear(gated(functional.linear(x, torch.cat(first)), activation), down)
    return functional.linear(_Gelu.apply(functional.linear(x, first[0], biases[0]), GELUS[activation]), down)
