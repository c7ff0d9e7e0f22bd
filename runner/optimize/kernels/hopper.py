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

from runner.optimize.kernels.hopper_finish import finish
from runner.optimize.kernels.hopper_stores import PART
from runner.optimize.kernels.hopper_tiles import (
    GATED,
    GATED_GRADS,
    HALF_ROWS,
    MOST_STAGES,
    PLAIN_GRADS,
    SLICE_BYTES,
    STEP_ROWS,
    STEPS_AHEAD,
    TILE_COLUMNS,
    TILE_ROWS,
    WEIGHT_GRADS,
    corner_of,
)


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
    row, across, _, base, _ = corner
    x_ring, weight_ring, done = ring[2], ring[3], ring[4].index(stage)
    tma.async_copy_global_to_shared(x, [row, k], done, x_ring.index(stage), more)
    if JOB == GATED:
        parts = weight_ring._reinterpret(weight.dtype, [2 * x_ring.shape[0], PART, x_ring.shape[2]], weight.layout)
        tma.async_copy_global_to_shared(weight, [base + across * PART, k], done, parts.index(2 * stage), more)
        tma.async_copy_global_to_shared(second, [base + across * PART, k], done, parts.index(2 * stage + 1), more)
    elif weight_ring.shape[1] == TILE_COLUMNS:
        tma.async_copy_global_to_shared(weight, [base + across * TILE_COLUMNS, k], done, weight_ring.index(stage), more)
    elif JOB == PLAIN_GRADS and k >= weight.shape[0]:
        below = k - weight.shape[0]
        tma.async_copy_global_to_shared(second, [below, across * TILE_COLUMNS], done, weight_ring.index(stage), more)
    else:
        tma.async_copy_global_to_shared(weight, [base + k, across * TILE_COLUMNS], done, weight_ring.index(stage), more)


@gluon.jit
def _copy_of_group(
    k: gl.tensor, corner: gl.tuple, rows: gl.tensor, ring: gl.tuple, stage: gl.tensor, more: gl.tensor
) -> None:
    """The last slice ends with the group. What the first has too much lies at negative rows, which TMA reads as 0."""
    x, weight = ring[0][:2]
    x_ring, weight_ring, loaded = ring[2:5]
    top, across, end, start, depth = corner
    DEPTH: gl.constexpr = x_ring.shape[2]
    k += depth - gl.cdiv(gl.maximum(depth, 1), DEPTH) * DEPTH
    left = x_ring.index(stage)._reinterpret(x.dtype, [1, DEPTH, TILE_ROWS], x.layout)
    right = weight_ring.index(stage)._reinterpret(x.dtype, [1, DEPTH, TILE_COLUMNS], weight.layout)
    tma.async_copy_global_to_shared(x, [start, k, top + rows - end], loaded.index(stage), left, more)
    tma.async_copy_global_to_shared(weight, [start, k, across * TILE_COLUMNS], loaded.index(stage), right, more)


@gluon.jit
def _load_next(cursor: gl.tuple, stage: gl.tensor, ring: gl.tuple, extent: gl.tuple, JOB: gl.constexpr) -> gl.tuple:
    """Start the copy of the next slice of this program's tiles, if there is one."""
    tile, k, corner = cursor
    operands, tail, x_ring, _, loaded, _ = ring
    DEPTH: gl.constexpr = x_ring.shape[2]
    more = tile < extent[0] * extent[1]
    mbarrier.expect(loaded.index(stage), (TILE_ROWS + TILE_COLUMNS) * SLICE_BYTES, more)
    if JOB == WEIGHT_GRADS:
        _copy_of_group(k, corner, extent[4], ring, stage, more)
    elif len(tail):
        in_tail = k >= extent[6]
        _copy(operands, k, corner, ring, stage, more & ~in_tail, JOB)
        _copy(tail, k - extent[6], corner, ring, stage, more & in_tail, JOB)
    else:
        _copy(operands, k, corner, ring, stage, more, JOB)
    k += DEPTH
    if more & (k >= corner[4]):
        tile += gl.num_programs(0)
        k = 0
        corner = corner_of(tile, extent, JOB)
    return tile, k, corner


@gluon.jit
def _release(
    cursor: gl.tuple, count: gl.tensor, ring: gl.tuple, extent: gl.tuple, HALF: gl.constexpr, JOB: gl.constexpr
) -> gl.tuple:
    """This half is done with slice number `count`. The second half refills its stage once the first is done too."""
    consumed = ring[5]
    STAGES: gl.constexpr = consumed.shape[0]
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
    STAGES: gl.constexpr = x_ring.shape[0]
    DEPTH: gl.constexpr = x_ring.shape[2]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE_COLUMNS, DEPTH // 4])
    x_halves = x_ring._reinterpret(x_ring.dtype, [2 * STAGES, HALF_ROWS, DEPTH], x_ring.layout)
    cursor = (gl.program_id(0), gl.to_tensor(0), corner_of(gl.program_id(0), extent, JOB))
    depth = cursor[2][4]
    if HALF == 1:
        for first in range(STAGES):
            cursor = _load_next(cursor, first, ring, extent, JOB)
    scale = gl.load(scales[0]) * gl.load(scales[1]) if len(scales) else 1.0
    count = 0
    # The halves take turns with one buffer, and the first half finds it free.
    turn = 1 - HALF
    total = gl.zeros((HALF_ROWS, TILE_COLUMNS), gl.float32, LAYOUT)
    for tile in range(gl.program_id(0), extent[0] * extent[1], gl.num_programs(0)):
        next_depth = corner_of(tile + gl.num_programs(0), extent, JOB)[4] if JOB == WEIGHT_GRADS else depth
        # Triton 3.6 drops a carried value that serves only as a loop's bound, so the body reads this one too.
        start = -gl.maximum(depth, 1)
        for k in range(start, 0, DEPTH):
            stage = count % STAGES
            mbarrier.wait(loaded.index(stage), count // STAGES & 1)
            right = weight_ring.index(stage)
            right = right if weight_ring.shape[2] == TILE_COLUMNS else right.permute((1, 0))
            left = x_halves.index(2 * stage + HALF)
            left = left.permute((1, 0)) if JOB == WEIGHT_GRADS else left
            pending = warpgroup_mma(left, right, total, use_acc=k > start, is_async=True)
            total = warpgroup_mma_wait(1, deps=(pending,))
            if k > start:
                cursor = _release(cursor, count - 1, ring, extent, HALF, JOB)
            count += 1
        total = warpgroup_mma_wait(0, deps=(total,))
        cursor = _release(cursor, count - 1, ring, extent, HALF, JOB)
        mbarrier.wait(free.index(HALF), turn)
        result.store((total * scale if len(scales) else total).to(result.dtype))
        mbarrier.arrive(filled.index(HALF))
        turn, depth = turn ^ 1, next_depth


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
    hidden: tma.tensor_descriptor,
    gate: tma.tensor_descriptor,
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
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(SLICE_BYTES, x.dtype.primitive_bitwidth)
    STAGES: gl.constexpr = MOST_STAGES - (JOB == GATED_GRADS)
    BY_COLUMNS: gl.constexpr = weight.block_type.shape[-1] == TILE_COLUMNS
    RIGHT: gl.constexpr = [STAGES, DEPTH, TILE_COLUMNS] if BY_COLUMNS else [STAGES, TILE_COLUMNS, DEPTH]
    x_ring = gl.allocate_shared_memory(x.dtype, [STAGES, TILE_ROWS, DEPTH], SWIZZLED)
    weight_ring = gl.allocate_shared_memory(x.dtype, RIGHT, SWIZZLED)
    result = gl.allocate_shared_memory(gl.bfloat16, [HALF_ROWS, TILE_COLUMNS], gl.NVMMASharedLayout(128, 16))
    tail = () if tail_x is None else (tail_x, tail_weight, tail_second)
    ring = ((x, weight, second), tail, x_ring, weight_ring, _barriers(STAGES), _barriers(STAGES))
    handover = (result, _barriers(2), _barriers(2))
    kept: gl.tuple = ()
    if JOB == GATED_GRADS:
        slots = gl.allocate_shared_memory(gl.bfloat16, [2 * STEPS_AHEAD, STEP_ROWS, TILE_COLUMNS], gate.layout)
        kept = ((hidden, gate), slots, _barriers(STEPS_AHEAD))
    scales = () if x_scale is None else (x_scale, weight_scale)
    fence_async_shared()
    down = gl.cdiv(rows, TILE_ROWS)
    if len(groups):
        down = groups[1] * down if JOB == WEIGHT_GRADS else gl.load(groups[1])
    across = gl.cdiv(width, PART if JOB == GATED else TILE_COLUMNS)
    tail_start = gl.cdiv(depth, DEPTH) * DEPTH
    extent = (down, across, tail_start + tail_x.shape[1] if len(tail) else depth, band, rows, groups, tail_start)
    gl.warp_specialize(
        [
            (finish, (handover, kept, extent, tensors, width, JOB, ACTIVATION)),
            (_multiply, (ring, handover, extent, scales, gl.constexpr(0), JOB)),
            (_multiply, (ring, handover, extent, scales, gl.constexpr(1), JOB)),
        ],
        [4, 4],
        [168, 168],
    )
