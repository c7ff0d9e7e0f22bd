"""Two small steps between the larger kernels, for which torch's general kernels take several times as long."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.optimize.kernels.launch import blocks_in, launch, tile_at

SUMMED_ELEMENTS, MANY_ROWS, FEW_ROWS = 4096, 256, 8


@triton.jit(do_not_specialize=["matrices", "rows"])
def sum_rows_kernel(
    x: tl.tensor,
    total: tl.tensor,
    matrices: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    for block in range(tl.program_id(0), matrices * across, tl.num_programs(0)):
        matrix, column = (block // across).to(tl.int64), block % across * COLUMNS + tl.arange(0, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, rows, ROWS):
            row = first + tl.arange(0, ROWS)[:, None]
            at = (matrix * rows + row) * width + column[None, :]
            sums += tl.load(x + at, (row < rows) & (column[None, :] < width), 0.0).to(tl.float32)
        tl.store(total + matrix * width + column, tl.sum(sums, 0), column < width)


def sum_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Of each matrix in a contiguous stack."""
    (matrices, rows, width), total = x.shape, x.new_empty((x.shape[0], x.shape[2]), dtype=dtype)
    height = MANY_ROWS if rows > MANY_ROWS // 2 else FEW_ROWS
    columns = SUMMED_ELEMENTS // height
    launch(sum_rows_kernel, matrices * blocks_in(width, columns), x, total, *x.shape, ROWS=height, COLUMNS=columns)
    return total


@triton.jit
def scale_rows_kernel(
    x: tl.tensor,
    factors: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        row, column, inside = tile_at(tile, rows, width, ROWS, COLUMNS)
        at = row * width + column
        tl.store(
            result + at, tl.load(x + at, inside, 0.0).to(tl.float32) * tl.load(factors + row, row < rows, 0.0), inside
        )
