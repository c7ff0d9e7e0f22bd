"""out = residual + weights @ norm(x), for one token. The arguments are those of decode_matmul.py.

With `chosen` experts, the grid's second axis is the choice. Gate and up read the token, and down each choice's row.
Tiles are [rows, lanes, columns], where a lane is one thread's share of a row.
"""

import triton
import triton.language as tl

from runner.optimize.kernels.decode_matmul import activate, pick, rows_of
from runner.optimize.kernels.overlap import wait_for_inputs


@triton.jit
def load_lanes(
    rows: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr, EACH: tl.constexpr
) -> tl.tensor:
    """A load of three axes would leave Triton free to deal the rows to the threads."""
    at = start + tl.arange(0, LANES * EACH)[None, :]
    if WIDTH // at.shape[1] * at.shape[1] < WIDTH:
        tile = tl.load(rows[:, None] + at, at < WIDTH, 0, eviction_policy="evict_first")
    else:
        tile = tl.load(rows[:, None] + at, eviction_policy="evict_first")
    return tl.reshape(tile, (rows.shape[0], LANES, EACH))


@triton.jit
def load_x(
    x: tl.tensor, gain: tl.tensor, at: tl.tensor, K: tl.constexpr, GAIN_OFFSET: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """x times the norm's weight, and each lane's sum of squares. The norm's divisor is applied to the result."""
    values = tl.load(x + at, at < K, 0.0).to(tl.float32)
    squares = tl.sum(values * values, 2, keep_dims=True)
    if gain is not None:
        gains = tl.load(gain + at, at < K, 0.0).to(tl.float32)
        values *= gains + GAIN_OFFSET if GAIN_OFFSET != 0 else gains
    return values, squares


@triton.jit
def load_addends(
    biases: tl.tuple, residual: tl.tensor, tile: tl.tensor, which: tl.tensor, row: tl.tensor,
    N: tl.constexpr, OUTPUTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    column = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    bias = tl.load(pick(biases, which) + row) if len(biases) else tl.zeros(row.shape, tl.float32)
    return bias, tl.zeros((OUTPUTS,), tl.float32) if residual is None else tl.load(residual + column, column < N)


@triton.jit
def store_tile(
    out: tl.tensor, total: tl.tensor, addends: tl.tuple, tile: tl.tensor, N: tl.constexpr, ACTIVATION: tl.constexpr
) -> None:
    OUTPUTS: tl.constexpr = addends[1].shape[0]
    total += addends[0].to(tl.float32)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(total, (OUTPUTS, 2)))
        total = activate(gate, ACTIVATION) * up
    column = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    tl.store(out + column, total + addends[1].to(tl.float32), column < N)


@triton.jit
def matvec_kernel(
    x: tl.tensor, out: tl.tensor, weights: tl.tuple, scales: tl.tuple, offsets: tl.tuple, biases: tl.tuple,
    residual: tl.tensor, chosen: tl.tensor, gain: tl.tensor, eps: tl.tensor,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr, GAIN_OFFSET: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, EACH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """For floating weights. A program takes one tile of rows, and loads each block of it ahead of its use."""
    GATED: tl.constexpr = ACTIVATION is not None
    N: tl.constexpr = N0 if GATED else N0 + N1 + N2
    BLOCK: tl.constexpr = LANES * EACH
    LAST: tl.constexpr = (K - 1) // BLOCK * BLOCK
    which, row = rows_of(tl.program_id(0), N0, N1, N2, ROWS, GATED)
    if chosen is not None:
        wait_for_inputs(OVERLAP)
        row += tl.load(chosen + tl.program_id(1)) * (N0 + N1)
        out += tl.program_id(1) * N
        x += tl.program_id(1) * (0 if GATED else K)
    rows = pick(weights, which) + row.to(tl.int64) * K
    block = load_lanes(rows, 0, K, LANES, EACH)
    if chosen is None:
        wait_for_inputs(OVERLAP)
    addends = load_addends(biases, residual, tl.program_id(0), which, row, N, ROWS // 2 if GATED else ROWS)

    column = tl.arange(0, LANES)[None, :, None] * EACH + tl.arange(0, EACH)[None, None, :]
    products, squares = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((1, LANES, 1), tl.float32)
    for start in range(0, LAST, BLOCK):
        following = load_lanes(rows, start + BLOCK, K, LANES, EACH)
        values, more = load_x(x, gain, start + column, K, GAIN_OFFSET)
        products, squares, block = products + tl.sum(block.to(tl.float32) * values, 2), squares + more, following
    values, more = load_x(x, gain, LAST + column, K, GAIN_OFFSET)
    total = tl.sum(products + tl.sum(block.to(tl.float32) * values, 2), 1)
    if gain is not None:
        total *= tl.rsqrt(tl.sum(tl.sum(squares + more, 2), 1) / K + eps)
    store_tile(out, total, addends, tl.program_id(0), N, ACTIVATION)
