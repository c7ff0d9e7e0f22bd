"""What the fused ops compute, in plain torch, and small inputs on which each is checked before use."""

from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, rms_norm, silu

# Not a multiple of any tile, and more than one.
TOKENS, WIDTH, HEAD_WIDTH, INNER_WIDTH, CLASSES = 144, 160, 32, 272, 336
# Triton builds a kernel again for a size that is no multiple of 16.
POSITIONS = 48


def _matmul(x: Tensor, weight: Tensor, float8: bool) -> Tensor:
    # A check widens the inputs to learn the exact answer, which must not be quantised again.
    if not float8 or x.dtype != torch.bfloat16:
        return linear(x, weight)
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    layer = Float8Linear(*weight.T.shape, bias=False, device="meta", config=Float8LinearConfig(emulate=True))
    result: Tensor = torch.func.functional_call(layer, {"weight": weight}, x)
    return result


def _normed(x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return rms_norm(x.to(wide), gain.shape, gain.to(wide), eps).to(dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    positions, head_width = cos.shape
    heads = x.reshape(-1, positions, x.shape[1] // head_width, head_width)
    low, high = heads.chunk(2, -1)
    return (heads * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]).reshape(x.shape).to(x.dtype)


def attention_inputs(
    x: Tensor,
    gain: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    key_width: int,
    float8: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """RMSNorm, one matmul for queries, keys and values, and RoPE. Gives those three and x, for the residual."""
    merged = _matmul(_normed(x, gain, eps, weight.dtype), weight, float8)
    merged = merged if bias is None else merged + bias
    query, key, value = merged.split([len(weight) - 2 * key_width, key_width, key_width], 1)
    return _rotated(query, cos, sin), _rotated(key, cos, sin), value, x


def feed_forward(
    residual: Tensor, branch: Tensor, gain: Tensor, eps: float, gate: Tensor, up: Tensor, down: Tensor, float8: bool
) -> Tensor:
    """The residual sum, RMSNorm, a SwiGLU MLP and the next residual sum."""
    total = residual + branch
    return total + gated_mlp(_normed(total, gain, eps, down.dtype), gate, up, down, float8)


def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, float8: bool = False) -> Tensor:
    return _matmul(silu(_matmul(x, gate, float8)) * _matmul(x, up, float8), down, float8)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    scale: Tensor,
    ignored: int,
    needs_dx: bool,
    needs_dw: bool,
    float8: bool,
    bias: Tensor | None = None,
    cap: float = 0.0,
) -> Tensor:
    """`scale` times the summed cross-entropy of x @ weight.T + bias, which `cap` bounds softly unless it is 0.

    `needs_dx` and `needs_dw` say which need a gradient.
    """
    logits = _matmul(x, weight, float8)
    logits = logits if bias is None else logits + bias
    logits = (cap * (logits / cap).tanh() if cap else logits).to(torch.promote_types(x.dtype, torch.float32))
    return cross_entropy(logits, labels, ignore_index=ignored, reduction="sum") * scale


def _random(device: str, dtype: torch.dtype, *shape: int, spread: float = 1.0) -> Tensor:
    return (torch.randn(shape) * spread).to(device, dtype).requires_grad_()


def attention_example(
    device: str,
    dtype: torch.dtype,
    float8: bool = False,
    width: int = 0,
    heads: tuple[int, int] = (3, 1),
    head_width: int = HEAD_WIDTH,
) -> list[Any]:
    """`heads` are those of the queries and of the keys."""
    width = width or WIDTH
    x, gain = _random(device, dtype, TOKENS, width), _random(device, dtype, width)
    weight = _random(device, dtype, (heads[0] + 2 * heads[1]) * head_width, width, spread=width**-0.5)
    angles = _random(device, dtype, gcd(TOKENS, POSITIONS), head_width, spread=3).detach()
    cos, sin = angles.cos(), angles.sin()
    return [x, gain, 1e-5, weight, _random(device, dtype, len(weight)), cos, sin, heads[1] * head_width, float8]


def feed_forward_example(device: str, dtype: torch.dtype, float8: bool = False, width: int = 0) -> list[Any]:
    width = width or WIDTH
    residual, branch = (_random(device, dtype, TOKENS, width) for _ in range(2))
    gate, up = (_random(device, dtype, INNER_WIDTH, width, spread=width**-0.5) for _ in range(2))
    down = _random(device, dtype, width, INNER_WIDTH, spread=4 * INNER_WIDTH**-0.5)
    return [residual, branch, _random(device, dtype, width), 1e-5, gate, up, down, float8]


def gated_mlp_example(device: str, dtype: torch.dtype, float8: bool = False) -> list[Any]:
    x, _, _, _, gate, up, down, _ = feed_forward_example(device, dtype)
    return [x, gate, up, down]


def loss_example(device: str, dtype: torch.dtype, float8: bool = False) -> list[Any]:
    x, weight = _random(device, dtype, TOKENS, WIDTH), _random(device, dtype, CLASSES, WIDTH, spread=WIDTH**-0.5)
    labels = torch.randint(CLASSES, (TOKENS,)).masked_fill(torch.arange(TOKENS) % 5 == 0, -100).to(device)
    return [x, weight, labels, torch.tensor(1 / TOKENS, device=device), -100, True, True, float8]
