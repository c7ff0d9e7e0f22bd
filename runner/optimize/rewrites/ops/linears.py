"""Linear layers that share their input, and an MLP. Any layer may have a bias and a LoRA adapter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.optimize.kernels.adapters import adapter_grads_kernel
from runner.optimize.kernels.dropout import matrix_draws
from runner.optimize.kernels.epilogues import epilogues_for, new_sums, stacked
from runner.optimize.kernels.launch import block_for, blocks_in
from runner.optimize.rewrites.ops import composite, kernel
from runner.optimize.rewrites.ops.sums import sum_shares

Grads = tuple[Tensor | None, ...]
# The registers do not hold the sums of a higher rank.
MOST_FUSED_RANK, LEAST_RANK_BLOCK = 64, 16
ADAPTER_ROWS, ADAPTER_COLUMNS, ADAPTER_PROGRAMS = 64, 256, 132


def _rows(x: Tensor, width: int, count: int = 1) -> list[Tensor]:
    return [x.new_empty((x.shape[0], width)) for _ in range(count)]


def _flops(x: Tensor, weights: Sequence[Tensor], tail: Sequence[Tensor]) -> int:
    # Adapters that lie side by side meet only their own part of the tail's x.
    return 2 * x.shape[0] * (sum(each.numel() for each in weights) + (tail[1].numel() if tail else 0))


@kernel(lambda x, weight, *_: _rows(x, weight.shape[0])[0], lambda x, weight, tail, _: _flops(x, [weight], tail))
def matmul_with_tail(x: Tensor, weight: Tensor, tail: list[Tensor], added: list[Tensor]) -> Tensor:
    return epilogues_for(x.device).linear(x, weight, tail, added)


@kernel(lambda x, weights, *_: _rows(x, weights[0].shape[1])[0], _flops)
def matmul_with_tail_backward(x: Tensor, weights: list[Tensor], tail: list[Tensor]) -> Tensor:
    return epilogues_for(x.device).input_grads(x, weights, tail)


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


def _fake_shares(grads: Tensor, lora_b: Tensor, middle: Tensor) -> list[Tensor]:
    across = blocks_in(int(lora_b.shape[0]), ADAPTER_COLUMNS)
    return [
        middle.new_empty((across, *middle.shape)),
        lora_b.new_empty((max(ADAPTER_PROGRAMS // across, 1), *lora_b.shape)),
    ]


@kernel(_fake_shares, lambda grads, lora_b, middle: 4 * grads.shape[0] * lora_b.numel())
def adapter_shares(grads: Tensor, lora_b: Tensor, middle: Tensor) -> list[Tensor]:
    shares, rank = _fake_shares(grads, lora_b, middle), lora_b.shape[1]
    adapter_grads_kernel[tuple(map(len, shares))](
        grads.contiguous(), lora_b.contiguous(), middle.contiguous(), *shares, *grads.shape,
        RANK=rank, RANK_BLOCK=max(block_for(rank), LEAST_RANK_BLOCK), ROWS=ADAPTER_ROWS, COLUMNS=ADAPTER_COLUMNS,
        num_stages=4,
    )  # fmt: skip
    return shares


def _adapter_grads(
    needed: Sequence[bool], grads: Tensor, x: Tensor, middle: Tensor | None, lora_b: Tensor | None
) -> Grads:
    """Those of the middle, of A and of B."""
    if middle is None or lora_b is None:
        return None, None, None
    if needed[1] and lora_b.shape[1] <= MOST_FUSED_RANK:
        grad_middle, grad_b = (
            sum_shares(each.flatten(1)[None], each.dtype).view(each.shape[1:])
            for each in adapter_shares(grads, lora_b, middle)
        )
    else:
        grad_middle, grad_b = grads @ lora_b, grads.T @ middle if needed[1] else None
    return grad_middle, grad_middle.T @ x if needed[0] else None, grad_b


def _adapted(
    x: Tensor, weight: Tensor, lora_a: Tensor | None, lora_b: Tensor | None, *added: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Also gives the adapter's narrow middle."""
    middle, given = None if lora_a is None else x @ lora_a.T, [each for each in added if each is not None]
    tail = [] if middle is None else [middle, lora_b]
    return matmul_with_tail(x, weight, tail, given) if tail or given else x @ weight.T, middle


def _input_grad(grads: Tensor, weights: list[Tensor], grad_middle: Tensor | None, lora_a: Tensor | None) -> Tensor:
    if lora_a is None:
        return grads @ stacked(weights)
    result: Tensor = matmul_with_tail_backward(grads, weights, [grad_middle, lora_a])
    return result


def _weight_grad(grad: Any, x: Any, is_transposed: bool = False) -> Any:
    """In the weight's own order in memory, which spares autograd a copy."""
    return (x.T @ grad).T if is_transposed else grad.T @ x


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, lora_a: Tensor, lora_b: Tensor, *weights: Tensor) -> Tensor:
        result, middle = _adapted(x, stacked(weights), lora_a, lora_b)
        ctx.save_for_backward(x, middle, lora_a, lora_b, *weights)
        return result

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> Grads:
        x, middle, lora_a, lora_b, *weights = ctx.saved_tensors
        needs_dx, *needed = ctx.needs_input_grad
        grad_middle, *of_adapter = _adapter_grads(needed[:2], grads, x, middle, lora_b)
        parts = zip(grads.split([*map(len, weights)], 1), needed[2:], strict=True)
        grad_x = _input_grad(grads, weights, grad_middle, lora_a) if needs_dx else None
        return grad_x, *of_adapter, *(_weight_grad(part, x) if need else None for part, need in parts)


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, dropout: float, x: Tensor, *rest: Any) -> Tensor:
        residual, last_bias, bias, *matrices = rest
        ctx.is_transposed = [each.stride(1) != 1 for each in matrices[4:6]]
        if bias is None or any(each is not None for each in (residual, *matrices[:4])):
            matrices[4:] = [each.contiguous() for each in matrices[4:]]
        first_a, first_b, down_a, down_b, down, *weights = matrices
        middle = None if first_a is None else x @ first_a.T
        tail = [] if middle is None else [middle, *first_b.chunk(len(weights))]
        draws = matrix_draws(x.shape[:1], down.shape[1], x.device) if dropout else []
        hidden, kept = activated_matmul(x, weights, tail, bias, activation, draws, dropout)
        result, down_middle = _adapted(hidden, down, down_a, down_b, residual, last_bias)
        ctx.save_for_backward(x, hidden, kept, middle, down_middle, *matrices)
        ctx.activation = activation
        return result

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Grads:
        x, hidden, kept, middle, down_middle, first_a, first_b, down_a, down_b, down, *weights = ctx.saved_tensors
        needs_dx, needs_dresidual, needs_dlast, needs_dbias, *needed = ctx.needs_input_grad[2:]
        grad_down_middle, *of_down = _adapter_grads(needed[2:4], grad_out, hidden, down_middle, down_b)
        of_down.append(_weight_grad(grad_out, hidden, ctx.is_transposed[0]) if needed[4] else None)
        tail, is_gated = [] if down_a is None else [grad_down_middle, down_a], len(weights) == 2
        grads, *sums = activated_matmul_backward(
            grad_out, down, tail, [hidden, kept][not is_gated :], ctx.activation, needs_dbias
        )
        grad_bias = sum_shares(sums[0][None], grads.dtype)[0] if needs_dbias else None
        grad_middle, *of_adapter = _adapter_grads(needed[:2], grads, x, middle, first_b)
        of_first = _weight_grad(grads, x, ctx.is_transposed[1]) if any(needed[5:]) else None
        grad_x = _input_grad(grads, weights, grad_middle, first_a) if needs_dx else None
        of_weights = [None] * len(weights) if of_first is None else of_first.chunk(len(weights))
        of_added = grad_out if needs_dresidual else None, grad_out.sum(0) if needs_dlast else None
        return None, None, grad_x, *of_added, grad_bias, *of_adapter, *of_down, *of_weights


def _one_adapter(
    lora_a: Sequence[Any], lora_b: Sequence[Any], scales: Sequence[float], weights: Sequence[Tensor]
) -> Grads:
    """For the stacked weights: their adapters, each padded to a rank that TMA can read."""
    if all(each is None for each in lora_a):
        return None, None
    pads = [0 if each is None else -len(each) % 8 for each in lora_a]
    all_a = torch.cat([functional.pad(a, (0, 0, 0, pad)) for a, pad in zip(lora_a, pads, strict=True) if a is not None])
    blocks, start = [], 0
    for b, pad, scale, weight in zip(lora_b, pads, scales, weights, strict=True):
        block = weight.new_zeros((len(weight), 1)) if b is None else b * scale
        first = 0 if b is None else start
        blocks.append(functional.pad(block, (first, len(all_a) - first - block.shape[1])))
        start += 0 if b is None else b.shape[1] + pad
    return all_a, torch.cat(blocks)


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
    residual: Tensor | None = None,
    last_bias: Tensor | None = None,
) -> Tensor:
    """The layers are up and down, or gate, up and down. Only up has a bias, and only with no gate, as has dropout.

    Down's bias may come with a residual to add.
    """
    *first, down = weights
    bias = _one_bias(biases, first) if len(first) == 1 else None
    adapters = [_one_adapter(lora_a[at], lora_b[at], scales[at], weights[at]) for at in (slice(-1), slice(-1, None))]
    added = None if residual is None else residual.flatten(0, -2), last_bias
    result: Tensor = _MLP.apply(
        activation, dropout, x.flatten(0, -2), *added, bias, *adapters[0], *adapters[1], down, *first
    )
    return result.view(*x.shape[:-1], -1)
