"""Sizes for NVIDIA GPUs, and on Hopper the matmuls that do their own elementwise work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from runner.optimize.kernels import hopper, hopper_tiles
from runner.optimize.kernels.cross_entropy import label_grad_kernel
from runner.optimize.kernels.launch import blocks_in, holds_data, launch
from runner.optimize.kernels.portable import NO_FINISH, Finish, Kernels, Scales
from runner.optimize.kernels.swiglu import LEAST_GATE

TILE_ROWS, TILE_COLUMNS = hopper_tiles.TILE_ROWS.value, hopper_tiles.TILE_COLUMNS.value
SLICE_BYTES, STEP_ROWS = hopper_tiles.SLICE_BYTES.value, hopper_tiles.STEP_ROWS.value
GATED, GATED_GRADS = hopper_tiles.GATED.value, hopper_tiles.GATED_GRADS.value
PLAIN, EXPONENTIALS = hopper_tiles.PLAIN.value, hopper_tiles.EXPONENTIALS.value
# How much of x stays in the cache while the weight streams past it. The gradients' own traffic leaves less room.
BAND_BYTES, GRADS_BAND_BYTES = 2**23, 2**22
LEAST_BAND = 8
# exp of this, and its inverse, leave room in float32 for a sum over the classes and for the matmuls that follow.
LARGEST_UNSHIFTED_LOGIT = 50


@dataclass(frozen=True)
class HopperKernels(Kernels):
    multiprocessors: int = 132

    def gated_matmul(
        self, x: Tensor, gate_weight: Tensor, up_weight: Tensor, scales: Scales = (), amaxes: tuple[Tensor, ...] = ()
    ) -> list[Tensor]:
        if not _supports_tma(x, gate_weight, up_weight):
            kept = super().gated_matmul(x, gate_weight, up_weight, scales, amaxes)
            # The backward pass may still be ours, which divides by the gate.
            kept[1].masked_fill_(kept[1].abs() < LEAST_GATE.value, LEAST_GATE.value)
            return kept
        kept = [x.new_empty((x.shape[0], gate_weight.shape[0]), dtype=torch.bfloat16) for _ in range(2)]
        self.multiply(GATED, x, [gate_weight, up_weight], (*kept, *amaxes), scales)
        return kept

    def gated_grads(self, grad_out: Tensor, down_weight: Tensor, kept: list[Tensor]) -> tuple[Tensor, Tensor]:
        if not _supports_tma(grad_out, down_weight):
            return super().gated_grads(grad_out, down_weight, kept)
        rows, width = kept[0].shape
        grads = kept[0].new_empty((rows, 2 * width))
        self.multiply(GATED_GRADS, grad_out, [down_weight], (*kept, grads))
        return grads[:, :width], grads[:, width:]

    def scaled(self, x: Tensor, factor: Tensor) -> Tensor:
        """torch's kernel for operands of two dtypes takes several times as long."""
        return self.scale_rows(x, factor.repeat(x.shape[0]), torch.empty_like(x))

    def copies_of_logits(self, x: Tensor, weight: Tensor) -> int:
        return 1 if _supports_tma(x, weight) else super().copies_of_logits(x, weight)

    def logit_grads(
        self,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        ignored: int,
        losses: Tensor,
        scales: Scales = (),
        finish: Finish = NO_FINISH,
    ) -> tuple[Tensor, Tensor]:
        """The matmul writes exp(logit). If that leaves a row's range, it runs again, from each row's largest."""
        if not _supports_tma(x, weight):
            return super().logit_grads(x, weight, labels, ignored, losses, scales, finish)
        rows, classes = len(x), len(weight)
        grads, weights = x.new_empty((rows, classes), dtype=torch.bfloat16), [weight]
        chosen, factors = torch.empty_like(losses), torch.empty_like(losses)
        sums, maxima = (losses.new_empty((blocks_in(classes, TILE_COLUMNS), rows)) for _ in range(2))
        more = [losses.new_zeros(classes) if finish.bias is None else finish.bias.float()]
        more += [losses.new_full((), finish.cap)] if finish.cap else []

        def exponentiate(shifts: Tensor, wanted: Tensor) -> None:
            tensors = (grads, labels, shifts, chosen, sums, maxima, *more)
            self.multiply(EXPONENTIALS, x, weights, tensors, scales, wanted)

        # With a flag in both runs, one build of the kernel serves them.
        exponentiate(torch.zeros_like(losses), losses.new_ones((), dtype=torch.bool))
        largest = maxima.amax(0)
        overflows = (largest.abs() > LARGEST_UNSHIFTED_LOGIT).any()
        shifts = largest * overflows
        exponentiate(shifts, overflows)
        launch(
            label_grad_kernel, blocks_in(rows, 128),
            grads, labels, chosen, shifts, sums.sum(0), losses, factors, rows, classes, ignored,
            1 / finish.cap if finish.cap else 0.0, BLOCK=128,
        )  # fmt: skip
        return grads, factors

    def multiply(
        self,
        job: int,
        x: Tensor,
        weights: list[Tensor],
        tensors: tuple[Any, ...],
        scales: Scales = (),
        wanted: Tensor | None = None,
        *,
        activation: str = "silu",
        tail: Sequence[Tensor] = (),
        groups: tuple[Any, ...] = (),
    ) -> None:
        """One of the jobs of hopper_tiles.py. `tail` is a second x and its weights."""
        (rows, depth), width = x.shape, tensors[0].shape[1]
        down = len(groups[0]) if groups else blocks_in(rows, TILE_ROWS)
        tiles = down * blocks_in(2 * width if job == GATED else width, TILE_COLUMNS)
        band = (GRADS_BAND_BYTES if job > PLAIN else BAND_BYTES) // (TILE_ROWS * depth * x.element_size())
        kept: list[Any] = [_by_columns(each, STEP_ROWS) for each in tensors[:2]] if job == GATED_GRADS else [None] * 2
        hopper.matmul_and_finish_kernel[(min(tiles, self.multiprocessors),)](
            *_operands(job, x, *weights), *(_operands(job, *tail) if tail else [None] * 3), *kept, groups, tensors,
            *(scales or (None, None)), wanted, rows, width, depth, LEAST_BAND if groups else max(band, LEAST_BAND),
            JOB=job, ACTIVATION=activation, num_warps=4, maxnreg=168,
        )  # fmt: skip

    def weight_grads(self, grads: Tensor, x: Tensor, ends: Tensor) -> Tensor:
        """grads.T @ x for each group of rows."""
        (count,), rows, width = ends.shape, grads.shape[1], x.shape[1]
        result, band = x.new_empty((count, rows, width)), blocks_in(rows, TILE_ROWS)
        tiles = count * band * blocks_in(width, TILE_COLUMNS)
        hopper.matmul_and_finish_kernel[(min(tiles, self.multiprocessors),)](
            _from_any_row(grads, TILE_ROWS), _from_any_row(x, TILE_COLUMNS), *[None] * 6, (ends, count),
            (result,), None, None, None, rows, width, 0, band,
            JOB=hopper_tiles.WEIGHT_GRADS.value, ACTIVATION="", num_warps=4, maxnreg=168,
        )  # fmt: skip
        return result


def _from_any_row(matrix: Tensor, columns: int) -> TensorDescriptor:
    """Its coordinates are a group's first row, a row of that group, and a column."""
    shape, strides = [len(matrix), *matrix.shape], [matrix.stride(0), *matrix.stride()]
    return TensorDescriptor(matrix, shape, strides, [1, SLICE_BYTES // 2, columns], _layout(2, rank=3))


def _operands(job: int, x: Tensor, *weights: Tensor) -> list[TensorDescriptor]:
    is_transposed = weights[0].stride(1) != 1
    weights = tuple(each.T for each in weights) if is_transposed else weights
    if (job > PLAIN) != is_transposed:
        described = [_by_columns(each, SLICE_BYTES // 2) for each in weights]
    else:
        described = [_sliced(each, TILE_COLUMNS // len(weights)) for each in weights]
    return [_sliced(x, TILE_ROWS), described[0], described[-1]]


def _supports_tma(*matrices: Tensor) -> bool:
    return all(
        holds_data(each)
        and each.dtype in (torch.bfloat16, torch.float8_e4m3fn)
        and each.numel() > 0
        and each.data_ptr() % 16 == each.shape[1] * each.element_size() % 16 == 0
        for each in matrices
    )


@cache
def _layout(element_bytes: int, rank: int = 2) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(SLICE_BYTES, 8 * element_bytes, rank)


def _by_columns(matrix: Tensor, rows: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [rows, TILE_COLUMNS], _layout(2))


def _sliced(matrix: Tensor, rows: int) -> TensorDescriptor:
    size = matrix.element_size()
    return TensorDescriptor.from_tensor(matrix, [rows, SLICE_BYTES // size], _layout(size))


def kernels_on(device: torch.device) -> Kernels:
    chip = torch.cuda.get_device_properties(device)
    kernels = HopperKernels(multiprocessors=chip.multi_processor_count) if chip.major == 9 else Kernels()
    return replace(kernels, widest_norm=16384, norm_programs=4 * chip.multi_processor_count, norm_elements_per_warp=256)
