"""The kernels of the fused ops. On tensors with no data they launch nothing, and so serve as their own fake kernels.

Each forward returns its results and then what its backward needs. Activations are matrices with a row for each token.
"""

import torch
from torch import Tensor

from runner.optimize.fused.float8 import Float8Products
from runner.optimize.fused.products import Products
from runner.optimize.kernels.launch import blocks_in, holds_data
from runner.optimize.kernels.portable import kernels_for

# Logits are made in chunks of rows. Each further chunk rounds the weight's gradient once more.
MOST_CHUNKS = 16
CHUNK_ALIGNMENT = 128


def _products(like: Tensor, float8: bool) -> Products:
    return (Float8Products if float8 else Products)(kernels_for(like.device))


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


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
) -> list[Tensor]:
    x, gain, weight, cos, sin = _dense(x, gain, weight, cos, sin)
    products = _products(x, float8)
    residual, peak = torch.empty_like(x), products.new_peak(x)
    normed, _, inverse_rms = products.kernels.rms_norm(x, None, gain, eps, weight.dtype, residual, peak)
    merged, *saved = products.linear(normed, peak, weight, bias)
    return [*products.kernels.rope(merged, cos, sin, key_width), residual, inverse_rms, *saved]


def attention_inputs_backward(
    incoming: list[Tensor],
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    saved: list[Tensor],
    of_weight: bool,
    of_bias: bool,
    float8: bool,
) -> list[Tensor]:
    *separate, bypass = _dense(*incoming)
    x, gain, weight, cos, sin = _dense(x, gain, weight, cos, sin)
    products = _products(x, float8)
    peak = products.new_peak(x)
    merged = products.kernels.rope_backward(separate, cos, sin, peak)
    of_normed, *of_weights = products.linear_backward(merged, peak, weight, saved[1:], of_weight)
    of_x, of_gain = products.kernels.rms_norm_backward(of_normed, bypass, x, gain, saved[0])
    return [of_x, of_gain, *of_weights, *([merged.sum(0)] if of_bias else [])]


def feed_forward(
    residual: Tensor, branch: Tensor, gain: Tensor, eps: float, gate: Tensor, up: Tensor, down: Tensor, float8: bool
) -> list[Tensor]:
    residual, branch, gain, *weights = _dense(residual, branch, gain, gate, up, down)
    products = _products(residual, float8)
    into = torch.empty_like(residual) if products.accumulates(residual, down) else None
    peak = products.new_peak(residual)
    normed, total, inverse_rms = products.kernels.rms_norm(residual, branch, gain, eps, down.dtype, into, peak)
    result, *saved = products.mlp(normed, peak, weights, into)
    return [total + result if into is None else result, total, inverse_rms, *saved]


def feed_forward_backward(
    incoming: Tensor,
    gain: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    saved: list[Tensor],
    of_weights: bool,
    float8: bool,
) -> list[Tensor]:
    incoming, gain, *weights = _dense(incoming, gain, gate, up, down)
    products = _products(incoming, float8)
    total, inverse_rms, *kept = saved
    of_normed, *gradients = products.mlp_backward(incoming.to(down.dtype), weights, kept, of_weights)
    return [*products.kernels.rms_norm_backward(of_normed, incoming, total, gain, inverse_rms), *gradients]


def linear_cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, scale: Tensor, ignored: int, of_x: bool, of_weight: bool, float8: bool
) -> list[Tensor]:
    """The gradients are found at once, while each chunk of logits exists."""
    x, weight, labels = _dense(x, weight, labels)
    gradients = [torch.empty_like(x) if of_x else None, torch.empty_like(weight) if of_weight else None]
    saved = [x.new_empty(0) if gradient is None else gradient for gradient in gradients]
    if not holds_data(x):
        return [x.new_empty((), dtype=torch.float32), *saved]
    kernels = kernels_for(x.device)
    logit_bytes = len(x) * len(weight) * x.element_size() * kernels.copies_of_logits(x, weight)
    count = min(blocks_in(logit_bytes, kernels.loss_bytes), MOST_CHUNKS)
    size = blocks_in(blocks_in(len(x), count), CHUNK_ALIGNMENT) * CHUNK_ALIGNMENT
    chunks = [slice(start, start + size) for start in range(0, len(x), size)]
    losses = _products(x, float8).cross_entropy(x, weight, labels, ignored, scale, chunks, *gradients)
    return [losses.sum() * scale, *saved]
