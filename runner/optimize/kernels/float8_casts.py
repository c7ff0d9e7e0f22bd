"""Casts to float8 that write a matrix and its transpose in one pass: a float8 matmul takes one layout only."""

import triton
import triton.language as tl

from runner.optimize.kernels.launch import tile_at, update_amax
from runner.optimize.kernels.swiglu import gated_grads, nonzero

# torchao's floor under a tensor's amax.
LEAST_AMAX = tl.constexpr(1e-12)


@triton.jit
def _store_both(
    values: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    data: tl.tensor,
    transposed: tl.tensor,
    scale: tl.tensor,
    amax: tl.tensor,
    data_stride: tl.tensor,
    transposed_stride: tl.tensor,
    LARGEST: tl.constexpr,
) -> None:
    """`values` must be bf16, which is then what gets transposed: Triton 3.6 transposed float8 wrongly on an H200."""
    unit = tl.maximum(tl.load(amax), LEAST_AMAX) / LARGEST
    if tl.program_id(0) == 0:
        tl.store(scale, unit)
    # The conversion saturates, so a value that rounding lifts past LARGEST stays finite.
    narrow = (values.to(tl.float32) * (1.0 / unit)).to(data.dtype.element_ty)
    tl.store(data + row * data_stride + column, narrow, inside)
    tl.store(transposed + column * transposed_stride + row, narrow, inside)


@triton.jit
def amax_kernel(x: tl.tensor, amax: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    largest = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(x + at, at < size, 0.0).to(tl.float32)))
    update_amax(amax, largest)


@triton.jit
def cast_kernel(
    x: tl.tensor,
    factors: tl.tensor,
    data: tl.tensor,
    transposed: tl.tensor,
    scale: tl.tensor,
    amax: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    transposed_stride: tl.tensor,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        row, column, inside = tile_at(tile, rows, width, ROWS, COLUMNS)
        values = tl.load(x + row * width + column, inside, 0.0)
        if factors is not None:
            values = (values * tl.load(factors + row, row < rows, 0.0)).to(tl.bfloat16)
        _store_both(values, row, column, inside, data, transposed, scale, amax, width, transposed_stride, LARGEST)


@triton.jit
def swiglu_grad_cast_kernel(
    grad_out: tl.tensor,
    gate: tl.tensor,
    hidden: tl.tensor,
    data: tl.tensor,
    transposed: tl.tensor,
    scale: tl.tensor,
    amax: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    transposed_stride: tl.tensor,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        row, column, inside = tile_at(tile, rows, width, ROWS, COLUMNS)
        at = row * width + column
        grad_gate, grad_up = gated_grads(
            tl.load(grad_out + at, inside, 0.0),
            nonzero(tl.load(gate + at, inside, 0.0)),
            tl.load(hidden + at, inside, 0.0),
            True,
            "silu",
        )
        grad_gate, grad_up, both = grad_gate.to(tl.bfloat16), grad_up.to(tl.bfloat16), 2 * width
        _store_both(grad_gate, row, column, inside, data, transposed, scale, amax, both, transposed_stride, LARGEST)
        _store_both(
            grad_up, row, column + width, inside, data, transposed, scale, amax, both, transposed_stride, LARGEST
        )
