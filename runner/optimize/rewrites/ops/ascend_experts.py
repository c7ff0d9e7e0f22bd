"""Experts through torch_npu's grouped matmul and its permutations of tokens."""

from typing import Any

import torch
from torch import Tensor

from runner.optimize.rewrites.ops import composite, kernel
from runner.optimize.rewrites.ops.ascend_mlps import gated

# Of npu_grouped_matmul: one tensor comes out, and the groups divide the rows or the summed dimension.
ONE_RESULT, BY_ROWS, BY_SUMMED = 2, 0, 2


def _fake_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty((*(ends.shape if right.ndim == 2 else ()), left.shape[0], right.shape[-1]))


@kernel(_fake_product, lambda left, right, _: 2 * left.numel() * right.shape[-1])
def ascend_grouped_matmul(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Rows times a stack of matrices, or transposed rows times rows, which gives a stack."""
    results: list[Tensor] = torch.ops.npu.npu_grouped_matmul(
        [left], [right], group_list=ends, split_item=ONE_RESULT, group_type=BY_SUMMED if right.ndim == 2 else BY_ROWS
    )
    return results[0]


def _fake_rows(x: Tensor, choices: Tensor) -> list[Tensor]:
    return [x.new_empty((choices.numel(), x.shape[1])), choices.new_empty(choices.numel(), dtype=torch.int32)]


@kernel(_fake_rows)
def ascend_permute(x: Tensor, choices: Tensor) -> list[Tensor]:
    """A row for each choice, sorted by expert, and the row of each choice."""
    return list(torch.ops.npu.npu_moe_token_permute(x, choices))


@kernel(lambda rows, _, weights: rows.new_empty((weights.shape[0], rows.shape[1])))
def ascend_unpermute(rows: Tensor, row_of_slot: Tensor, weights: Tensor) -> Tensor:
    result: Tensor = torch.ops.npu.npu_moe_token_unpermute(rows, row_of_slot, weights)
    return result


@kernel(lambda grad_out, rows, _, weights: [each.new_empty(each.shape) for each in (rows, weights)])
def ascend_unpermute_backward(grad_out: Tensor, rows: Tensor, row_of_slot: Tensor, weights: Tensor) -> list[Tensor]:
    return list(torch.ops.npu.npu_moe_token_unpermute_grad(rows, grad_out, row_of_slot, weights))


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, ends: Tensor) -> Any:
        ctx.save_for_backward(rows, matrices, ends)
        return ascend_grouped_matmul(rows, matrices, ends)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrices, ends), grad_out = ctx.saved_tensors, grad_out.contiguous()
        grad_rows = ascend_grouped_matmul(grad_out, matrices.mT, ends) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return grad_rows, None, None
        # In the weight's own order in memory, which spares autograd a copy.
        if matrices.stride(2) == 1:
            return grad_rows, ascend_grouped_matmul(rows.T, grad_out, ends), None
        return grad_rows, ascend_grouped_matmul(grad_out.T, rows, ends).mT, None


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, choices: Tensor) -> Any:
        rows, row_of_slot = ascend_permute(x, choices)
        ctx.save_for_backward(row_of_slot, choices)
        return rows, row_of_slot

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        row_of_slot, choices = ctx.saved_tensors
        return ascend_unpermute(grad_rows, row_of_slot, grad_rows.new_ones(choices.shape)), None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Tensor) -> Any:
        ctx.save_for_backward(*given)
        return ascend_unpermute(*given)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad_rows, grad_weights = ascend_unpermute_backward(grad_out, *ctx.saved_tensors)
        return grad_rows, None, grad_weights


@composite
def ascend_grouped(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """As `grouped_mm`, which leaves the rows past the last group unfilled. The operator wants them in a group."""
    ends = torch.cat([ends[:-1].long(), ends.new_full((1,), rows.shape[0], dtype=torch.int64)])
    result: Tensor = _Grouped.apply(rows.contiguous(), matrices, ends)
    return result


@composite
def ascend_experts(
    x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> Tensor:
    """Called as `experts` is. A choice past the last expert goes to that one, with no weight."""
    count, (choices, weights) = down.shape[0], (each.reshape(x.shape[0], -1) for each in (choices, weights))
    choices, weights = choices.clamp(max=count - 1), torch.where(choices < count, weights, 0).to(x.dtype)
    ends = (choices.flatten() <= torch.arange(count, device=x.device)[:, None]).sum(1)
    rows, row_of_slot = _Permute.apply(x, choices)
    hidden = gated(_Grouped.apply(rows, gate_up.mT, ends), activation)
    result: Tensor = _Unpermute.apply(_Grouped.apply(hidden, down.mT, ends), row_of_slot, weights)
    return result
