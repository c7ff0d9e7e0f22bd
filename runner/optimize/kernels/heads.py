"""From one matrix of queries, keys and values to the three, with an RMSNorm of each head if any, and RoPE.

A part is (tokens, heads, width). Its row is one head of one token, and is held as its two halves.
"""

import triton
import triton.language as tl

from runner.optimize.kernels.rope import turned


@triton.jit
def _halves(row_starts: tl.tensor, inside: tl.tensor, HALF: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    column = tl.arange(0, BLOCK)[None, :]
    at, inside = row_starts + column, inside & (column < HALF)
    return tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _store_halves(
    row_starts: tl.tensor, inside: tl.tensor, low: tl.tensor, high: tl.tensor, HALF: tl.constexpr
) -> None:
    column = tl.arange(0, low.shape[1])[None, :]
    tl.store(row_starts + column, low, inside & (column < HALF))
    tl.store(row_starts + HALF + column, high, inside & (column < HALF))


@triton.jit
def _part(
    merged: tl.tensor,
    part: tl.tensor,
    grad_merged: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    sizes: tl.tuple,
    START: tl.constexpr,
    HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """With `grad_merged`, `part` is a gradient and is read. With no `cos`, rows are only copied."""
    tokens, positions, eps, offset = sizes
    if weight is not None:
        gain_low, gain_high = _halves(weight, True, HALF, BLOCK)
        gain_low, gain_high = offset + gain_low, offset + gain_high
    sum_low, sum_high = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * ROWS, tokens * HEADS, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        token, inside, in_part = row // HEADS, row < tokens * HEADS, row.to(tl.int64) * (2 * HALF)
        in_merged = (token.to(tl.int64) * ALL_HEADS + START + row % HEADS) * (2 * HALF)
        if grad_merged is None or weight is not None:
            low, high = _halves(merged + in_merged, inside, HALF, BLOCK)
        if grad_merged is not None:
            grad_low, grad_high = _halves(part + in_part, inside, HALF, BLOCK)
        if cos is not None:
            cos_low, cos_high = _halves(cos + token % positions * (2 * HALF), inside, HALF, BLOCK)
            sin_low, sin_high = _halves(sin + token % positions * (2 * HALF), inside, HALF, BLOCK)
        if weight is not None:
            inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
            low, high = low * inverse, high * inverse
        if grad_merged is None:
            if weight is not None:
                low, high = low * gain_low, high * gain_high
            if cos is not None:
                low, high = turned(low, high, cos_low, cos_high, sin_low, sin_high, False)
            _store_halves(part + in_part, inside, low, high, HALF)
        else:
            if cos is not None:
                grad_low, grad_high = turned(grad_low, grad_high, cos_low, cos_high, sin_low, sin_high, True)
            if weight is not None:
                sum_low, sum_high = sum_low + grad_low * low, sum_high + grad_high * high
                grad_low, grad_high = grad_low * gain_low, grad_high * gain_high
                along = tl.sum(grad_low * low + grad_high * high, 1)[:, None] / (2 * HALF)
                grad_low, grad_high = (grad_low - low * along) * inverse, (grad_high - high * along) * inverse
            _store_halves(grad_merged + in_merged, inside, grad_low, grad_high, HALF)
    if grad_merged is not None and weight is not None:
        share = sums + (2 * tl.program_id(0) + (START > 0)) * (2 * HALF)
        _store_halves(share, True, tl.sum(sum_low, 0)[None, :], tl.sum(sum_high, 0)[None, :], HALF)


@triton.jit
def split_heads_kernel(
    merged: tl.tensor,
    grad_merged: tl.tensor,
    sums: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    sizes: tl.tuple,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Backward if `grad_merged` is given. Each program then leaves its share of both weights' gradients in `sums`."""
    ALL: tl.constexpr = HEADS + 2 * KEY_HEADS
    _part(merged, query, grad_merged, query_weight, sums, cos, sin, sizes, 0, HEADS, ALL, HALF, BLOCK, ROWS)
    _part(merged, key, grad_merged, key_weight, sums, cos, sin, sizes, HEADS, KEY_HEADS, ALL, HALF, BLOCK, ROWS)
    _part(
        merged, value, grad_merged, None, sums, None, None, sizes, HEADS + KEY_HEADS, KEY_HEADS, ALL, HALF, BLOCK, ROWS
    )


@triton.jit
def _pairs(
    row_starts: tl.tensor, inside: tl.tensor, HALF: tl.constexpr, BLOCK: tl.constexpr, NEIGHBOURS: tl.constexpr
) -> tl.tuple:
    if NEIGHBOURS:
        column = tl.arange(0, 2 * BLOCK)[None, :]
        rows = tl.load(row_starts + column, inside & (column < 2 * HALF), 0.0).to(tl.float32)
        return tl.split(rows.reshape(rows.shape[0], BLOCK, 2))
    else:  # noqa: RET505
        return _halves(row_starts, inside, HALF, BLOCK)


@triton.jit(do_not_specialize=["tokens", "positions"])
def rotate_in_place_kernel(
    packed: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    FIRST_QUERY: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """RoPE of the first 2 * HALF columns of each query and key. It touches nothing else."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // (HEADS + KEY_HEADS), row % (HEADS + KEY_HEADS)
    head = tl.where(head < HEADS, FIRST_QUERY + head * STEP, FIRST_KEY + (head - HEADS) * STEP)
    starts, inside = packed + (token.to(tl.int64) * (HEADS + 2 * KEY_HEADS) + head) * WIDTH, token < tokens
    angles = (token % positions).to(tl.int64) * (2 * HALF)
    cos_low, cos_high = _pairs(cos + angles, inside, HALF, BLOCK, NEIGHBOURS)
    sin_low, sin_high = _pairs(sin + angles, inside, HALF, BLOCK, NEIGHBOURS)
    low, high = _pairs(starts, inside, HALF, BLOCK, NEIGHBOURS)
    low, high = turned(low, high, cos_low, cos_high, sin_low, sin_high, BACKWARD)
    # Triton may give an element to several threads. Each must have read it before any writes it.
    tl.debug_barrier()
    if NEIGHBOURS:
        column = tl.arange(0, 2 * BLOCK)[None, :]
        tl.store(starts + column, tl.join(low, high).reshape(ROWS, 2 * BLOCK), inside & (column < 2 * HALF))
    else:
        _store_halves(starts, inside, low, high, HALF)
