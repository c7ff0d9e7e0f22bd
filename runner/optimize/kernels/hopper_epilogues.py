"""The matmuls of epilogues.py as one Hopper kernel each. Operands are bf16, with rows of a multiple of 16 bytes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.optimize.kernels.cuda import HopperKernels
from runner.optimize.kernels.dropout import threshold_and_boost
from runner.optimize.kernels.epilogues import Epilogues, Groups, new_sums, stacked
from runner.optimize.kernels.hopper_tiles import ACTIVATED, GATED, GATED_GRADS, PLAIN, PLAIN_GRADS, SLICE_BYTES, SLOPED
from runner.optimize.kernels.launch import for_tma
from runner.optimize.kernels.portable import kernels_for


def _kernels(like: Tensor) -> HopperKernels:
    kernels = kernels_for(like.device)
    assert isinstance(kernels, HopperKernels)
    return kernels


def _multiply(
    job: Any,
    x: Tensor,
    weights: list[Tensor],
    tail: Sequence[Tensor],
    results: tuple[Any, ...],
    activation: str = "silu",
    groups: Groups | None = None,
) -> None:
    # These jobs read a weight in either order in memory.
    is_transposed = job.value in (ACTIVATED.value, SLOPED.value) and not tail and weights[0].stride(0) == 1
    weights, grouping = [for_tma(each.T).T if is_transposed else for_tma(each) for each in weights], ()
    if groups:
        count, height, width = weights[0].shape
        apart, stride = weights[0].stride(0) // weights[0].stride(1), weights[0].stride(1)
        grouping = (groups.table, groups.tiles, apart)  # type: ignore[assignment]
        weights = [each.as_strided(((count - 1) * apart + height, width), (stride, 1)) for each in weights]
    _kernels(x).multiply(
        job.value, for_tma(x), weights, results, activation=activation, tail=[*map(for_tma, tail)], groups=grouping
    )


class HopperEpilogues(Epilogues):
    def product(
        self, x: Tensor, weight: Tensor, tail: Sequence[Tensor], is_grad: bool, groups: Groups | None = None
    ) -> Tensor:
        result = x.new_empty((x.shape[0], weight.shape[-1 if is_grad else -2]))
        _multiply(PLAIN_GRADS if is_grad else PLAIN, x, [weight], tail, (result,), groups=groups)
        return result

    def linear(self, x: Tensor, weight: Tensor, tail: Sequence[Tensor], added: Sequence[Tensor]) -> Tensor:
        result = x.new_empty((x.shape[0], weight.shape[0]))
        _multiply(PLAIN, x, [weight], tail, (result, *map(Tensor.contiguous, added)))
        return result

    def input_grads(self, grads: Tensor, weights: Sequence[Tensor], tail: Sequence[Tensor]) -> Tensor:
        is_pair = len(weights) == 2 and len(weights[0]) * grads.element_size() % SLICE_BYTES.value == 0
        result = grads.new_empty((grads.shape[0], weights[0].shape[1]))
        _multiply(PLAIN_GRADS, grads, [*weights] if is_pair else [stacked(weights)], tail, (result,))
        return result

    def weight_grads(self, grads: Tensor, x: Tensor, groups: Groups) -> Tensor:
        return _kernels(x).weight_grads(for_tma(grads), for_tma(x), groups.ends)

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
        _multiply(ACTIVATED, x, [weight], tail, (*both, bias.contiguous(), *dropping), activation)
        return both

    def activated_grads(
        self, grad_out: Tensor, down: Tensor, tail: Sequence[Tensor], slopes: Tensor, with_sums: bool
    ) -> list[Tensor]:
        grads, sums = torch.empty_like(slopes), [new_sums(slopes)] if with_sums else []
        _multiply(SLOPED, grad_out, [down], tail, (grads, slopes, *sums))
        return [grads, *sums]

    def gated(
        self, x: Tensor, gate: Tensor, up: Tensor, tail: Sequence[Tensor], activation: str, groups: Groups | None = None
    ) -> list[Tensor]:
        kept = [x.new_empty((x.shape[0], gate.shape[-2])) for _ in range(2)]
        _multiply(GATED, x, [gate, up], tail, tuple(kept), activation, groups)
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
        _multiply(GATED_GRADS, grad_out, [down], tail, (*kept, grads), activation, groups)
        return grads
