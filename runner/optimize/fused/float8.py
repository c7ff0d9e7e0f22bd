"""The same products in float8, for layers that torchao has converted.

The formats and the one scale for each tensor are those of torchao's default recipe. The kernel that writes a tensor
also finds its largest magnitude, and one cast writes both of the layouts that the products need.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.optimize.fused.products import Products
from runner.optimize.kernels.float8_casts import cast_kernel, peak_kernel, swiglu_gradient_cast_kernel
from runner.optimize.kernels.launch import blocks_in, launch
from runner.optimize.kernels.portable import product

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
# The inner size of a float8 product must be a multiple of this.
ALIGNMENT = 16
TILE = (64, 128)
WARPS = 8
PEAK_BLOCK, PEAK_STEPS = 4096, 8


class Operand(NamedTuple):
    straight: Tensor
    turned: Tensor
    scale: Tensor


class Float8Products(Products):
    def new_peak(self, like: Tensor) -> Tensor:
        return like.new_zeros((), dtype=torch.float32)

    def _peak_of(self, *matrices: Tensor) -> Tensor:
        peak = self.new_peak(matrices[0])
        for matrix in matrices:
            launch(
                peak_kernel,
                blocks_in(matrix.numel(), PEAK_BLOCK * PEAK_STEPS),
                matrix,
                peak,
                matrix.numel(),
                BLOCK=PEAK_BLOCK,
                num_warps=WARPS,
            )
        return peak

    def _cast(self, dtype: torch.dtype, peak: Tensor | None, *matrices: Tensor) -> Operand:
        """Matrices of one shape, stacked."""
        peak = self._peak_of(*matrices) if peak is None else peak
        rows, width = matrices[0].shape
        operand = _empty(matrices[0], rows * len(matrices), width, dtype)
        _fill(cast_kernel, operand, peak, matrices[0], None)
        for index, matrix in enumerate(matrices[1:], 1):
            part = Operand(operand.straight[index * rows :], operand.turned[:, index * rows :], operand.scale)
            _fill(cast_kernel, part, peak, matrix, None)
        return operand

    def _backward(self, incoming: Operand, saved: list[Tensor], of_weight: bool) -> list[Tensor]:
        x, x_scale, weight, weight_scale = saved
        of_x = product(incoming.straight, weight, (incoming.scale, weight_scale), fast=False)
        return [of_x, *([product(incoming.turned, x, (incoming.scale, x_scale), fast=False)] if of_weight else [])]

    def linear(self, x: Tensor, peak: Tensor | None, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        left, right = self._cast(VALUES, peak, x), self._cast(VALUES, None, weight)
        result = product(left.straight, right.straight, (left.scale, right.scale))
        return [result if bias is None else result.add_(bias), *left[1:], *right[1:]]

    def linear_backward(
        self, incoming: Tensor, peak: Tensor | None, weight: Tensor, saved: list[Tensor], of_weight: bool
    ) -> list[Tensor]:
        return self._backward(self._cast(GRADIENTS, peak, incoming), saved, of_weight)

    def accumulates(self, residual: Tensor, weight: Tensor) -> bool:
        return False

    def mlp(self, x: Tensor, peak: Tensor | None, weights: list[Tensor], into: Tensor | None) -> list[Tensor]:
        left, right = self._cast(VALUES, peak, x), self._cast(VALUES, None, *weights[:2])
        hidden_peak, steepest = self.new_peak(x), self.new_peak(x)
        gate_weight, up_weight = right.straight.chunk(2)
        scales, peaks = (left.scale, right.scale), (hidden_peak, steepest)
        hidden, gate = self.kernels.gated_product(left.straight, gate_weight, up_weight, scales, peaks)
        result, *of_down = self.linear(hidden, hidden_peak, weights[2], None)
        return [result, gate, hidden, steepest, *left[1:], *right[1:], *of_down]

    def mlp_backward(
        self, incoming: Tensor, weights: list[Tensor], saved: list[Tensor], of_weights: bool
    ) -> list[Tensor]:
        gate, hidden, steepest = saved[:3]
        of_hidden, *of_down = self.linear_backward(incoming, None, weights[2], saved[7:], of_weights)
        # A bound stands in for the peak, which would cost another pass. The format has 30 binades to spare for it.
        bound = self._peak_of(of_hidden) * steepest
        gradients = _empty(incoming, gate.shape[0], 2 * gate.shape[1], GRADIENTS)
        _fill(swiglu_gradient_cast_kernel, gradients, bound, of_hidden, gate, hidden)
        of_x, *stacked = self._backward(gradients, saved[3:7], of_weights)
        return [of_x, *of_down, *[each.unflatten(0, (2, -1)) for each in stacked]]

    def cross_entropy(
        self,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        ignored: int,
        scale: Tensor,
        chunks: list[slice],
        of_x: Tensor | None,
        of_weight: Tensor | None,
    ) -> Tensor:
        losses = x.new_empty(len(x), dtype=torch.float32)
        left, right = self._cast(VALUES, None, x), self._cast(VALUES, None, weight)
        # No probability exceeds 1, so all chunks share a scale, and one product gives the weight's gradient.
        peak, scales = torch.ones_like(scale), (left.scale, right.scale)
        narrow = _empty(x, len(x), len(weight), GRADIENTS, straight_rows=chunks[0].stop)
        for rows in chunks:
            gradients, factors = self.kernels.logit_gradients(
                left.straight[rows], right.straight, labels[rows], ignored, losses[rows], scales
            )
            part = Operand(narrow.straight[: len(gradients)], narrow.turned[:, rows], narrow.scale)
            _fill(cast_kernel, part, peak, gradients, factors)
            del gradients
            if of_x is not None:
                product(part.straight, right.turned, (part.scale * scale, right.scale), fast=False, out=of_x[rows])
        if of_weight is not None:
            product(narrow.turned, left.turned, (narrow.scale * scale, left.scale), fast=False, out=of_weight)
        return losses


def _empty(like: Tensor, rows: int, width: int, dtype: torch.dtype, straight_rows: int | None = None) -> Operand:
    padded = blocks_in(rows, ALIGNMENT) * ALIGNMENT
    turned = (like.new_empty if padded == rows else like.new_zeros)((width, padded), dtype=dtype)
    straight = like.new_empty((rows if straight_rows is None else straight_rows, width), dtype=dtype)
    return Operand(straight, turned, like.new_empty((), dtype=torch.float32))


def _fill(kernel: Any, operand: Operand, peak: Tensor, source: Tensor, *others: object) -> None:
    rows, width = source.shape
    launch(
        kernel, blocks_in(rows, TILE[0]) * blocks_in(width, TILE[1]),
        source, *others, *operand, peak, rows, width, operand.turned.stride(0),
        LARGEST=torch.finfo(operand.straight.dtype).max, ROWS=TILE[0], COLUMNS=TILE[1], num_warps=WARPS,
    )  # fmt: skip
