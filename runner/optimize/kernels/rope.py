"""Rotary embedding between one merged QKV matrix and separate queries, keys and values, in either direction."""

import triton
import triton.language as tl

from runner.optimize.kernels.launch import update_amax


@triton.jit
def turned(
    low: tl.tensor,
    high: tl.tensor,
    cos_low: tl.tensor,
    cos_high: tl.tensor,
    sin_low: tl.tensor,
    sin_high: tl.tensor,
    BACKWARD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if BACKWARD:
        low, high = low * cos_low + high * sin_high, high * cos_high - low * sin_low
    else:
        low, high = low * cos_low - high * sin_low, high * cos_high + low * sin_high
    return low, high


@triton.jit
def _move_heads(
    merged: tl.tensor,
    separate: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    largest: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tensor:
    source = separate if BACKWARD else merged
    target = merged if BACKWARD else separate
    # At full size, so that the angles are loaded in the layout of the heads and need no shuffle.
    lane = tl.broadcast_to(tl.arange(0, HALF_BLOCK)[None, :], (HEAD_BLOCK, HALF_BLOCK))
    for first_head in range(0, HEADS, HEAD_BLOCK):
        head = first_head + tl.arange(0, HEAD_BLOCK)[:, None]
        at = head * (2 * HALF) + lane
        inside = (head < HEADS) & (lane < HALF)
        low = tl.load(source + at, inside, 0.0).to(tl.float32)
        high = tl.load(source + at + HALF, inside, 0.0).to(tl.float32)
        if cos is not None:
            cos_low = tl.load(cos + lane, lane < HALF, 0.0).to(tl.float32)
            cos_high = tl.load(cos + HALF + lane, lane < HALF, 0.0).to(tl.float32)
            sin_low = tl.load(sin + lane, lane < HALF, 0.0).to(tl.float32)
            sin_high = tl.load(sin + HALF + lane, lane < HALF, 0.0).to(tl.float32)
            low, high = turned(low, high, cos_low, cos_high, sin_low, sin_high, BACKWARD)
        tl.store(target + at, low, inside)
        tl.store(target + at + HALF, high, inside)
        largest = tl.maximum(largest, tl.maximum(tl.abs(low), tl.abs(high)))
    return largest


@triton.jit
def rope_kernel(
    merged: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    amax: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """`cos` and `sin` have `positions` rows: one for each token, or one set that every sequence shares."""
    QUERIES: tl.constexpr = QUERY_HEADS * 2 * HALF
    KEYS: tl.constexpr = KEY_HEADS * 2 * HALF
    largest = tl.zeros((HEAD_BLOCK, HALF_BLOCK), tl.float32)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        row = merged + token * (QUERIES + 2 * KEYS)
        angle = tl.cast(index % positions, tl.int64) * (2 * HALF)
        largest = _move_heads(
            row, query + token * QUERIES, cos + angle, sin + angle, largest,
            QUERY_HEADS, HALF, HEAD_BLOCK, HALF_BLOCK, BACKWARD,
        )  # fmt: skip
        largest = _move_heads(
            row + QUERIES, key + token * KEYS, cos + angle, sin + angle, largest,
            KEY_HEADS, HALF, HEAD_BLOCK, HALF_BLOCK, BACKWARD,
        )  # fmt: skip
        largest = _move_heads(
            row + QUERIES + KEYS, value + token * KEYS, None, None, largest,
            KEY_HEADS, HALF, HEAD_BLOCK, HALF_BLOCK, BACKWARD,
        )  # fmt: skip
    update_amax(amax, largest)
