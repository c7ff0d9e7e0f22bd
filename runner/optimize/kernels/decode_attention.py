"""Attention over a static cache of [batch, key heads, slots, head width], with the heads' norms and RoPE folded in.

Position p lies in slot p % slots, so a sliding window's cache is a ring.
`qkv` has a row for each token: its queries, keys and values.
"""

import triton
import triton.language as tl

from runner.optimize.kernels.activations import LOG2_E
from runner.optimize.kernels.overlap import near_the_end, prefetch, wait_for_inputs

# For the maximum of no scores: finite, so that the difference of two is no NaN.
NO_SCORE = tl.constexpr(-1e30)
LEAST_DOT = tl.constexpr(16)


@triton.jit
def _rotation(
    cos: tl.tensor, sin: tl.tensor, gain: tl.tensor, position: tl.tensor,
    GAIN_OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The factors of each element of a head and of its partner in the other half, the norm's weights included."""
    lane = tl.arange(0, BLOCK)[None, :]
    own = tl.load(cos + position * WIDTH + lane, lane < WIDTH, 0.0).to(tl.float32)
    other = tl.load(sin + position * WIDTH + lane, lane < WIDTH, 0.0).to(tl.float32)
    if gain is not None:
        own *= tl.load(gain + lane, lane < WIDTH, 0.0).to(tl.float32) + GAIN_OFFSET
        other *= tl.load(gain + (lane + WIDTH // 2) % WIDTH).to(tl.float32) + GAIN_OFFSET
    return own, tl.where(lane < WIDTH // 2, -other, other)


@triton.jit
def _load_heads(heads: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Each element, and its partner in the other half."""
    lane = tl.arange(0, BLOCK)[None, :]
    return tl.load(heads + lane, inside, 0.0), tl.load(heads + (lane + WIDTH // 2) % WIDTH, inside, 0.0)


@triton.jit
def _rotated(heads: tl.tuple, rotation: tl.tuple, eps: tl.tensor, NORM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    wide = heads[0].to(tl.float32)
    result = wide * rotation[0] + heads[1].to(tl.float32) * rotation[1]
    if NORM:
        result *= tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / WIDTH + eps)
    return result.to(heads[0].dtype)


@triton.jit(do_not_specialize=["slots"])
def attend_kernel(
    qkv: tl.tensor, out: tl.tensor, log_sums: tl.tensor, keys: tl.tensor, values: tl.tensor, lengths: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, query_gain: tl.tensor, key_gain: tl.tensor,
    eps: tl.tensor, scale: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GAIN_OFFSET: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One token a sequence. A program takes the queries of one key head, and one of `SPLITS` parts of the context.

    The last program takes the new token and writes it to the cache. If there are several parts, that is one more
    program, and each leaves `log_sums` for the join.
    """
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    PARTS: tl.constexpr = SPLITS + 1 if SPLITS > 1 else 1
    sequence, key_head, split = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS, tl.program_id(1)
    position = tl.load(lengths + sequence).to(tl.int32)
    filled, slot = tl.minimum(position, slots), position % slots
    share = tl.cdiv(filled, SPLITS * 8) * 8
    first = split * share
    end = tl.minimum(first + share, filled)
    keys += tl.program_id(0).to(tl.int64) * slots * WIDTH
    values += tl.program_id(0).to(tl.int64) * slots * WIDTH
    if AHEAD:
        size = tl.minimum((end - first) * (WIDTH * keys.dtype.element_ty.primitive_bitwidth // 8), AHEAD)
        prefetch(tl.where(tl.arange(0, 2) == 0, keys, values) + first * WIDTH, size, 2)
    query_rotation = _rotation(cos, sin, query_gain, position, GAIN_OFFSET, WIDTH, BLOCK)
    key_rotation = _rotation(cos, sin, key_gain, position, GAIN_OFFSET, WIDTH, BLOCK)
    wait_for_inputs(OVERLAP)

    member, lane = tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
    head, in_head = key_head * GROUP + member, lane < WIDTH
    inside = (member < GROUP) & in_head
    token = qkv + sequence * (HEADS + 2 * KEY_HEADS) * WIDTH
    NORM: tl.constexpr = query_gain is not None
    query = _rotated(_load_heads(token + head * WIDTH, inside, WIDTH, BLOCK), query_rotation, eps, NORM, WIDTH)

    scale *= LOG2_E
    largest, total = tl.full((QUERIES,), NO_SCORE, tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, BLOCK), tl.float32)
    if split == PARTS - 1:
        value = tl.load(token + (HEADS + KEY_HEADS + key_head) * WIDTH + lane, in_head, 0.0)
        unrotated = _load_heads(token + (HEADS + key_head) * WIDTH, in_head, WIDTH, BLOCK)
        key = _rotated(unrotated, key_rotation, eps, NORM, WIDTH)
        tl.store(keys + slot * WIDTH + lane, key, in_head)
        tl.store(values + slot * WIDTH + lane, value, in_head)
        copies = tl.trans(tl.broadcast_to(key, (LEAST_DOT, BLOCK)))
        largest = tl.max(tl.dot(query, copies, input_precision="ieee"), 1) * scale
        total += 1.0
        mixed += value.to(tl.float32)
    for start in range(first, end, KEYS):
        index = start + tl.arange(0, KEYS)
        seen = (index < end) & (index != slot)
        at, wanted = index[:, None] * WIDTH + lane, seen[:, None] & in_head
        some_keys = tl.load(keys + at, wanted, 0.0, eviction_policy="evict_first")
        some_values = tl.load(values + at, wanted, 0.0, eviction_policy="evict_first")
        scores = tl.dot(query, tl.trans(some_keys), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, -float("inf"))
        now_largest = tl.maximum(largest, tl.max(scores, 1))
        shares, shrink = tl.exp2(scores - now_largest[:, None]), tl.exp2(largest - now_largest)
        total = total * shrink + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(query.dtype), some_values, mixed * shrink[:, None], input_precision="ieee")
        largest = now_largest
    near_the_end(OVERLAP)

    total = tl.maximum(total, 1.0)[:, None]  # which changes only a part with no keys
    part = (sequence * HEADS + head) * PARTS + split
    tl.store(out + part * WIDTH + lane, mixed / total, inside)
    if SPLITS > 1:
        tl.store(log_sums + part, largest[:, None] + tl.log2(total), member < GROUP)


@triton.jit
def join_kernel(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One head's result from those of the parts of its context."""
    wait_for_inputs(OVERLAP)
    part, lane = tl.program_id(0) * (SPLITS + 1) + tl.arange(0, 2 * SPLITS), tl.arange(0, BLOCK)
    exists = tl.arange(0, 2 * SPLITS) <= SPLITS
    logs = tl.load(log_sums + part, exists, NO_SCORE)
    results = tl.load(parts + part[:, None] * WIDTH + lane[None, :], exists[:, None] & (lane[None, :] < WIDTH), 0.0)
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(out + tl.program_id(0) * WIDTH + lane, tl.sum(results * shares[:, None], 0) / tl.sum(shares), lane < WIDTH)


@triton.jit(do_not_specialize=["width", "slots"])
def fill_cache_kernel(
    qkv: tl.tensor, queries: tl.tensor, new_keys: tl.tensor, keys: tl.tensor, values: tl.tensor, lengths: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, query_gain: tl.tensor, key_gain: tl.tensor,
    eps: tl.tensor, width: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GAIN_OFFSET: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One token of prompts that are padded on the right to `width`: its rotated heads, and its place in the cache."""
    token = tl.program_id(0).to(tl.int64)
    sequence, position = token // width, token % width
    length = tl.load(lengths + sequence)
    stays = (position < length) & (position >= length - slots)
    qkv += token * (HEADS + 2 * KEY_HEADS) * WIDTH
    lane = tl.arange(0, BLOCK)[None, :]
    NORM: tl.constexpr = query_gain is not None
    rotation = _rotation(cos, sin, query_gain, position, GAIN_OFFSET, WIDTH, BLOCK)
    for first in range(0, HEADS, HEAD_BLOCK):
        head = first + tl.arange(0, HEAD_BLOCK)[:, None]
        inside = (head < HEADS) & (lane < WIDTH)
        query = _rotated(_load_heads(qkv + head * WIDTH, inside, WIDTH, BLOCK), rotation, eps, NORM, WIDTH)
        tl.store(queries + (token * HEADS + head) * WIDTH + lane, query, inside)
    rotation = _rotation(cos, sin, key_gain, position, GAIN_OFFSET, WIDTH, BLOCK)
    for first in range(0, KEY_HEADS, HEAD_BLOCK):
        head = first + tl.arange(0, HEAD_BLOCK)[:, None]
        inside = (head < KEY_HEADS) & (lane < WIDTH)
        value = tl.load(qkv + (HEADS + KEY_HEADS + head) * WIDTH + lane, inside)
        key = _rotated(_load_heads(qkv + (HEADS + head) * WIDTH, inside, WIDTH, BLOCK), rotation, eps, NORM, WIDTH)
        tl.store(new_keys + (token * KEY_HEADS + head) * WIDTH + lane, key, inside)
        at = ((sequence * KEY_HEADS + head) * slots + position % slots) * WIDTH + lane
        tl.store(keys + at, key, inside & stays)
        tl.store(values + at, value, inside & stays)
