"""w8a8: each token is quantised to int8, and multiplied by int8 weights on the integer units."""

import triton
import triton.language as tl

from runner.optimize.kernels.decode_matmul import activate
from runner.optimize.kernels.overlap import wait_for_inputs


@triton.jit
def quantise_rows_kernel(
    x: tl.tensor, integers: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / 127
    tl.store(integers + row * WIDTH + column, tl.floor(values * (1 / scale) + 0.5).to(tl.int8), column < WIDTH)
    tl.store(scales + row, scale)


@triton.jit
def _scaled(sums: tl.tensor, by_token: tl.tensor, scales: tl.tensor, bias: tl.tensor, row: tl.tensor) -> tl.tensor:
    result = sums.to(tl.float32) * by_token[:, None] * tl.load(scales + row).to(tl.float32)[None, :]
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[None, :]
    return result


@triton.jit
def int8_matmul_kernel(
    x: tl.tensor, x_scales: tl.tensor, out: tl.tensor, residual: tl.tensor,
    weights: tl.tuple, scales: tl.tuple, biases: tl.tuple, tokens: int,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Up to three matrices side by side, or with an activation a gate and an up. DEPTH divides K."""
    # Neighbouring programs share a tile of weights, and the tokens are small enough to stay in L2.
    token_tiles = tl.cdiv(tokens, TOKENS)
    token, tile = tl.program_id(0) % token_tiles * TOKENS + tl.arange(0, TOKENS), tl.program_id(0) // token_tiles
    weight, scale, size, start = weights[0], scales[0], tl.full((), N0, tl.int32), tl.full((), 0, tl.int32)
    bias = biases[0] if len(biases) else None
    if ACTIVATION is None:
        for index in tl.static_range(1, len(weights)):
            if tile * ROWS >= size:
                tile, start = tile - tl.cdiv(size, ROWS), start + size
                weight, scale, size = weights[index], scales[index], tl.full((), N1 if index == 1 else N2, tl.int32)
                if len(biases):
                    bias = biases[index]
    column = tl.multiple_of(tile * ROWS, ROWS) + tl.arange(0, ROWS)
    # Past the end, the last row is read again. Were the last token too, every program would wait for one line of L2.
    row, source, depth = tl.minimum(column, size - 1), tl.minimum(token, tokens - 1), tl.arange(0, DEPTH)
    of_x, of_weight = source[:, None].to(tl.int64) * K + depth[None, :], row[None, :].to(tl.int64) * K + depth[:, None]
    sums, up_sums = tl.zeros((TOKENS, ROWS), tl.int32), tl.zeros((TOKENS, ROWS), tl.int32)
    wait_for_inputs(OVERLAP)
    for offset in range(0, K, DEPTH):
        inputs = tl.load(x + of_x + offset, (token < tokens)[:, None], 0)
        sums = tl.dot(inputs, tl.load(weight + of_weight + offset), sums, out_dtype=tl.int32)
        if ACTIVATION is not None:
            up_sums = tl.dot(inputs, tl.load(weights[1] + of_weight + offset), up_sums, out_dtype=tl.int32)
    by_token = tl.load(x_scales + source)
    result = _scaled(sums, by_token, scale, bias, row)
    if ACTIVATION is not None:
        up = _scaled(up_sums, by_token, scales[1], biases[1] if len(biases) else None, row)
        result = activate(result, ACTIVATION) * up
    width: tl.constexpr = N0 + N1 + N2 if ACTIVATION is None else N0
    # Every matrix has a multiple of 8 rows.
    places = token[:, None].to(tl.int64) * width + (start // 8 * 8 + column)[None, :]
    is_inside = (token < tokens)[:, None] & (column < size // 8 * 8)[None, :]
    if residual is not None:
        result += tl.load(residual + places, is_inside).to(tl.float32)
    tl.store(out + places, result, is_inside)
