"""Embeddings as matmuls, in torch's own operators."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.optimize.rewrites.ops import composite


@composite
def patches(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As a convolution whose stride is its kernel's size. Inductor drops the last copy where tokens are made of it."""
    count = weight.ndim - 2
    for dim, size in enumerate(weight.shape[2:]):
        x = x.narrow(2 + 2 * dim, 0, x.shape[2 + 2 * dim] // size * size).unflatten(2 + 2 * dim, (-1, size))
    rows = x.permute(0, *range(2, x.ndim, 2), 1, *range(3, x.ndim, 2)).flatten(count + 1)
    return functional.linear(rows, weight.flatten(1), bias).movedim(-1, 1).contiguous()


class _SmallTable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, index: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.rows = table.shape[0]
        return functional.embedding(index, table)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        index = ctx.saved_tensors[0].reshape(-1, 1)
        is_read = index == torch.arange(ctx.rows, device=index.device)
        grads = grad_out.reshape(len(index), -1)
        width = grads.shape[1]
        return None, (is_read.to(grads.dtype).T @ functional.pad(grads, (0, -width % 8)))[:, :width]


@composite
def small_table(index: Tensor, table: Tensor) -> Tensor:
    result: Tensor = _SmallTable.apply(index, table)
    return result
