"""Matmuls for NVIDIA's Hopper that apply an activation, its gradient or exp before the result leaves the chip.

Written in Gluon, the dialect of Triton with explicit warp roles. Two warpgroups each multiply half of a tile and hand
it over in shared memory; a third does the elementwise work and the stores while they go on to the next tile.
In plain Triton the tensor cores would wait for that work.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from runner.optimize.kernels.hopper_stores import (
    AHEAD,
    PART,
    PIECES,
    STRIP_ROWS,
    load_by_column,
    load_draws,
    load_pieces,
    store_activated,
    store_exponentials,
    store_gated,
    store_grads,
    store_plain,
    store_sloped,
)

TILE_ROWS = gl.constexpr(128)
HALF_ROWS = gl.constexpr(64)
TILE_COLUMNS = gl.constexpr(256)
# Operands arrive in slices of this many bytes a row. Four stages of them and the handover fill shared memory.
SLICE_BYTES = gl.constexpr(128)
STAGES = gl.constexpr(4)
# The jobs. A tile of GATED is half x @ weight.T and half x @ second.T. Up to PLAIN it is x @ weight.T, then x @ weight.
GATED, EXPONENTIALS, ACTIVATED, PLAIN, GATED_GRADS, SLOPED, PLAIN_GRADS = map(gl.constexpr, range(7))


@gluon.jit
def _corner(tile: gl.tensor, extent: gl.tuple) -> gl.tuple:
    """A tile's first row, its number across, the end of its rows, and the first row of its group's weight.

    Tiles go down a band of rows first, so that those in flight share their operands in the cache.
    """
    down, across, _, band, rows, groups, _ = extent
    first = tile // (band * across) * band
    height = gl.maximum(gl.minimum(down - first, band), 1)
    within = tile % (band * across)
    line = first + within % height
    if len(groups):
        entry = groups[0] + 3 * line
        corner = (gl.load(entry), within // height, gl.load(entry + 1), gl.load(entry + 2) * groups[2])
    else:
        corner = (line * TILE_ROWS, within // height, rows, gl.to_tensor(0))
    return corner


@gluon.jit
def _copy(
    operands: gl.tuple,
    k: gl.tensor,
    corner: gl.tuple,
    ring: gl.tuple,
    stage: gl.tensor,
    more: gl.tensor,
    JOB: gl.constexpr,
) -> None:
    x, weight, second = operands
    row, across, _, base = corner
    x_ring, weight_ring, done = ring[2], ring[3], ring[4].index(stage)
    tma.async_copy_global_to_shared(x, [row, k], done, x_ring.index(stage), more)
    if JOB == GATED:
        parts = weight_ring._reinterpret(weight.dtype, [2 * STAGES, PART, x_ring.shape[2]], weight.layout)
        tma.async_copy_global_to_shared(weight, [base + across * PART, k], done, parts.index(2 * stage), more)
        tma.async_copy_global_to_shared(second, [base + across * PART, k], done, parts.index(2 * stage + 1), more)
    elif JOB <= PLAIN:
        tma.async_copy_global_to_shared(weight, [base + across * TILE_COLUMNS, k], done, weight_ring.index(stage), more)
    else:
        tma.async_copy_global_to_shared(weight, [base + k, across * TILE_COLUMNS], done, weight_ring.index(stage), more)


@gluon.jit
def _load_next(cursor: gl.tuple, stage: gl.tensor, ring: gl.tuple, extent: gl.tuple, JOB: gl.constexpr) -> gl.tuple:
    """Start the copy of the next slice of this program's tiles, if there is one."""
    tile, k, corner = cursor
    operands, tail, x_ring, _, loaded, _ = ring
    DEPTH: gl.constexpr = x_ring.shape[2]
    more = tile < extent[0] * extent[1]
    mbarrier.expect(loaded.index(stage), (TILE_ROWS + TILE_COLUMNS) * SLICE_BYTES, more)
    if len(tail):
        in_tail = k >= extent[6]
        _copy(operands, k, corner, ring, stage, more & ~in_tail, JOB)
        _copy(tail, k - extent[6], corner, ring, stage, more & in_tail, JOB)
    else:
        _copy(operands, k, corner, ring, stage, more, JOB)
    k += DEPTH
    if more & (k >= extent[2]):
        tile += gl.num_programs(0)
        k = 0
        corner = _corner(gl.minimum(tile, extent[0] * extent[1] - 1), extent)
    return tile, k, corner


@gluon.jit
def _release(
    cursor: gl.tuple, count: gl.tensor, ring: gl.tuple, extent: gl.tuple, HALF: gl.constexpr, JOB: gl.constexpr
) -> gl.tuple:
    """This half is done with slice number `count`. The second half refills its stage once the first is done too."""
    consumed = ring[5]
    stage = count % STAGES
    if HALF == 0:
        mbarrier.arrive(consumed.index(stage))
    else:
        mbarrier.wait(consumed.index(stage), count // STAGES & 1)
        cursor = _load_next(cursor, stage, ring, extent, JOB)
    return cursor


@gluon.jit
def _multiply(
    ring: gl.tuple, handover: gl.tuple, extent: gl.tuple, scales: gl.tuple, HALF: gl.constexpr, JOB: gl.constexpr
) -> None:
    x_ring, weight_ring, loaded = ring[2:5]
    result, filled, free = handover
    DEPTH: gl.constexpr = x_ring.shape[2]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE_COLUMNS, DEPTH // 4])
    x_halves = x_ring._reinterpret(x_ring.dtype, [2 * STAGES, HALF_ROWS, DEPTH], x_ring.layout)
    cursor = (gl.program_id(0), gl.to_tensor(0), _corner(gl.program_id(0), extent))
    if HALF == 1:
        for first in range(STAGES):
            cursor = _load_next(cursor, first, ring, extent, JOB)
    scale = gl.load(scales[0]) * gl.load(scales[1]) if len(scales) else 1.0
    count = 0
    # The halves take turns with one buffer, and the first half finds it free.
    turn = 1 - HALF
    total = gl.zeros((HALF_ROWS, TILE_COLUMNS), gl.float32, LAYOUT)
    for _ in range(gl.program_id(0), extent[0] * extent[1], gl.num_programs(0)):
        for k in range(0, extent[2], DEPTH):
            stage = count % STAGES
            mbarrier.wait(loaded.index(stage), count // STAGES & 1)
            right = weight_ring.index(stage) if JOB > PLAIN else weight_ring.index(stage).permute((1, 0))
            pending = warpgroup_mma(x_halves.index(2 * stage + HALF), right, total, use_acc=k > 0, is_async=True)
            total = warpgroup_mma_wait(1, deps=(pending,))
            if k > 0:
                cursor = _release(cursor, count - 1, ring, extent, HALF, JOB)
            count += 1
        total = warpgroup_mma_wait(0, deps=(total,))
        cursor = _release(cursor, count - 1, ring, extent, HALF, JOB)
        mbarrier.wait(free.index(HALF), turn)
        result.store((total * scale if len(scales) else total).to(result.dtype))
        mbarrier.arrive(filled.index(HALF))
        turn ^= 1


@gluon.jit
def _finish(
    handover: gl.tuple,
    extent: gl.tuple,
    tensors: gl.tuple,
    width: gl.tensor,
    JOB: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    result, filled, free = handover
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    turn = 0
    for tile in range(gl.program_id(0), extent[0] * extent[1], gl.num_programs(0)):
        top, across, rows, _ = _corner(tile, extent)
        column = (
            across * (PART if JOB == GATED else TILE_COLUMNS) + gl.arange(0, PART, gl.SliceLayout(0, LAYOUT))[None, :]
        )
        biases = load_by_column(tensors[2], column, width) if JOB == ACTIVATED else ()
        totals = (gl.zeros((STRIP_ROWS, PART), gl.float32, LAYOUT), gl.zeros((STRIP_ROWS, PART), gl.float32, LAYOUT))
        for half in range(2):
            row = top + half * HALF_ROWS + gl.arange(0, STRIP_ROWS, gl.SliceLayout(1, LAYOUT))
            early: gl.tuple = ()
            if JOB == GATED_GRADS:
                early = load_pieces(tensors[:2], row, column, rows, width, 0, AHEAD, None)
            elif JOB == SLOPED:
                early = load_pieces(tensors[1:2], row, column, rows, width, 0, PIECES, 0.0)
            elif JOB == ACTIVATED and len(tensors) > 3:
                early = load_draws(tensors, row, column, rows, width)
            mbarrier.wait(filled.index(half), turn)
            strips: gl.tuple = ()
            for strip in gl.static_range(0, HALF_ROWS, STRIP_ROWS):
                lines = result.slice(strip, STRIP_ROWS)
                strips += ((lines.slice(0, PART, 1).load(LAYOUT), lines.slice(PART, PART, 1).load(LAYOUT)),)
            mbarrier.arrive(free.index(1 - half))
            if JOB == GATED:
                store_gated(strips, tensors, row, column, rows, width, ACTIVATION)
            elif JOB == EXPONENTIALS:
                store_exponentials(strips, tensors, row, column, rows, width, across)
            elif JOB == GATED_GRADS:
                store_grads(strips, early, tensors, row, column, rows, width, ACTIVATION)
            elif JOB == ACTIVATED:
                store_activated(strips, biases, early, tensors, row, column, rows, width, ACTIVATION)
            elif JOB == SLOPED:
                totals = store_sloped(strips, early, totals, tensors[0], row, column, rows, width)
            else:
                store_plain(strips, tensors, row, column, rows, width)
        if JOB == SLOPED and len(tensors) > 2:
            # A strip of partial sums for each tile. To sum across warps here would take longer than all the rest.
            line = top // TILE_ROWS * STRIP_ROWS + gl.arange(0, STRIP_ROWS, gl.SliceLayout(1, LAYOUT))
            store_plain((totals,), tensors[2:], line, column, extent[0] * STRIP_ROWS, width)
        turn ^= 1


@gluon.jit
def _barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=1)
    return barriers


@gluon.jit(do_not_specialize=["rows", "depth", "band"])
def matmul_and_finish_kernel(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    second: tma.tensor_descriptor,
    tail_x: tma.tensor_descriptor,
    tail_weight: tma.tensor_descriptor,
    tail_second: tma.tensor_descriptor,
    groups: gl.tuple,
    tensors: gl.tuple,
    x_scale: gl.tensor,
    weight_scale: gl.tensor,
    wanted: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    depth: gl.tensor,
    band: gl.tensor,
    JOB: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    """Float8 operands come with scales. `wanted` may point to a flag, without which nothing is done.

    A tail is a second product that is added to the first. `groups`, if not empty, holds a table of
    each row of tiles (first row, end, group), a pointer to their number, and the rows of one group's weight.
    """
    if wanted is not None:  # noqa: SIM102
        if not gl.load(wanted):
            return
    DEPTH: gl.constexpr = x.block_type.shape[1]
    RIGHT: gl.constexpr = [STAGES, DEPTH, TILE_COLUMNS] if JOB > PLAIN else [STAGES, TILE_COLUMNS, DEPTH]
    x_ring = gl.allocate_shared_memory(x.dtype, [STAGES, TILE_ROWS, DEPTH], x.layout)
    weight_ring = gl.allocate_shared_memory(x.dtype, RIGHT, weight.layout)
    result = gl.allocate_shared_memory(gl.bfloat16, [HALF_ROWS, TILE_COLUMNS], gl.NVMMASharedLayout(128, 16))
    tail = () if tail_x is None else (tail_x, tail_weight, tail_second)
    ring = ((x, weight, second), tail, x_ring, weight_ring, _barriers(STAGES), _barriers(STAGES))
    handover = (result, _barriers(2), _barriers(2))
    scales = () if x_scale is None else (x_scale, weight_scale)
    fence_async_shared()
    down = gl.load(groups[1]) if len(groups) else gl.cdiv(rows, TILE_ROWS)
    across = gl.cdiv(width, PART if JOB == GATED else TILE_COLUMNS)
    tail_start = gl.cdiv(depth, DEPTH) * DEPTH
    extent = (down, across, tail_start + tail_x.shape[1] if len(tail) else depth, band, rows, groups, tail_start)
    gl.warp_specialize(
        [
            (_finish, (handover, extent, tensors, width, JOB, ACTIVATION)),
            (_multiply, (ring, handover, extent, scales, gl.constexpr(0), JOB)),
            (_multiply, (ring, handover, extent, scales, gl.constexpr(1), JOB)),
        ],
        [4, 4],
        [168, 168],
    )
