"""Matmuls with the work around them. Here torch does it in steps, which defines what Hopper's kernels must give.

A `tail` is a second x and its weights, whose product is added: LoRA's. With `groups`, each weight is a stack, and
each run of rows meets its own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from runner.optimize.kernels.dropout import dropout_factors
from runner.optimize.kernels.launch import blocks_in

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}
GATES = ("silu", "gelu", "gelu_tanh", "quick_gelu")
TILE_ROWS, STRIP_ROWS = 128, 8


class Groups(NamedTuple):
    ends: Tensor
    table: Tensor
    """Of the rows of tiles, as hopper_tiles.py reads it."""
    tiles: Tensor


def new_sums(like: Tensor) -> Tensor:
    """For sums by column, with a strip of rows for each tile."""
    return like.new_empty((STRIP_ROWS * blocks_in(like.shape[0], TILE_ROWS), like.shape[1]), dtype=torch.float32)


def stacked(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat([*weights]) if len(weights) > 1 else weights[0]


def _with_slope(activation: str, x: Tensor) -> tuple[Tensor, Tensor]:
    """A central difference, since a kernel runs below autograd."""
    function, wide, step = ACTIVATIONS[activation], x.double(), 2.0**-20
    slope = (x > 0).double() if activation == "relu" else (function(wide + step) - function(wide - step)) / (2 * step)
    return function(x.float()), slope.float()


class Epilogues:
    def product(
        self, x: Tensor, weight: Tensor, tail: Sequence[Tensor], is_grad: bool, groups: Groups | None = None
    ) -> Tensor:
        """x @ weight.T, or x @ weight if x `is_grad`."""
        right = weight if is_grad else weight.mT
        if groups:
            result = x.new_zeros((len(x), right.shape[2]))
            for each, (start, end) in zip(right, pairwise([0, *groups.ends.tolist()]), strict=True):
                result[start:end] = x[start:end] @ each
            return result
        return x @ right + self.product(tail[0], tail[1], (), is_grad) if tail else x @ right

    def linear(self, x: Tensor, weight: Tensor, tail: Sequence[Tensor], added: Sequence[Tensor]) -> Tensor:
        """`added` is nothing, a residual, or a residual and a bias."""
        return sum(added, self.product(x, weight, tail, is_grad=False))

    def input_grads(self, grads: Tensor, weights: Sequence[Tensor], tail: Sequence[Tensor]) -> Tensor:
        """grads @ the weights, one below the other."""
        return self.product(grads, stacked(weights), tail, is_grad=True)

    def weight_grads(self, grads: Tensor, x: Tensor, groups: Groups) -> Tensor:
        return torch.stack([grads[start:end].T @ x[start:end] for start, end in pairwise([0, *groups.ends.tolist()])])

    def activated(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        tail: Sequence[Tensor],
        activation: str,
        draws: Sequence[Tensor],
        dropout: float,
    ) -> list[Tensor]:
        """The activation of a linear layer, and its slope. Both are after dropout."""
        both = _with_slope(activation, self.product(x, weight, tail, is_grad=False) + bias)
        return [(each * (dropout_factors(draws[0], draws[1], dropout) if draws else 1)).to(x.dtype) for each in both]

    def activated_grads(
        self, grad_out: Tensor, down: Tensor, tail: Sequence[Tensor], slopes: Tensor, with_sums: bool
    ) -> list[Tensor]:
        """The gradient before the activation, from that after `down`, and parts of its sums by column."""
        grads, sums = self.product(grad_out, down, tail, is_grad=True) * slopes, new_sums(slopes).zero_()
        sums[0] = grads.float().sum(0)
        return [grads, sums][: 1 + with_sums]

    def gated(
        self, x: Tensor, gate: Tensor, up: Tensor, tail: Sequence[Tensor], activation: str, groups: Groups | None = None
    ) -> list[Tensor]:
        """The result, and what `gated_grads` needs beside it."""
        gates = self.product(x, gate, tail[:2], False, groups)
        # The gradient is found from the ratio of the two.
        gates = torch.where(gates == 0, torch.finfo(x.dtype).tiny ** 0.5, gates)
        return [ACTIVATIONS[activation](gates) * self.product(x, up, tail[::2], False, groups), gates]

    def gated_grads(
        self,
        grad_out: Tensor,
        down: Tensor,
        tail: Sequence[Tensor],
        kept: Sequence[Tensor],
        activation: str,
        groups: Groups | None = None,
    ) -> Tensor:
        """Those of gate and up, side by side."""
        (hidden, gates), grad = kept, self.product(grad_out, down, tail, True, groups)
        value, slope = _with_slope(activation, gates)
        return torch.cat([grad * slope * (hidden / value).nan_to_num(), grad * value], 1).to(grad.dtype)


def epilogues_for(device: torch.device) -> Epilogues:
    if device.type != "cuda":
        return Epilogues()
    from runner.optimize.kernels.hopper_epilogues import HopperEpilogues

    return HopperEpilogues()
