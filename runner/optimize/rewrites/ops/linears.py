"""Linear layers that share their input, and an MLP. Any layer may have a bias and a LoRA adapter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.optimize.kernels.dropout import new_draws
from runner.optimize.kernels.epilogues import epilogues_for, new_sums
from runner.optimize.rewrites.ops import composite, kernel

Grads = tuple[Tensor | None, ...]


def _rows(x: Tensor, width: int, count: int = 1) -> list[Tensor]:
    return [x.new_empty((x.shape[0], width)) for _ in range(count)]


def _flops(x: Tensor, weights: Sequence[Tensor], tail: Sequence[Tensor]) -> int:
    # Adapters that lie side by side meet only their own part of the tail's x.
    return 2 * x.shape[0] * (sum(each.numel() for each in weights) + (tail[1].numel() if tail else 0))


@kernel(
    lambda x, weight, tail, is_grad: _rows(x, weight.shape[is_grad])[0],
    lambda x, weight, tail, is_grad: _flops(x, [weight], tail),
)
def matmul_with_tail(x: Tensor, weight: Tensor, tail: list[Tensor], is_grad: bool) -> Tensor:
    return epilogues_for(x.device).product(x, weight, tail, is_grad)


@kernel(lambda x, weights, *_: _rows(x, weights[0].shape[0], 2), lambda x, weights, tail, *_: _flops(x, weights, tail))
def activated_matmul(
    x: Tensor,
    weights: list[Tensor],
    tail: list[Tensor],
    bias: Tensor | None,
    activation: str,
    draws: list[Tensor],
    dropout: float,
) -> list[Tensor]:
    """Two weights are a gate's and up's. The hidden values, and what their gradient needs."""
    if len(weights) == 2:
        return epilogues_for(x.device).gated(x, weights[0], weights[1], tail, activation)
    assert bias is not None
    return epilogues_for(x.device).activated(x, weights[0], bias, tail, activation, draws, dropout)


def _fake_grads(
    grad_out: Tensor, down: Tensor, tail: list[Tensor], kept: list[Tensor], _: str, with_sums: bool
) -> list[Tensor]:
    return [*_rows(grad_out, len(kept) * down.shape[1]), *([new_sums(kept[0])] if with_sums else [])]


@kernel(_fake_grads, lambda grad_out, down, tail, *_: _flops(grad_out, [down], tail))
def activated_matmul_backward(
    grad_out: Tensor, down: Tensor, tail: list[Tensor], kept: list[Tensor], activation: str, with_sums: bool
) -> list[Tensor]:
    """`kept` is the slopes, or with a gate both results of the forward pass."""
    if len(kept) == 2:
        return [epilogues_for(down.device).gated_grads(grad_out, down, tail, kept, activation)]
    return epilogues_for(down.device).activated_grads(grad_out, down, tail, kept[0], with_sums)


def _adapted(x: Tensor, weight: Tensor, lora_a: Tensor | None, lora_b: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Also gives the adapter's narrow middle."""
    if lora_a is None:
        return x @ weight.T, None
    middle = x @ lora_a.T
    return matmul_with_tail(x, weight, [middle, lora_b], False), middle


def _input_grad(grads: Tensor, weight: Tensor, grad_middle: Tensor | None, lora_a: Tensor | None) -> Tensor:
    return grads @ weight if lora_a is None else matmul_with_tail(grads, weight, [grad_middle, lora_a], True)


def _weight_grad(grad: Any, x: Any, is_transposed: bool = False) -> Any:
    """In the weight's own order in memory, which spares autograd a copy."""
    return (x.T @ grad).T if is_transposed else grad.T @ x


def _weight_grads(needed: Sequence[bool], *pairs: tuple[Tensor | None, Tensor | None]) -> list[Tensor | None]:
    """From each one's output gradient and input. A frozen weight costs nothing."""
    return [_weight_grad(*pair) if need else None for need, pair in zip(needed, pairs, strict=True)]


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, lora_a: Tensor, lora_b: Tensor, *weights: Tensor) -> Tensor:
        result, middle = _adapted(x, torch.cat(weights) if len(weights) > 1 else weights[0], lora_a, lora_b)
        ctx.save_for_backward(x, middle, lora_a, lora_b, *weights)
        return result

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> Grads:
        x, middle, lora_a, lora_b, *weights = ctx.saved_tensors
        grad_middle, needed = grads @ lora_b, ctx.needs_input_grad
        pairs = [(grad_middle, x), (grads, middle), *((each, x) for each in grads.split([*map(len, weights)], 1))]
        stacked = torch.cat(weights) if len(weights) > 1 else weights[0]
        return _input_grad(grads, stacked, grad_middle, lora_a) if needed[0] else None, *_weight_grads(
            needed[1:], *pairs
        )


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, dropout: float, x: Tensor, bias: Tensor | None, *matrices: Any) -> Tensor:
        ctx.is_transposed = [each.stride(1) != 1 for each in matrices[4:6]]
        matrices = (*matrices[:4], *(each.contiguous() for each in matrices[4:]))
        first_a, first_b, down_a, down_b, down, *weights = matrices
        middle = None if first_a is None else x @ first_a.T
        tail = [] if middle is None else [middle, *first_b.chunk(len(weights))]
        draws = [new_draws([size], x.device) for size in (x.shape[0], down.shape[1])] if dropout else []
        hidden, kept = activated_matmul(x, weights, tail, bias, activation, draws, dropout)
        result, down_middle = _adapted(hidden, down, down_a, down_b)
        ctx.save_for_backward(x, hidden, kept, middle, down_middle, *matrices)
        ctx.activation = activation
        return result

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Grads:
        x, hidden, kept, middle, down_middle, first_a, first_b, down_a, down_b, down, *weights = ctx.saved_tensors
        needs_dx, needs_dbias, *needed = ctx.needs_input_grad[2:]
        grad_down_middle = None if down_a is None else grad_out @ down_b
        of_down = [
            *_weight_grads(needed[2:4], (grad_down_middle, hidden), (grad_out, down_middle)),
            _weight_grad(grad_out, hidden, ctx.is_transposed[0]) if needed[4] else None,
        ]
        tail, is_gated = [] if down_a is None else [grad_down_middle, down_a], len(weights) == 2
        grads, *sums = activated_matmul_backward(
            grad_out, down, tail, [hidden, kept][not is_gated :], ctx.activation, needs_dbias
        )
        grad_middle = None if first_a is None else grads @ first_b
        of_adapter = _weight_grads(needed[:2], (grad_middle, x), (grads, middle))
        stacked = _weight_grad(grads, x, ctx.is_transposed[1]) if any(needed[5:]) else None
        weight = torch.cat(weights) if is_gated else weights[0]
        grad_x = _input_grad(grads, weight, grad_middle, first_a) if needs_dx else None
        of_weights = [None] * len(weights) if stacked is None else stacked.chunk(len(weights))
        return None, None, grad_x, sums[0].sum(0) if needs_dbias else None, *of_adapter, *of_down, *of_weights


def _one_adapter(
    lora_a: Sequence[Any], lora_b: Sequence[Any], scales: Sequence[float], weights: Sequence[Tensor]
) -> Grads:
    """For the stacked weights: their adapters, each padded to a rank that TMA can read."""
    if all(each is None for each in lora_a):
        return None, None
    pads = [0 if each is None else -len(each) % 8 for each in lora_a]
    stacked = torch.cat(
        [functional.pad(a, (0, 0, 0, pad)) for a, pad in zip(lora_a, pads, strict=True) if a is not None]
    )
    blocks, start = [], 0
    for b, pad, scale, weight in zip(lora_b, pads, scales, weights, strict=True):
        block = weight.new_zeros((len(weight), 1)) if b is None else b * scale
        first = 0 if b is None else start
        blocks.append(functional.pad(block, (first, len(stacked) - first - block.shape[1])))
        start += 0 if b is None else b.shape[1] + pad
    return stacked, torch.cat(blocks)


def _one_bias(biases: Sequence[Tensor | None], weights: Sequence[Tensor]) -> Tensor:
    filled = [each.new_zeros(len(each)) if bias is None else bias for bias, each in zip(biases, weights, strict=True)]
    return torch.cat(filled)


@composite
def projections(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    lora_a: list[Tensor | None],
    lora_b: list[Tensor | None],
    scales: list[float],
) -> Tensor:
    """One matmul for them all, with their results side by side."""
    bias = None if all(each is None for each in biases) else _one_bias(biases, weights)
    adapter = _one_adapter(lora_a, lora_b, scales, weights)
    if adapter[0] is None:
        merged = functional.linear(x, torch.cat(weights), bias)
    else:
        merged = _Adapted.apply(x.flatten(0, -2), *adapter, *weights).unflatten(0, x.shape[:-1])
        merged = merged if bias is None else merged + bias
    return merged


@composite
def mlp(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    lora_a: list[Tensor | None],
    lora_b: list[Tensor | None],
    scales: list[float],
    activation: str,
    dropout: float,
) -> Tensor:
    """The layers are up and down, or gate, up and down. Only up has a bias, and only with no gate, as has dropout."""
    *first, down = weights
    bias = _one_bias(biases, first) if len(first) == 1 else None
    adapters = [_one_adapter(lora_a[at], lora_b[at], scales[at], weights[at]) for at in (slice(-1), slice(-1, None))]
    result: Tensor = _MLP.apply(activation, dropout, x.flatten(0, -2), bias, *adapters[0], *adapters[1], down, *first)
    return result.view(*x.shape[:-1], -1)
