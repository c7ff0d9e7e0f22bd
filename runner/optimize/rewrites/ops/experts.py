"""A mixture of gated experts, from each token's choices to its weighted sum."""

from typing import Any

import torch
from torch import Tensor

from runner.optimize.kernels.epilogues import TILE_ROWS, Groups, epilogues_for
from runner.optimize.kernels.experts import combine_backward_kernel, combine_kernel, route_kernel, tile_table_kernel
from runner.optimize.kernels.launch import block_for, blocks_in
from runner.optimize.rewrites.ops import composite, kernel

ROUTE_BLOCK = 4096
COMBINE_BLOCK = 1024


def _new_routing(choices: Tensor, count: int) -> tuple[Tensor, Groups]:
    shapes = [(count,), (choices.numel() // TILE_ROWS + count, 3), (1,)]
    # With zeros, a rehearsal that skips the routing's kernels reads nothing out of bounds.
    groups = Groups(*(choices.new_zeros(shape, dtype=torch.int32) for shape in shapes))
    return choices.new_full(choices.shape, -1, dtype=torch.int32), groups


def _route(choices: Tensor, count: int) -> tuple[Tensor, Tensor, Groups]:
    (row_of_slot, groups), slots = _new_routing(choices, count), choices.numel()
    token_of_row = row_of_slot.new_zeros(slots)
    route_kernel[(count,)](
        choices,
        row_of_slot,
        token_of_row,
        groups.ends,
        slots,
        CHOICES=choices.shape[1],
        BLOCK=ROUTE_BLOCK,
        num_warps=16,
    )
    tile_table_kernel[(count,)](*groups, count, ROWS=TILE_ROWS, BLOCK=block_for(count), num_warps=1)
    return row_of_slot, token_of_row, groups


def _combine(rows: Tensor, row_of_slot: Tensor, weights: Tensor | None) -> Tensor:
    (tokens, choices), width = row_of_slot.shape, rows.shape[1]
    out = rows.new_empty((tokens, width))
    combine_kernel[(tokens, blocks_in(width, COMBINE_BLOCK))](
        rows, row_of_slot, weights, out, WIDTH=width, CHOICES=choices, BLOCK=COMBINE_BLOCK
    )
    return out


def _fake(x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, _: str) -> list[Tensor]:
    row_of_slot, groups = _new_routing(choices, down.shape[0])
    widths = (x.shape[1], down.shape[2], down.shape[2], down.shape[1])
    kept = [x.new_empty((choices.numel(), width)) for width in widths]
    return [x.new_empty((x.shape[0], down.shape[1])), *kept, row_of_slot, *groups]


def _flops(slots: Tensor, gate_up: Tensor, down: Tensor) -> int:
    return 2 * slots.numel() * (gate_up.numel() + down.numel()) // down.shape[0]


@kernel(_fake, lambda x, choices, weights, gate_up, down, _: _flops(choices, gate_up, down))
def experts_matmuls(
    x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> list[Tensor]:
    """After the result comes what the backward pass needs."""
    matmuls = epilogues_for(x.device)
    row_of_slot, token_of_row, groups = _route(choices.contiguous(), len(down))
    rows = x.index_select(0, token_of_row)
    gate, up = gate_up.contiguous().chunk(2, 1)
    kept = matmuls.gated(rows, gate, up, (), activation, groups)
    results = matmuls.product(kept[0], down.contiguous(), (), False, groups)
    return [_combine(results, row_of_slot, weights.contiguous()), rows, *kept, results, row_of_slot, *groups]


def _fake_grads(
    grad_out: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, needs_dw: bool, *_: Any
) -> list[Tensor]:
    like = [weights, *([gate_up, down] if needs_dw else [])]
    return [grad_out.new_empty((grad_out.shape[0], gate_up.shape[2])), *(each.new_empty(each.shape) for each in like)]


@kernel(_fake_grads, lambda _, weights, gate_up, down, needs_dw, *rest: (1 + needs_dw) * _flops(weights, gate_up, down))
def experts_matmuls_backward(
    grad_out: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    needs_dw: bool,
    activation: str,
    saved: list[Tensor],
) -> list[Tensor]:
    rows, hidden, gates, results, row_of_slot, *grouping = saved
    matmuls, groups, width = epilogues_for(rows.device), Groups(*grouping), results.shape[1]
    grad_results, grad_weights = torch.empty_like(results), weights.new_empty(weights.shape)
    combine_backward_kernel[(weights.numel(),)](
        grad_out.contiguous(), results, row_of_slot, weights.contiguous(), grad_results, grad_weights,
        WIDTH=width, CHOICES=weights.shape[1], BLOCK=block_for(width),
    )  # fmt: skip
    grads = matmuls.gated_grads(grad_results, down.contiguous(), (), [hidden, gates], activation, groups)
    of_down = [matmuls.weight_grads(grad_results, hidden, groups)] if needs_dw else []
    del grad_results
    grad_x = _combine(matmuls.product(grads, gate_up.contiguous(), (), True, groups), row_of_slot, None)
    return [grad_x, grad_weights, *([matmuls.weight_grads(grads, rows, groups)] if needs_dw else []), *of_down]


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, choices: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
        outputs: list[Tensor] = experts_matmuls(x, choices, *parameters, activation)
        ctx.save_for_backward(*parameters, *outputs[1:])
        ctx.activation = activation
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        (weights, gate_up, down, *saved), needs_dw = ctx.saved_tensors, any(ctx.needs_input_grad[4:])
        grads = experts_matmuls_backward(grad_out, weights, gate_up, down, needs_dw, ctx.activation, saved)
        return None, None, *grads, *[None] * (4 - len(grads))


@composite
def experts(x: Tensor, choices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str) -> Tensor:
    """Each expert's weights are as a linear layer's. A choice past the last expert adds nothing."""
    by_token = [each.reshape(x.shape[0], -1) for each in (choices, weights)]
    result: Tensor = _Experts.apply(activation, by_token[0], x, by_token[1], gate_up, down)
    return result
