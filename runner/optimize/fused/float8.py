"""The same matmuls in float8, for layers that torchao has converted.

The formats and the one scale for each tensor are those of torchao's default recipe. The kernel that writes a tensor
also finds its amax, and one cast writes both of the layouts that the matmuls need.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.optimize.fused.matmuls import Matmuls
from runner.optimize.kernels.float8_casts import amax_kernel, cast_kernel, swiglu_grad_cast_kernel
from runner.optimize.kernels.launch import blocks_in, launch
from runner.optimize.kernels.portable import NO_FINISH, Finish, matmul

VALUES, GRADS = torch.float8_e4m3fn, torch.float8_e5m2
# The inner size of a float8 matmul must be a multiple of this.
ALIGNMENT = 16
TILE = (64, 128)
WARPS = 8
AMAX_BLOCK, AMAX_STEPS = 4096, 8


class Operand(NamedTuple):
    data: Tensor
    transposed: Tensor
    scale: Tensor


class Float8Matmuls(Matmuls):
    def new_amax(self, like: Tensor) -> Tensor:
        return like.new_zeros((), dtype=torch.float32)

    def _amax(self, *matrices: Tensor) -> Tensor:
        amax = self.new_amax(matrices[0])
        for matrix in matrices:
            launch(
                amax_kernel,
                blocks_in(matrix.numel(), AMAX_BLOCK * AMAX_STEPS),
                matrix,
                amax,
                matrix.numel(),
                BLOCK=AMAX_BLOCK,
                num_warps=WARPS,
            )
        return amax

    def _cast(self, dtype: torch.dtype, amax: Tensor | None, *matrices: Tensor) -> Operand:
        """Matrices of one shape, stacked."""
        amax = self._amax(*matrices) if amax is None else amax
        rows, width = matrices[0].shape
        operand = _empty(matrices[0], rows * len(matrices), width, dtype)
        _fill(cast_kernel, operand, amax, matrices[0], None)
        for index, matrix in enumerate(matrices[1:], 1):
            part = Operand(operand.data[index * rows :], operand.transposed[:, index * rows :], operand.scale)
            _fill(cast_kernel, part, amax, matrix, None)
        return operand

    def _backward(self, grad_out: Operand, saved: list[Tensor], needs_dw: bool) -> list[Tensor]:
        x, x_scale, weight, weight_scale = saved
        grad_x = matmul(grad_out.data, weight, (grad_out.scale, weight_scale), fast=False)
        return [grad_x, *([matmul(grad_out.transposed, x, (grad_out.scale, x_scale), fast=False)] if needs_dw else [])]

    def linear(self, x: Tensor, amax: Tensor | None, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        left, right = self._cast(VALUES, amax, x), self._cast(VALUES, None, weight)
        result = matmul(left.data, right.data, (left.scale, right.scale))
        return [result if bias is None else result.add_(bias), *_for_backward(left, right)]

    def linear_backward(
        self, grad_out: Tensor, amax: Tensor | None, weight: Tensor, saved: list[Tensor], needs_dw: bool
    ) -> list[Tensor]:
        return self._backward(self._cast(GRADS, amax, grad_out), saved, needs_dw)

    def accumulates(self, residual: Tensor, weight: Tensor) -> bool:
        return False

    def mlp(self, x: Tensor, amax: Tensor | None, weights: list[Tensor], into: Tensor | None) -> list[Tensor]:
        left, right = self._cast(VALUES, amax, x), self._cast(VALUES, None, *weights[:2])
        hidden_amax, slope_amax = self.new_amax(x), self.new_amax(x)
        gate_weight, up_weight = right.data.chunk(2)
        scales, amaxes = (left.scale, right.scale), (hidden_amax, slope_amax)
        hidden, gate = self.kernels.gated_matmul(left.data, gate_weight, up_weight, scales, amaxes)
        result, *for_down = self.linear(hidden, hidden_amax, weights[2], None)
        return [result, gate, hidden, slope_amax, *_for_backward(left, right), *for_down]

    def mlp_backward(
        self, grad_out: Tensor, weights: list[Tensor], saved: list[Tensor], needs_dw: bool
    ) -> list[Tensor]:
        gate, hidden, slope_amax, *operands = saved
        for_gate_and_up, for_down = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        grad_hidden, *grad_down = self.linear_backward(grad_out, None, weights[2], for_down, needs_dw)
        # A bound stands in for the amax, which would cost another pass. The format has 30 binades to spare for it.
        bound = self._amax(grad_hidden) * slope_amax
        grads = _empty(grad_out, gate.shape[0], 2 * gate.shape[1], GRADS)
        _fill(swiglu_grad_cast_kernel, grads, bound, grad_hidden, gate, hidden)
        grad_x, *stacked = self._backward(grads, for_gate_and_up, needs_dw)
        return [grad_x, *grad_down, *[each.unflatten(0, (2, -1)) for each in stacked]]

    def cross_entropy(
        self,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        ignored: int,
        scale: Tensor,
        chunks: list[slice],
        grad_x: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None = None,
        finish: Finish = NO_FINISH,
    ) -> Tensor:
        assert finish.bias is None and not finish.cap, "Only a plain head is fused in float8."
        losses = x.new_empty(len(x), dtype=torch.float32)
        left, right = self._cast(VALUES, None, x), self._cast(VALUES, None, weight)
        # No probability exceeds 1, so all chunks share a scale, and one matmul gives the weight's gradient.
        amax, scales = torch.ones_like(scale), (left.scale, right.scale)
        narrow = _empty(x, len(x), len(weight), GRADS, data_rows=chunks[0].stop)
        for rows in chunks:
            grads, factors = self.kernels.logit_grads(
                left.data[rows], right.data, labels[rows], ignored, losses[rows], scales
            )
            part = Operand(narrow.data[: len(grads)], narrow.transposed[:, rows], narrow.scale)
            _fill(cast_kernel, part, amax, grads, factors)
            del grads
            if grad_x is not None:
                matmul(part.data, right.transposed, (part.scale * scale, right.scale), fast=False, out=grad_x[rows])
        if grad_weight is not None:
            matmul(narrow.transposed, left.transposed, (narrow.scale * scale, left.scale), fast=False, out=grad_weight)
        return losses


def _for_backward(x: Operand, weight: Operand) -> list[Tensor]:
    return [x.transposed, x.scale, weight.transposed, weight.scale]


def _empty(like: Tensor, rows: int, width: int, dtype: torch.dtype, data_rows: int | None = None) -> Operand:
    padded = blocks_in(rows, ALIGNMENT) * ALIGNMENT
    transposed = (like.new_empty if padded == rows else like.new_zeros)((width, padded), dtype=dtype)
    data = like.new_empty((rows if data_rows is None else data_rows, width), dtype=dtype)
    return Operand(data, transposed, like.new_empty((), dtype=torch.float32))


def _fill(kernel: Any, operand: Operand, amax: Tensor, source: Tensor, *others: object) -> None:
    rows, width = source.shape
    launch(
        kernel, blocks_in(rows, TILE[0]) * blocks_in(width, TILE[1]),
        source, *others, *operand, amax, rows, width, operand.transposed.stride(0),
        LARGEST=torch.finfo(operand.data.dtype).max, ROWS=TILE[0], COLUMNS=TILE[1], num_warps=WARPS,
    )  # fmt: skip
