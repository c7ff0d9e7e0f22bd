"""The finishing warps of a Hopper matmul: they take each half of a tile, and fetch what their job needs beside it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from runner.optimize.kernels.hopper_stores import (
    PART,
    STRIP_ROWS,
    load_by_column,
    load_by_row,
    load_pieces,
    store_activated,
    store_exponentials,
    store_gated,
    store_grads,
    store_plain,
    store_sloped,
)
from runner.optimize.kernels.hopper_tiles import (
    ACTIVATED,
    EXPONENTIALS,
    GATED,
    GATED_GRADS,
    HALF_ROWS,
    PLAIN,
    PLAIN_GRADS,
    SLOPED,
    STEP_ROWS,
    STEPS_AHEAD,
    TILE_COLUMNS,
    TILE_ROWS,
    corner_of,
)


@gluon.jit
def _strips(tile: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tuple:
    strips: gl.tuple = ()
    ROWS: gl.constexpr = tile.shape[0]
    for strip in gl.static_range(0, ROWS, STRIP_ROWS):
        lines = tile.slice(strip, STRIP_ROWS)
        strips += ((lines.slice(0, PART, 1).load(LAYOUT), lines.slice(PART, PART, 1).load(LAYOUT)),)
    return strips


@gluon.jit
def _fetch_kept(kept: gl.tuple, slot: gl.tensor, top: gl.tensor, across: gl.tensor, more: gl.tensor) -> None:
    matrices, slots, loaded = kept
    mbarrier.expect(loaded.index(slot), 2 * matrices[0].block_type.nbytes, more)
    for each in gl.static_range(2):
        place = slots.index(2 * slot + each)
        tma.async_copy_global_to_shared(matrices[each], [top, across * TILE_COLUMNS], loaded.index(slot), place, more)


@gluon.jit
def _take_kept(
    kept: gl.tuple, count: gl.tensor, corner: gl.tuple, after: gl.tuple, more: gl.tensor, LAYOUT: gl.constexpr
) -> gl.tuple:
    """The strips of hidden and of gate for step number `count`. A later step takes their slot."""
    _, slots, loaded = kept
    slot, ahead = count % STEPS_AHEAD, count * STEP_ROWS % TILE_ROWS + STEPS_AHEAD * STEP_ROWS
    mbarrier.wait(loaded.index(slot), count // STEPS_AHEAD & 1)
    hidden, gates = _strips(slots.index(2 * slot), LAYOUT), _strips(slots.index(2 * slot + 1), LAYOUT)
    is_here = ahead < TILE_ROWS
    top, across = gl.where(is_here, corner[0], after[0] - TILE_ROWS), gl.where(is_here, corner[1], after[1])
    _fetch_kept(kept, slot, top + ahead, across, is_here | more)
    return hidden, gates


@gluon.jit
def finish(
    handover: gl.tuple,
    kept: gl.tuple,
    extent: gl.tuple,
    tensors: gl.tuple,
    width: gl.tensor,
    JOB: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    result, filled, free = handover
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    STEP: gl.constexpr = STEP_ROWS // STRIP_ROWS
    IS_PLAIN: gl.constexpr = JOB == PLAIN or JOB >= PLAIN_GRADS
    turn, count, tiles = 0, 0, extent[0] * extent[1]
    if JOB == GATED_GRADS:
        first = corner_of(gl.program_id(0), extent, JOB)
        for slot in gl.static_range(STEPS_AHEAD):
            _fetch_kept(kept, slot, first[0] + slot * STEP_ROWS, first[1], gl.program_id(0) < tiles)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        corner, after = corner_of(tile, extent, JOB), corner_of(tile + gl.num_programs(0), extent, JOB)
        top, across, rows = corner[:3]
        column = (
            across * (PART if JOB == GATED else TILE_COLUMNS) + gl.arange(0, PART, gl.SliceLayout(0, LAYOUT))[None, :]
        )
        biases, column_draws = (), ()
        if JOB == EXPONENTIALS:
            biases = load_by_column(tensors[6], column, width, -float("inf"))
        elif JOB == ACTIVATED or (IS_PLAIN and len(tensors) > 2):
            biases = load_by_column(tensors[2], column, width)
        if JOB == ACTIVATED and len(tensors) > 3:
            column_draws = load_by_column(tensors[4], column, width)
        totals = (gl.zeros((STRIP_ROWS, PART), gl.float32, LAYOUT), gl.zeros((STRIP_ROWS, PART), gl.float32, LAYOUT))
        for half in range(2):
            row = top + half * HALF_ROWS + gl.arange(0, STRIP_ROWS, gl.SliceLayout(1, LAYOUT))
            early: gl.tuple = ()
            if JOB == SLOPED or (IS_PLAIN and len(tensors) > 1):
                early = load_pieces(tensors[1], row, column, rows, width)
            elif JOB == EXPONENTIALS:
                early, shifts = load_by_row(tensors[1], row, rows), load_by_row(tensors[2], row, rows)
            elif len(column_draws):
                early = load_by_row(tensors[3], row, rows)
            mbarrier.wait(filled.index(half), turn)
            strips = _strips(result, LAYOUT)
            mbarrier.arrive(free.index(1 - half))
            if JOB == GATED:
                store_gated(strips, tensors, row, column, rows, width, ACTIVATION)
            elif JOB == EXPONENTIALS:
                store_exponentials(strips, early, shifts, biases, tensors, row, column, rows, width, across)
            elif JOB == SLOPED:
                totals = store_sloped(strips, early, totals, tensors[0], row, column, rows, width)
            elif JOB == ACTIVATED and ACTIVATION == "gelu" and len(early) == 0:
                # Unrolled, its long code is slower.
                for step in range(0, HALF_ROWS, 2 * STEP_ROWS):
                    now, strips = strips[: 2 * STEP], strips[2 * STEP :] + strips[2 * STEP :]
                    store_activated(now, biases, (), (), tensors, row + step, column, rows, width, ACTIVATION)
            elif JOB == ACTIVATED:
                store_activated(strips, biases, early, column_draws, tensors, row, column, rows, width, ACTIVATION)
            elif JOB == GATED_GRADS:
                for step in range(0, HALF_ROWS, STEP_ROWS):
                    hidden, gates = _take_kept(kept, count, corner, after, tile + gl.num_programs(0) < tiles, LAYOUT)
                    store_grads(strips[:STEP], hidden, gates, tensors[2], row + step, column, rows, width, ACTIVATION)
                    # Registers cannot be indexed, so the next strips move to the front.
                    strips, count = strips[STEP:] + strips[-STEP:], count + 1
            else:
                store_plain(strips, early, biases, tensors[0], row, column, rows, width)
        if JOB == SLOPED and len(tensors) > 2:
            # A strip of partial sums for each tile. To sum across warps here would take longer than all the rest.
            line = top // TILE_ROWS * STRIP_ROWS + gl.arange(0, STRIP_ROWS, gl.SliceLayout(1, LAYOUT))
            store_plain((totals,), (), (), tensors[2], line, column, extent[0] * STRIP_ROWS, width)
        turn ^= 1
