"""Routing for a mixture of experts. A slot is one choice of a token, and a row its place when sorted by expert."""

import triton
import triton.language as tl


@triton.jit
def route_kernel(
    choices: tl.tensor,
    row_of_slot: tl.tensor,
    token_of_row: tl.tensor,
    ends: tl.tensor,
    slots: tl.tensor,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A stable sort, with a program for each expert. A slot that names no expert is left as it is."""
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, slots, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        chosen = tl.load(choices + slot, slot < slots, -1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, slots, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        is_mine = tl.load(choices + slot, slot < slots, -1) == expert
        row = end + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(row_of_slot + slot, row, is_mine)
        tl.store(token_of_row + row, slot // CHOICES, is_mine)
        end += tl.sum(is_mine.to(tl.int32))
    tl.store(ends + expert, end)


@triton.jit
def tile_table_kernel(
    ends: tl.tensor, table: tl.tensor, count: tl.tensor, experts: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The groups of hopper_tiles.py, with a program for each expert."""
    expert, every = tl.program_id(0), tl.arange(0, BLOCK)
    starts = tl.load(ends + every - 1, (every > 0) & (every <= expert), 0)
    entry = tl.sum(tl.where(every < expert, tl.cdiv(tl.load(ends + every, every < expert, 0) - starts, ROWS), 0))
    end = tl.load(ends + expert)
    for top in range(tl.max(starts), end, ROWS):
        tl.store(table + 3 * entry, top)
        tl.store(table + 3 * entry + 1, end)
        tl.store(table + 3 * entry + 2, expert)
        entry += 1
    if expert == experts - 1:
        tl.store(count, entry)


@triton.jit
def combine_kernel(
    rows: tl.tensor,
    row_of_slot: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each token's sum of its rows, weighted if there are weights."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        row = tl.load(row_of_slot + token * CHOICES + choice).to(tl.int64)
        values = tl.load(rows + row * WIDTH + column, (column < WIDTH) & (row >= 0), 0.0).to(tl.float32)
        total += values if weights is None else values * tl.load(weights + token * CHOICES + choice).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


@triton.jit
def combine_backward_kernel(
    grad_out: tl.tensor,
    rows: tl.tensor,
    row_of_slot: tl.tensor,
    weights: tl.tensor,
    grad_rows: tl.tensor,
    grad_weights: tl.tensor,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(row_of_slot + slot).to(tl.int64)
    inside = (column < WIDTH) & (row >= 0)
    grad = tl.load(grad_out + slot // CHOICES * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(grad_weights + slot, tl.sum(grad * tl.load(rows + row * WIDTH + column, inside, 0.0).to(tl.float32)))
    tl.store(grad_rows + row * WIDTH + column, grad * tl.load(weights + slot).to(tl.float32), inside)
