"""The built-in operators that are several torch calls."""

import torch
from torch import Tensor
from torch.nn import functional


def silu_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def gelu_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate) * up


def fused_add_rms_norm(x: Tensor, residual: Tensor, normalised: list[int], weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x + residual, normalised, weight, eps)


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin
