"""The declarations of the fused ops."""

from typing import Any

import torch
from torch import Tensor

from runner.devices.detect import CLASS_NAMES
from runner.dtypes import short_name
from runner.errors import RunError
from runner.flops.work import Work
from runner.optimize.fused import blocks, references
from runner.optimize.ops.declaration import Function, declare, taped
from runner.optimize.providers import is_interpreting

__all__ = ["attention_inputs", "feed_forward", "gated_mlp", "linear_cross_entropy"]

DEVICES = [kind for kind in CLASS_NAMES if kind != "cpu" or is_interpreting()]

Grads = dict[str, Tensor]


def _declare(kernel: Function, **parts: Any) -> Function:
    return taped(declare(kernel.__name__, kernels=dict.fromkeys(DEVICES, kernel), fake=kernel, **parts))


def _work(x: Tensor, weight: Tensor, matmuls: int, float8: bool) -> Work:
    dtype = "fp8" if float8 else short_name(weight.dtype)
    return Work(2 * x.shape[0] * weight.numel() * matmuls, dtype=dtype)


_attention_inputs_backward = _declare(
    blocks.attention_inputs_backward,
    flops=lambda _, x, gain, weight, cos, sin, saved, needs_dw, needs_db, float8: _work(
        x, weight, 1 + needs_dw, float8
    ),
)
_feed_forward_backward = _declare(
    blocks.feed_forward_backward,
    flops=lambda x, gain, gate, up, down, saved, needs_dw, float8: _work(x, down, 3 + 3 * needs_dw, float8),
)
_gated_mlp_backward = _declare(
    blocks.gated_mlp_backward,
    flops=lambda _, x, gate, up, down, saved, needs_dw: _work(x, down, 3 + 3 * needs_dw, float8=False),
)
_scaled_grad = _declare(blocks.scaled_grad, flops=lambda grad, factor: 0)


def _require_first_order() -> None:
    if torch.is_grad_enabled():
        raise RunError("A fused layer has no second derivative. Train with create_graph=True on the plain model.")


def _attention_grads(
    grad_out: list[Tensor],
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    float8: bool,
    saved: list[Tensor],
    needed: set[str],
) -> Grads:
    _require_first_order()
    wanted = {name: name in needed for name in ("weight", "bias")}
    found = _attention_inputs_backward(grad_out, x, gain, weight, cos, sin, saved, *wanted.values(), float8)
    return dict(zip(["x", "gain", *filter(wanted.get, wanted)], found, strict=True))


def _feed_forward_grads(
    grad_out: Tensor,
    gain: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    float8: bool,
    saved: list[Tensor],
    needed: set[str],
) -> Grads:
    _require_first_order()
    needs_dw = not needed.isdisjoint(["gate", "up", "down"])
    grad_total, grad_gain, *rest = _feed_forward_backward(grad_out, gain, gate, up, down, saved, needs_dw, float8)
    return {"residual": grad_total, "branch": grad_total, "gain": grad_gain, **_mlp_weight_grads(rest)}


def _gated_mlp_grads(
    grad_out: Tensor, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, saved: list[Tensor], needed: set[str]
) -> Grads:
    grad_x, *rest = _gated_mlp_backward(grad_out, x, gate, up, down, saved, bool(needed - {"x"}))
    return {"x": grad_x, **_mlp_weight_grads(rest)}


def _mlp_weight_grads(found: list[Tensor]) -> Grads:
    return {"down": found[0], "gate": found[1][0], "up": found[1][1]} if found else {}


def _loss_grads(grad_out: Tensor, saved: list[Tensor], needed: set[str]) -> Grads:
    named = zip(["x", "weight", "bias"], saved, strict=True)
    return {
        name: (torch.mul if name == "bias" else _scaled_grad)(found, grad_out)
        for name, found in named
        if name in needed
    }


attention_inputs = _declare(
    blocks.attention_inputs,
    reference=references.attention_inputs,
    example=references.attention_example,
    results=4,
    backward=_attention_grads,
    flops=lambda x, gain, eps, weight, bias, cos, sin, key_width, float8: _work(x, weight, 1, float8),
)
feed_forward = _declare(
    blocks.feed_forward,
    reference=references.feed_forward,
    example=references.feed_forward_example,
    results=1,
    backward=_feed_forward_grads,
    flops=lambda x, branch, gain, eps, gate, up, down, float8: _work(x, down, 3, float8),
)
gated_mlp = _declare(
    blocks.gated_mlp,
    reference=references.gated_mlp,
    example=references.gated_mlp_example,
    results=1,
    backward=_gated_mlp_grads,
    flops=lambda x, gate, up, down: _work(x, down, 3, float8=False),
)
linear_cross_entropy = _declare(
    blocks.linear_cross_entropy,
    reference=references.linear_cross_entropy,
    example=references.loss_example,
    results=1,
    backward=_loss_grads,
    flops=lambda x, weight, labels, scale, ignored, needs_dx, needs_dw, float8, *_: _work(
        x, weight, 1 + needs_dx + needs_dw, float8
    ),
)
