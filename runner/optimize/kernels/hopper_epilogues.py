"""The matmuls of epilogues.py as one Hopper kernel each. Operands are bf16, with rows of a multiple of 16 bytes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.optimize.kernels import hopper
from runner.optimize.kernels.cuda import HopperKernels
from runner.optimize.kernels.dropout import threshold_and_boost
from runner.optimize.kernels.epilogues import Epilogues, Groups, new_sums
from runner.optimize.kernels.launch import for_tma
from runner.optimize.kernels.portable import kernels_for
from runner.torch_private import tensors


def _multiply(
    job: Any,
    x: Tensor,
    weights: list[Tensor],
    tail: Sequence[Tensor],
    results: tuple[Any, ...],
    activation: str = "silu",
    groups: Groups | None = None,
) -> None:
    kernels, grouping = kernels_for(x.device), ()
    assert isinstance(kernels, HopperKernels)
    weights = [for_tma(each) for each in weights]
    if groups:
        count, height, width = weights[0].shape
        apart, stride = weights[0].stride(0) // weights[0].stride(1), weights[0].stride(1)
        grouping = (groups.table, groups.tiles, apart)  # type: ignore[assignment]
        weights = [each.as_strided(((count - 1) * apart + height, width), (stride, 1)) for each in weights]
    kernels.multiply(
        job.value, for_tma(x), weights, results, activation=activation, tail=[*map(for_tma, tail)], groups=grouping
    )


class HopperEpilogues(Epilogues):
    def product(
        self, x: Tensor, weight: Tensor, tail: Sequence[Tensor], is_grad: bool, groups: Groups | None = None
    ) -> Tensor:
        result = x.new_empty((x.shape[0], weight.shape[-1 if is_grad else -2]))
        _multiply(hopper.PLAIN_GRADS if is_grad else hopper.PLAIN, x, [weight], tail, (result,), groups=groups)
        return result

    def weight_grads(self, grads: Tensor, x: Tensor, groups: Groups) -> Tensor:
        result: Tensor = tensors.grouped_mm(grads.T, x, groups.ends)
        return result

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
        both = [x.new_empty((x.shape[0], weight.shape[0])) for _ in range(2)]
        dropping = (*draws, *threshold_and_boost(dropout)) if draws else ()
        _multiply(hopper.ACTIVATED, x, [weight], tail, (*both, bias.contiguous(), *dropping), activation)
        return both

    def activated_grads(
        self, grad_out: Tensor, down: Tensor, tail: Sequence[Tensor], slopes: Tensor, with_sums: bool
    ) -> list[Tensor]:
        grads, sums = torch.empty_like(slopes), [new_sums(slopes)] if with_sums else []
        _multiply(hopper.SLOPED, grad_out, [down], tail, (grads, slopes, *sums))
        return [grads, *sums]

    def gated(
        self, x: Tensor, gate: Tensor, up: Tensor, tail: Sequence[Tensor], activation: str, groups: Groups | None = None
    ) -> list[Tensor]:
        kept = [x.new_empty((x.shape[0], gate.shape[-2])) for _ in range(2)]
        _multiply(hopper.GATED, x, [gate, up], tail, tuple(kept), activation, groups)
        return kept

    def gated_grads(
        self,
        grad_out: Tensor,
        down: Tensor,
        tail: Sequence[Tensor],
        kept: Sequence[Tensor],
        activation: str,
        groups: Groups | None = None,
    ) -> Tensor:
        grads = grad_out.new_empty((grad_out.shape[0], 2 * down.shape[-1]))
        _multiply(hopper.GATED_GRADS, grad_out, [down], tail, (*kept, grads), activation, groups)
        return grads
