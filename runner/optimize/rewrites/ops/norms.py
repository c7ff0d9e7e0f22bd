"""A norm with the residual sum before it. kernels/norms.py gives the formula."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from runner.optimize.kernels.dropout import matrix_draws, threshold_and_boost
from runner.optimize.kernels.launch import block_for
from runner.optimize.kernels.norms import norm_backward_kernel, norm_kernel
from runner.optimize.rewrites.ops import composite, kernel
from runner.optimize.rewrites.ops.sums import shared_dtype, sum_shares

# Of a row, for each warp.
ELEMENTS, BACKWARD_ELEMENTS = 1024, 512
WARPS_A_MULTIPROCESSOR, STAGES = 8, 4
# Shared memory holds fewer stages of a wider row.
WIDEST_FULLY_STAGED = 2048


def _row_options(width: int, elements: int) -> dict[str, int]:
    return {"WIDTH": width, "BLOCK": block_for(width), "num_warps": min(max(block_for(width) // elements, 1), 16)}


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.contiguous() for each in tensors]


def _by_group(parameters: list[Tensor | None]) -> tuple[list[Tensor | None], tuple[int, ...]]:
    """And their strides. AdaLN's are parts of one matrix, and are read where they lie."""
    rows = [each if each is None or each.stride(1) == 1 else each.contiguous() for each in parameters]
    return rows, tuple(0 if each is None or len(each) == 1 else each.stride(0) for each in rows)


@cache
def _backward_programs(device: torch.device, width: int) -> int:
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    return multiprocessors * max(WARPS_A_MULTIPROCESSOR // _row_options(width, BACKWARD_ELEMENTS)["num_warps"], 1)


def _fake(x: Tensor, branch: Tensor | None, dtype: torch.dtype, *_: Any) -> list[Tensor]:
    moments = x.new_empty((*x.shape[:2], 2), dtype=torch.float32)
    return [x.new_empty(x.shape, dtype=dtype), moments, *([] if branch is None else [x.new_empty(x.shape)])]


@kernel(_fake)
def residual_norm(
    x: Tensor,
    branch: Tensor | None,
    dtype: torch.dtype,
    parameters: list[Tensor | None],
    draws: list[Tensor],
    dropout: float,
    is_centred: bool,
    offset: float,
    eps: float,
) -> list[Tensor]:
    """Of (groups, rows, width). The result, its rows' moments, and the total if there is a branch."""
    results = normed, moments, *total = _fake(x, branch, dtype)
    parameters, strides = _by_group(parameters)
    norm_kernel[(x.shape[0] * x.shape[1],)](
        *_dense(x, branch), total[0] if total else None, normed, moments, *parameters,
        *(draws or (None, None)), *threshold_and_boost(dropout), x.shape[1], strides, offset, eps,
        CENTRED=is_centred, **_row_options(x.shape[2], ELEMENTS),
    )  # fmt: skip
    return list(results)


def _fake_grads(total: Tensor, branch_dtype: torch.dtype | None, summed: list[bool], *_: Any) -> list[Tensor]:
    groups, _rows, width = total.shape
    shares = torch.sym_max(_backward_programs(total.device, int(width)) // groups, 1)
    sums = total.new_empty((groups, shares, max(sum(summed), 1), width), dtype=torch.float32)
    return [
        total.new_empty(total.shape),
        sums,
        *([total.new_empty(total.shape, dtype=branch_dtype)] if branch_dtype else []),
    ]


@kernel(_fake_grads)
def residual_norm_backward(
    total: Tensor,
    branch_dtype: torch.dtype | None,
    summed: list[bool],
    grad_normed: Tensor,
    grad_total: Tensor | None,
    moments: Tensor,
    branch: Tensor | None,
    parameters: list[Tensor | None],
    draws: list[Tensor],
    dropout: float,
    is_centred: bool,
    offset: float,
) -> list[Tensor]:
    """The gradient of x, shares of those of the `summed` parameters, and the branch's if it is given a dtype."""
    results = grad_x, sums, *grad_branch = _fake_grads(total, branch_dtype, summed)
    parameters, strides = _by_group(parameters)
    norm_backward_kernel[sums.shape[:2]](
        *_dense(grad_normed, grad_total, total, moments, branch), grad_x, grad_branch[0] if grad_branch else None, sums,
        *parameters, *(draws or (None, None)), *threshold_and_boost(dropout), total.shape[1], strides, offset,
        SUMMED=sum(each << bit for bit, each in enumerate(summed)), CENTRED=is_centred,
        STAGES=STAGES if total.shape[2] <= WIDEST_FULLY_STAGED else 2,
        **_row_options(total.shape[2], BACKWARD_ELEMENTS),
    )  # fmt: skip
    return list(results)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], x: Tensor, branch: Any, *parameters: Any) -> tuple[Tensor, Tensor]:
        dtype, dropout, is_centred, offset, _ = settings
        draws = matrix_draws(x.shape[:2], x.shape[2], x.device) if dropout else []
        normed, moments, *total = residual_norm(x, branch, dtype, list(parameters), draws, *settings[1:])
        is_gated = parameters[1] is not None
        ctx.save_for_backward(total[0] if total else x, moments, branch if is_gated else None, *parameters[:3], *draws)
        ctx.set_materialize_grads(False)
        ctx.sum_dtype = shared_dtype(parameters)
        is_the_same = branch is None or not (dropout or is_gated or branch.dtype != x.dtype)
        ctx.settings, ctx.branch_dtype = (dropout, is_centred, offset), None if is_the_same else branch.dtype
        return total[0] if total else x, normed

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor | None, grad_normed: Tensor | None) -> tuple[Tensor | None, ...]:
        total, moments, branch, *rest = ctx.saved_tensors
        summed = list(ctx.needs_input_grad[3:])
        grad_normed = torch.zeros_like(total) if grad_normed is None else grad_normed
        grad_x, sums, *grad_branch = residual_norm_backward(
            total, ctx.branch_dtype, summed, grad_normed, grad_total, moments, branch, rest[:3], rest[3:], *ctx.settings
        )
        found = iter(sum_shares(sums.flatten(2), ctx.sum_dtype).chunk(sum(summed), 1) if any(summed) else ())
        of_branch = (grad_branch or [grad_x])[0] if ctx.needs_input_grad[2] else None
        return None, grad_x, of_branch, *(next(found) if each else None for each in summed)


@composite
def norm(
    x: Tensor,
    branch: Tensor | None,
    parameters: list[Tensor | None],
    dtype: torch.dtype,
    eps: float,
    is_centred: bool,
    offset: float,
    dropout: float,
) -> list[Tensor]:
    """The total and its norm. `parameters` are branch_bias, gate, weight and bias, for all rows or for each sample."""
    width = x.shape[-1]
    groups = x.shape[0] if any(each is not None and each.numel() != width for each in parameters) else 1
    rows = [None if each is None else each.reshape(groups, -1, width) for each in (x, branch)]
    by_group = [None if each is None else each.reshape(-1, width).expand(groups, width) for each in parameters]
    return [each.view(x.shape) for each in _Norm.apply((dtype, dropout, is_centred, offset, eps), *rows, *by_group)]
