"""Attention through our flash kernels.

`heads` is queries, keys and values of (batch, heads, length, width), or one tensor that has them in a `layout`.
"""

from collections.abc import Sequence
from math import log, prod
from typing import Any

import torch
from torch import Tensor

from runner.flops.formulas.pairs import Attention, mask_pairs, visible_pairs
from runner.optimize.kernels.dropout import new_draws, threshold_and_boost
from runner.optimize.kernels.flash import Flash, Grads, Layout, by_position, new_summary, summarise
from runner.optimize.kernels.launch import blocks_in, for_tma
from runner.optimize.rewrites.ops import composite, kernel
from runner.optimize.rewrites.ops.heads import rotate_in_place


def _apart(heads: Sequence[Tensor], layout: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = Layout(*layout).apart(heads[0]) if layout else heads
    return query, key, value


def _flash(heads: Sequence[Tensor], layout: Sequence[int], *settings: Any, deterministic: bool = False) -> Flash:
    """The Gluon kernels add up a gradient in any order, and do not run in Triton's interpreter."""
    if deterministic or not heads[0].is_cuda:
        return Flash(*_apart(heads, layout), *settings)
    from runner.optimize.kernels.hopper_flash import HopperFlash

    return HopperFlash(*_apart(heads, layout), *settings)


def _results(query: Tensor, value: Tensor) -> list[Tensor]:
    by_row = [query.new_empty(query.shape[:3], dtype=torch.float32) for _ in range(2)]
    return [by_position(query, query.shape[1], query.shape[2], value.shape[3]), *by_row]


def _fake(heads: list[Tensor], layout: list[int], mask: Tensor | None, *_: Any) -> list[Tensor]:
    query, key, value = _apart(heads, layout)
    return [*_results(query, value), *([] if mask is None else [new_summary(mask, query.shape[2], key.shape[2])])]


def _fake_grads(
    needs_dbias: bool, deterministic: bool, grad_out: Tensor, heads: list[Tensor], layout: list[int], *_: Any
) -> list[Tensor]:
    query, key, _value = _apart(heads, layout)
    grads = [each.new_empty(each.shape) if layout else by_position(each, *each.shape[1:]) for each in heads]
    deltas = query.new_empty(query.shape[:3], dtype=torch.float32)
    return [*grads, deltas, query.new_empty((*query.shape[:3], blocks_in(key.shape[2], 8) * 8 if needs_dbias else 0))]


def _pairs(heads: list[Tensor], layout: list[int], mask: Tensor | None, causal: bool, *_: Any) -> Attention:
    query, key, value = _apart(heads, layout)
    shape = (*query.shape[:3], key.shape[2])
    if mask is None:
        pairs, note = prod(shape[:2]) * visible_pairs(shape[2], shape[3], None, 0 if causal else None), None
    else:
        pairs, note = mask_pairs(mask, shape)
    return Attention(pairs, prod(shape), query.shape[3], value.shape[3], note)


@kernel(_fake, lambda *arguments: _pairs(*arguments).forward())
def flash_attention(
    heads: list[Tensor],
    layout: list[int],
    mask: Tensor | None,
    causal: bool,
    scale: float,
    cap: float | None,
    dropout: float,
    draws: list[Tensor],
    sinks: Tensor | None,
) -> list[Tensor]:
    """`mask` is boolean or a bias. After the result comes what the backward pass needs."""
    query, key, value = _apart(heads, layout)
    summary = None if mask is None else summarise(mask, query.shape[2], key.shape[2])
    out, tops, log_totals = _results(query, value)
    _flash(heads, layout, mask, causal, scale, cap, dropout, draws, summary).forward(out, tops, log_totals, sinks)
    return [out, tops, log_totals, *([] if summary is None else [summary])]


@kernel(_fake_grads, lambda needs_dbias, deterministic, grad_out, *rest: _pairs(*rest).backward())
def flash_attention_backward(
    needs_dbias: bool,
    deterministic: bool,
    grad_out: Tensor,
    heads: list[Tensor],
    layout: list[int],
    mask: Tensor | None,
    causal: bool,
    scale: float,
    cap: float | None,
    dropout: float,
    draws: list[Tensor],
    saved: list[Tensor],
) -> list[Tensor]:
    """The gradients of `heads`. Then the deltas and the bias's gradient, both without the boost."""
    out, tops, log_totals, *summary = saved
    *grads, deltas, grad_scores = _fake_grads(needs_dbias, deterministic, out, heads, layout)
    settings = (mask, causal, scale, cap, dropout, draws, summary[0] if summary else None)
    flash = _flash(heads, layout, *settings, deterministic=deterministic)
    wanted = Grads(*_apart(grads, layout), deltas, grad_scores if needs_dbias else None)
    flash.backward(out, for_tma(grad_out), wanted, tops, log_totals)
    return [*grads, deltas, grad_scores]


@kernel(lambda x: x.new_empty((1, *x.shape[1:])))
def sum_of_batch(x: Tensor) -> Tensor:
    """Inductor's kernel for this takes three times as long as torch's."""
    return x.sum(0, keepdim=True)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: tuple[Any, ...], cos: Any, sin: Any, mask: Any, sinks: Any, *heads: Tensor
    ) -> Tensor:
        layout, pairs_neighbours, *settings = ctx.options = options
        if cos is not None:
            # Inductor drops this copy, and turns the heads where their matmul left them.
            heads = (heads[0].clone(memory_format=torch.contiguous_format),)
            rotate_in_place(heads[0], layout, cos, sin, pairs_neighbours, False)
        query, key, _ = _apart(heads, layout)
        drawn = [(*query.shape[:2], each.shape[2]) for each in (query, key)] if settings[-1] else []
        draws = [new_draws(shape, query.device) for shape in drawn]
        saved: list[Tensor] = flash_attention(list(heads), layout, mask, *settings, draws, sinks)
        ctx.save_for_backward(cos, sin, mask, sinks, *heads, *draws, *saved)
        ctx.ends = len(heads), len(heads) + len(draws)
        return saved[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        (cos, sin, mask, sinks, *rest), (needs_dbias, needs_dsinks) = ctx.saved_tensors, ctx.needs_input_grad[3:5]
        layout, pairs_neighbours, *settings = ctx.options
        heads, draws, saved = rest[: ctx.ends[0]], rest[ctx.ends[0] : ctx.ends[1]], rest[ctx.ends[1] :]
        *grads, deltas, scores = flash_attention_backward(
            needs_dbias,
            torch.are_deterministic_algorithms_enabled(),
            grad_out,
            heads,
            layout,
            mask,
            *settings,
            draws,
            saved,
        )
        if cos is not None:
            rotate_in_place(grads[0], layout, cos, sin, pairs_neighbours, True)
        (_, key, _), (_, boost) = _apart(heads, layout), threshold_and_boost(settings[-1])
        grad_bias = grad_sinks = None
        if needs_dbias:
            scores = sum_of_batch(scores) if mask.shape[0] == 1 else scores
            grad_bias = scores[..., : key.shape[2]].sum_to_size(mask.shape) * boost
        if needs_dsinks:
            grad_sinks = ((sinks[:, None] - saved[1] - saved[2] * log(2)).exp() * deltas).sum((0, 2)) * -boost
        return None, None, None, grad_bias, grad_sinks, *grads


@composite
def attention(
    heads: list[Tensor],
    mask: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    scale: float,
    cap: float | None,
    dropout: float,
    layout: list[int] | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    pairs_neighbours: bool = False,
) -> Tensor:
    """As `scaled_dot_product_attention`. Scores are capped before a bias, and each head may have a sink's score.

    Packed heads may come with `cos` and `sin`, for RoPE.
    """
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
        mask = mask if mask.stride(3) == 1 else mask.contiguous()
    sinks = None if sinks is None else sinks.contiguous()
    options = (layout or [], pairs_neighbours, causal, scale, cap, dropout)
    result: Tensor = _Flash.apply(options, cos, sin, mask, sinks, *heads)
    return result
