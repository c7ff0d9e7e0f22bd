"""Attention with a mask, a bias or sinks through `npu_fusion_attention`. Heads are (batch, heads, length, width)."""

from math import prod
from typing import Any

import torch
from torch import Tensor

from runner.flops.formulas.pairs import Attention, mask_pairs
from runner.optimize.kernels.npu_masks import Plan, plan_for
from runner.optimize.rewrites.ops import composite, kernel

# The operator gives each row's maximum and sum this many times.
COPIES = 8
LARGEST_EXPONENT = 80
# It draws its own dropout, and by its manual it does not work in a device graph. torch 2.7 lacks the second tag.
TAGS = tuple(
    getattr(torch.Tag, tag) for tag in ("nondeterministic_seeded", "cudagraph_unsafe") if tag in vars(torch.Tag)
)


def _by_position(query: Tensor, length: int, heads: int, width: int) -> Tensor:
    return query.new_empty((query.shape[0], length, heads, width)).transpose(1, 2)


def _fake(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    by_row = [query.new_empty((*query.shape[:3], COPIES), dtype=torch.float32) for _ in range(2)]
    drawn = query.new_empty(3, dtype=torch.int64, device="cpu")
    return [_by_position(query, query.shape[2], query.shape[1], value.shape[3]), *by_row, drawn]


def _fake_grads(grad_out: Tensor, saved: list[Tensor], *given: Any) -> list[Tensor]:
    grads = [_by_position(each, each.shape[2], each.shape[1], each.shape[3]) for each in given[:3]]
    return [*grads, *([] if given[4] is None else [given[4].new_empty(given[4].shape)])]


def _pairs(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *_: Any) -> Attention:
    shape = (*query.shape[:3], key.shape[2])
    pairs, note = (prod(shape), None) if mask is None else mask_pairs(mask, shape)
    return Attention(pairs, prod(shape), query.shape[3], value.shape[3], note)


def _laid_out(plan: Plan, *heads: Tensor) -> list[Tensor]:
    return [each.transpose(1, 2).flatten(0, 1) if plan.layout == "TND" else each.transpose(1, 2) for each in heads]


def _as_heads(result: Tensor, batch: int) -> Tensor:
    return result.view(batch, -1, *result.shape[-2:]).transpose(1, 2)


def _without_even_rows(plan: Plan, query: Tensor) -> Tensor:
    return query if plan.even_rows is None else query.masked_fill(plan.even_rows, 0)


def _sink_terms(plan: Plan, sinks: Tensor, maxima: Tensor) -> Tensor:
    """What a sink adds to each row's sum."""
    scores = sinks.float()[:, None, None] - (0 if plan.tops is None else plan.tops)
    return (scores - maxima[..., :1]).clamp(max=LARGEST_EXPONENT).exp()


@kernel(_fake, lambda *given: _pairs(*given).forward(), TAGS)
def ascend_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    may_read: bool,
    scale: float,
    dropout: float,
) -> list[Tensor]:
    """After the result comes what the backward pass needs."""
    plan = plan_for(mask, query, key, scale, may_read, may_pack=sinks is None)
    heads = _laid_out(plan, _without_even_rows(plan, query), key, value)
    out, maxima, sums, _, *drawn = torch.ops.npu.npu_fusion_attention(
        *heads, query.shape[1], plan.layout, scale=scale, keep_prob=1 - dropout, **plan.options
    )
    out, (maxima, sums) = _as_heads(out, len(query)), (each.view(*query.shape[:3], COPIES) for each in (maxima, sums))
    if sinks is not None:
        # Only newer versions take sinks. With these sums and this result, any version gives the right gradients.
        without, sums = sums, sums + _sink_terms(plan, sinks, maxima)
        out.mul_(without[..., :1] / sums[..., :1])
    return [out, maxima, sums, torch.tensor(drawn, device="cpu")]


@kernel(_fake_grads, lambda grad_out, saved, *given: _pairs(*given).backward(), TAGS[1:])
def ascend_fusion_attention_backward(
    grad_out: Tensor,
    saved: list[Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    may_read: bool,
    scale: float,
    dropout: float,
) -> list[Tensor]:
    plan, (out, maxima, sums, drawn) = plan_for(mask, query, key, scale, may_read, may_pack=sinks is None), saved
    *heads, result = _laid_out(plan, _without_even_rows(plan, query), key, value, grad_out, out)
    by_row = (-1, query.shape[1], COPIES) if plan.layout == "TND" else maxima.shape
    seed, offset, count = drawn.tolist()
    found = torch.ops.npu.npu_fusion_attention_grad(
        *heads, query.shape[1], plan.layout, softmax_max=maxima.view(by_row), softmax_sum=sums.view(by_row),
        attention_in=result, scale_value=scale, keep_prob=1 - dropout, seed=seed, offset=offset, numels=count,
        **plan.options,
    )  # fmt: skip
    grads = [_as_heads(each, len(query)) for each in found[:3]]
    if plan.even_rows is not None:
        grads[0].masked_fill_(plan.even_rows, 0)
    if sinks is not None:
        deltas = (grad_out.float() * out).sum(-1, keepdim=True)
        grads.append(-(_sink_terms(plan, sinks, maxima) / sums[..., :1] * deltas).sum((0, 2, 3)).to(sinks.dtype))
    return grads


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[bool, float, float], *given: Any) -> Tensor:
        saved: list[Tensor] = ascend_fusion_attention(*given, *settings)
        ctx.save_for_backward(*given, *saved)
        ctx.settings, ctx.inputs = settings, len(given)
        return saved[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        tensors = list(ctx.saved_tensors)
        grads = ascend_fusion_attention_backward(grad_out, tensors[ctx.inputs :], *tensors[: ctx.inputs], *ctx.settings)
        return None, *grads[:3], None, grads[3] if len(grads) > 3 else None


@composite
def ascend_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    may_read: bool,
    scale: float,
    dropout: float,
) -> Tensor:
    """`mask` is boolean, or a bias with no gradient. With `may_read`, the host may read it and keep what it finds."""
    result: Tensor = _Attention.apply((may_read, scale, dropout), query, key, value, mask, sinks)
    return result
