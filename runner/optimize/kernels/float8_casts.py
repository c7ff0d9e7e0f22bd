"""Casts to float8 that write a matrix and its transpose in one pass: a float8 product takes one layout only."""

import triton
import triton.language as tl

from runner.optimize.kernels.launch import raise_peak, tile_at
from runner.optimize.kernels.swiglu import gated_gradients

# torchao's floor under a tensor's largest magnitude.
LEAST_PEAK = tl.constexpr(1e-12)


@triton.jit
def _store_both(
    values: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    straight: tl.tensor,
    turned: tl.tensor,
    scale: tl.tensor,
    peak: tl.tensor,
    straight_stride: tl.tensor,
    turned_stride: tl.tensor,
    LARGEST: tl.constexpr,
) -> None:
    """`values` must be bf16, which is then what gets transposed: Triton 3.6 transposed float8 wrongly on an H200."""
    unit = tl.maximum(tl.load(peak), LEAST_PEAK) / LARGEST
    if tl.program_id(0) == 0:
        tl.store(scale, unit)
    # The conversion saturates, so a value that rounding lifts past LARGEST stays finite.
    narrow = (values.to(tl.float32) * (1.0 / unit)).to(straight.dtype.element_ty)
    tl.store(straight + row * straight_stride + column, narrow, inside)
    tl.store(turned + column * turned_stride + row, narrow, inside)


@triton.jit
def peak_kernel(x: tl.tensor, peak: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    largest = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(x + at, at < size, 0.0).to(tl.float32)))
    raise_peak(peak, largest)


@triton.jit
def cast_kernel(
    x: tl.tensor,
    factors: tl.tensor,
    straight: tl.tensor,
    turned: tl.tensor,
    scale: tl.tensor,
    peak: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    turned_stride: tl.tensor,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        row, column, inside = tile_at(tile, rows, width, ROWS, COLUMNS)
        values = tl.load(x + row * width + column, inside, 0.0)
        if factors is not None:
            values = (values * tl.load(factors + row, row < rows, 0.0)).to(tl.bfloat16)
        _store_both(values, row, column, inside, straight, turned, scale, peak, width, turned_stride, LARGEST)


@triton.jit
def swiglu_gradient_cast_kernel(
    incoming: tl.tensor,
    gate: tl.tensor,
    hidden: tl.tensor,
    straight: tl.tensor,
    turned: tl.tensor,
    scale: tl.tensor,
    peak: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    turned_stride: tl.tensor,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        row, column, inside = tile_at(tile, rows, width, ROWS, COLUMNS)
        at = row * width + column
        of_gate, of_up = gated_gradients(
            tl.load(incoming + at, inside, 0.0),
            tl.load(gate + at, inside, 0.0),
            tl.load(hidden + at, inside, 0.0),
            True,
        )
        of_gate, of_up, both = of_gate.to(tl.bfloat16), of_up.to(tl.bfloat16), 2 * width
        _store_both(of_gate, row, column, inside, straight, turned, scale, peak, both, turned_stride, LARGEST)
        _store_both(of_up, row, column + width, inside, straight, turned, scale, peak, both, turned_stride, LARGEST)
