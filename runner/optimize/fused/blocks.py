"""The kernels of the fused ops. On tensors with no data they launch nothing, and so serve as their own fake kernels.

Each forward returns its results and then what its backward needs. Activations are matrices with a row for each token.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from runner.optimize.fused.ascend import AscendMatmuls
from runner.optimize.fused.float8 import Float8Matmuls
from runner.optimize.fused.matmuls import Matmuls
from runner.optimize.kernels.launch import blocks_in, holds_data
from runner.optimize.kernels.npu import AscendKernels
from runner.optimize.kernels.portable import Finish, kernels_for

# Logits are made in chunks of rows. Each further chunk rounds the weight's gradient once more.
MOST_CHUNKS = 16
CHUNK_ALIGNMENT = 128
# A matmul whose rows are not aligned falls back to a kernel several times slower. Whole cache lines are faster still.
UNALIGNED_UNLESS, PADDED_TO = 8, 64


def _matmuls(like: Tensor, float8: bool) -> Matmuls:
    kernels = kernels_for(like.device)
    return (Float8Matmuls if float8 else AscendMatmuls if isinstance(kernels, AscendKernels) else Matmuls)(kernels)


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
    matmuls = _matmuls(x, float8)
    residual, amax = torch.empty_like(x), matmuls.new_amax(x)
    normed, _, inverse_rms = matmuls.kernels.rms_norm(x, None, gain, eps, weight.dtype, residual, amax)
    merged, *saved = matmuls.linear(normed, amax, weight, bias)
    return [*matmuls.kernels.rope(merged, cos, sin, key_width), residual, inverse_rms, *saved]


def attention_inputs_backward(
    grad_out: list[Tensor],
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    saved: list[Tensor],
    needs_dw: bool,
    needs_db: bool,
    float8: bool,
) -> list[Tensor]:
    *separate, grad_skip = _dense(*grad_out)
    x, gain, weight, cos, sin = _dense(x, gain, weight, cos, sin)
    matmuls = _matmuls(x, float8)
    amax = matmuls.new_amax(x)
    merged = matmuls.kernels.rope_backward(separate, cos, sin, amax)
    inverse_rms, *kept = saved
    grad_normed, *grad_weights = matmuls.linear_backward(merged, amax, weight, kept, needs_dw)
    grad_x, grad_gain = matmuls.kernels.rms_norm_backward(grad_normed, grad_skip, x, gain, inverse_rms)
    return [grad_x, grad_gain, *grad_weights, *([merged.sum(0)] if needs_db else [])]


def feed_forward(
    residual: Tensor, branch: Tensor, gain: Tensor, eps: float, gate: Tensor, up: Tensor, down: Tensor, float8: bool
) -> list[Tensor]:
    residual, branch, gain, *weights = _dense(residual, branch, gain, gate, up, down)
    matmuls = _matmuls(residual, float8)
    into = torch.empty_like(residual) if matmuls.accumulates(residual, down) else None
    amax = matmuls.new_amax(residual)
    normed, total, inverse_rms = matmuls.kernels.rms_norm(residual, branch, gain, eps, down.dtype, into, amax)
    result, *saved = matmuls.mlp(normed, amax, weights, into)
    return [total + result if into is None else result, total, inverse_rms, *saved]


def feed_forward_backward(
    grad_out: Tensor,
    gain: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    saved: list[Tensor],
    needs_dw: bool,
    float8: bool,
) -> list[Tensor]:
    grad_out, gain, *weights = _dense(grad_out, gain, gate, up, down)
    matmuls = _matmuls(grad_out, float8)
    total, inverse_rms, *kept = saved
    grad_normed, *grads = matmuls.mlp_backward(grad_out.to(down.dtype), weights, kept, needs_dw)
    return [*matmuls.kernels.rms_norm_backward(grad_normed, grad_out, total, gain, inverse_rms), *grads]


def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> list[Tensor]:
    x, *weights = _dense(x, gate, up, down)
    result, _, *kept = _matmuls(x, float8=False).mlp(x, None, weights, None)
    return [result, *kept]


def gated_mlp_backward(
    grad_out: Tensor, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, saved: list[Tensor], needs_dw: bool
) -> list[Tensor]:
    grad_out, x, *weights = _dense(grad_out, x, gate, up, down)
    return _matmuls(x, float8=False).mlp_backward(grad_out, weights, [x, *saved], needs_dw)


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
) -> list[Tensor]:
    """The gradients are found at once, while each chunk of logits exists. `needs_dw` goes for the bias too."""
    x, weight, labels = _dense(x, weight, labels)
    classes, needs_db = len(weight), needs_dw and bias is not None
    if classes % UNALIGNED_UNLESS:
        padding = -classes % PADDED_TO
        bias = pad(weight.new_zeros(classes) if bias is None else bias, (0, padding), value=-torch.inf)
        weight = pad(weight, (0, 0, 0, padding))
        labels = labels.masked_fill((labels >= classes) & (labels != ignored), len(weight))
    grad_x, grad_weight = torch.empty_like(x) if needs_dx else None, torch.empty_like(weight) if needs_dw else None
    grad_bias = x.new_zeros(len(weight), dtype=torch.float32) if needs_db else None
    saved = [
        x.new_empty(0) if grad is None else grad[:rows]
        for grad, rows in ((grad_x, None), (grad_weight, classes), (grad_bias, classes))
    ]
    if not holds_data(x):
        return [x.new_empty((), dtype=torch.float32), *saved]
    kernels = kernels_for(x.device)
    logit_bytes = len(x) * len(weight) * x.element_size() * kernels.copies_of_logits(x, weight)
    count = min(blocks_in(logit_bytes, kernels.loss_bytes), MOST_CHUNKS)
    size = blocks_in(blocks_in(len(x), count), CHUNK_ALIGNMENT) * CHUNK_ALIGNMENT
    chunks = [slice(start, start + size) for start in range(0, len(x), size)]
    losses = _matmuls(x, float8).cross_entropy(
        x, weight, labels, ignored, scale, chunks, grad_x, grad_weight, grad_bias, Finish(bias, cap)
    )
    return [losses.sum() * scale, *saved]


def scaled_grad(grad: Tensor, factor: Tensor) -> Tensor:
    return kernels_for(grad.device).scaled(grad.contiguous(), factor)
