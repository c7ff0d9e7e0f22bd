"""Two small steps between the larger kernels, for which torch's general kernels take several times as long."""

import triton
import triton.language as tl

from runner.optimize.kernels.launch import tile_at


@triton.jit
def sum_rows_kernel(
    x: tl.tensor, total: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    for block in range(tl.program_id(0), tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        column = block * COLUMNS + tl.arange(0, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, rows, ROWS):
            row = first + tl.arange(0, ROWS)[:, None]
            sums += tl.load(x + row * width + column[None, :], (row < rows) & (column[None, :] < width), 0.0)
        tl.store(total + column, tl.sum(sums, 0), column < width)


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
