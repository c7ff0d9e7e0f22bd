"""Attention's backward pass for Hopper, in Gluon: one pass of five matmuls, where attention.py's two have seven.

A job is 128 keys, and each of its steps is 64 queries of one head. Two warpgroups hold the gradients of 64 keys and
values each, and hand the scores' gradient over in shared memory. A third multiplies that into the queries' gradient,
adds it to the sums in global memory, and loads. Scores lie keys by queries.
"""

from typing import Any, NamedTuple

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from runner.optimize.kernels.activations import LOG2_E
from runner.optimize.kernels.attention import HIDDEN
from runner.optimize.kernels.attention_masks import FAR, WORD, span_of
from runner.optimize.kernels.hopper_attention_parts import (
    BLOCK,
    SWIZZLED,
    TILE,
    UNSWIZZLED,
    Ring,
    Schedule,
    as_left,
    columns_apart,
    fetch,
    first_stage,
    kept_of,
    left_layout,
    line_of,
    new_barriers,
    new_lines,
    new_schedule,
    new_tiles,
    next_stage,
    place_of,
    quotient,
    send,
    start_products,
    sums_layout,
    sync_warps,
    wait_until_filled,
    wait_until_free,
    wait_until_sent,
    zero_sums,
)
from runner.optimize.kernels.hopper_attention_sums import (
    DELTAS,
    DRAWS,
    LOG_TOTALS,
    SQUARE,
    as_held,
    as_square,
    field_of,
    square_at,
)

REGISTERS = gl.constexpr(208)


class Plan(NamedTuple):
    schedule: Schedule
    tiles: gl.tensor
    """Of queries, in one head."""
    keys: gl.tensor
    sharers: gl.tensor
    mask: gl.tuple
    """If there is one: its spans, and how many of its planes lie between two batches and between two heads."""


class Job(NamedTuple):
    batch: gl.tensor
    head: gl.tensor
    block: gl.tensor
    steps: gl.tensor
    direction: gl.tensor


class Step(NamedTuple):
    tile: gl.tensor
    member: gl.tensor
    """Of the group of heads."""


class Sources(NamedTuple):
    query: tma.tensor_descriptor
    grad_out: tma.tensor_descriptor
    records: tma.tensor_descriptor
    key: tma.tensor_descriptor
    value: tma.tensor_descriptor
    bits: gl.tuple


class Buffers(NamedTuple):
    key_tiles: gl.shared_memory_descriptor
    value_tiles: gl.shared_memory_descriptor
    by_job: gl.shared_memory_descriptor
    queries: gl.shared_memory_descriptor
    grads: gl.shared_memory_descriptor
    records: gl.shared_memory_descriptor
    bits: gl.tuple
    by_step: gl.shared_memory_descriptor
    grad_scores: gl.shared_memory_descriptor
    handover: Ring


@builtin
def _add_by_tma(tensor: Any, corner: Any, source: Any, _semantic: Any = None) -> None:
    """Gluon has the instruction, but no function for it. Atomic adds from registers cost the pass 3 to 8% more."""
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, tensor.handle, corner, source.handle)


@gluon.jit
def _mask_plane(batch: gl.tensor, head: gl.tensor, plan: Plan) -> gl.tensor:
    return batch * plan.mask[1] + head * plan.mask[2]


@gluon.jit
def _job(number: gl.tensor, plan: Plan, CAUSAL: gl.constexpr) -> gl.tuple:
    """A job and its first step. One that sees no query still takes a step, in which all is hidden.

    The turns go down and up the queries by turns. So the programs of one head meet the same queries at the same time.
    """
    batch, head, block, turn = place_of(gl.minimum(number, plan.schedule.jobs - 1), plan.schedule)
    start, end = block * BLOCK if CAUSAL else 0, plan.tiles * TILE
    if len(plan.mask):
        first_key = gl.minimum(block, (plan.keys - 1) // BLOCK) * BLOCK
        start, end = span_of(plan.mask[0], _mask_plane(batch, head, plan), first_key, plan.keys, BLOCK)
    lowest = gl.minimum(start // TILE, plan.tiles - 1)
    highest = gl.maximum(gl.cdiv(end, TILE) - 1, lowest)
    job = Job(batch, head, block, (highest + 1 - lowest) * plan.schedule.group, turn % 2 * 2 - 1)
    return job, Step(gl.where(job.direction < 0, highest, lowest), gl.to_tensor(0))


@gluon.jit
def _next_step(step: Step, job: Job, plan: Plan) -> Step:
    wraps = step.member == plan.schedule.group - 1
    return Step(step.tile + gl.where(wraps, job.direction, 0), gl.where(wraps, 0, step.member + 1))


@gluon.jit
def _visible(
    scores: gl.tensor,
    first_key: gl.tensor,
    first_query: gl.tensor,
    plan: Plan,
    bits: gl.tuple,
    stage: gl.tensor,
    HALF: gl.constexpr,
    CAUSAL: gl.constexpr,
) -> gl.tensor:
    DOWN: gl.constexpr = gl.SliceLayout(1, scores.type.layout)
    fixed, own = columns_apart(TILE)
    if len(bits):
        low = line_of(bits[0], stage, HALF, TILE).load(DOWN)[:, None] >> own
        high = line_of(bits[0], stage, 2 + HALF, TILE).load(DOWN)[:, None] >> own
        scores = gl.where(gl.where(fixed < WORD, low, high) & (1 << fixed % WORD) != 0, scores, HIDDEN)
    elif first_key + TILE > (gl.minimum(plan.keys, first_query) if CAUSAL else plan.keys):
        key = first_key + gl.arange(0, TILE, DOWN)[:, None]
        least = gl.where(key < plan.keys, (key if CAUSAL else 0) - first_query, FAR)
        scores = gl.where(fixed >= least - own, scores, HIDDEN)
    return scores


@gluon.jit
def _rounded_product(weights: gl.tensor, others: gl.tensor, like: gl.shared_memory_descriptor) -> gl.tensor:
    """With the weights as they were rounded for their matmul, so that they need not be kept in float32."""
    if like.dtype == gl.bfloat16:
        factors = [weights.to(like.dtype), others.to(like.dtype)]
        return gl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", factors, gl.bfloat16, True, 2)
    else:  # noqa: RET505
        return (weights * others).to(like.dtype)


@gluon.jit
def _send_grads(
    results: gl.tuple, corner: gl.tuple, grads: gl.tuple, buffers: Buffers, slot: gl.tuple, HALF: gl.constexpr
) -> None:
    """Square by square, through the slots of the handover that are free. The last step's is not."""
    batch, head, first = corner
    PARTS: gl.constexpr = grads[0].shape[1] // TILE
    for which in gl.static_range(2):
        wait_until_free(buffers.handover.free, slot)
        squares = (grads[which],) if PARTS == 1 else grads[which].reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        for part in gl.static_range(PARTS):
            if PARTS > 1 and which + part > 0:
                wait_until_sent()
            through = buffers.grad_scores.index(2 * slot[0] + HALF)
            send(results[which], (batch, head, first, part * TILE), squares[part], through)
        if PARTS == 1:
            slot = next_stage(slot, buffers.handover.free)


@gluon.jit
def _key_grads(
    buffers: Buffers,
    plan: Plan,
    results: gl.tuple,
    numbers: gl.tuple,
    dropout: gl.tuple,
    HALF: gl.constexpr,
    CAUSAL: gl.constexpr,
) -> None:
    """Wide heads leave no registers for the keys and values, nor for the products beside the weights' gradient."""
    scale, boost = numbers
    PADDED: gl.constexpr = buffers.key_tiles.shape[2]
    IS_NARROW: gl.constexpr = PADDED == TILE
    held, at, slot = first_stage(), first_stage(), first_stage()
    for number in range(plan.schedule.jobs):
        job, step = _job(number, plan, CAUSAL)
        first = job.block * BLOCK + HALF * TILE
        if len(dropout):
            key = first + gl.arange(0, TILE, gl.SliceLayout(1, sums_layout(TILE)))
            plane = (job.batch * plan.schedule.heads + job.head).to(gl.int64)
            draws = gl.load(dropout[0] + plane * plan.keys + key, key < plan.keys, 0)[:, None]
        wait_until_filled(buffers.by_job, held)
        own, held = 2 * held[0] + HALF, next_stage(held, buffers.by_job)
        if IS_NARROW:
            keys = buffers.key_tiles.index(own).load(left_layout(TILE))
            values = buffers.value_tiles.index(own).load(left_layout(TILE))
        of_keys, of_values = zero_sums(PADDED), zero_sums(PADDED)
        for taken in range(job.steps):
            if not IS_NARROW:
                # This adds 0. Addresses that the compiler knew to be constant would be kept in registers, and spill.
                anew = own + (step.member >> 30)
                keys, values = buffers.key_tiles.index(anew), buffers.value_tiles.index(anew)
            wait_until_filled(buffers.by_step, at)
            queries, grads = buffers.queries.index(at[0]), buffers.grads.index(at[0])
            products = start_products(keys, queries)
            if IS_NARROW:
                grad_weights = start_products(values, grads)
            log_totals = field_of(buffers.records, at[0], LOG_TOTALS)
            scores = warpgroup_mma_wait(1 if IS_NARROW else 0, deps=(products,)) * (scale * LOG2_E) - log_totals
            weights = gl.exp2(_visible(scores, first, step.tile * TILE, plan, buffers.bits, at[0], HALF, CAUSAL))
            kept = weights
            if len(dropout):
                others = field_of(buffers.records, at[0], DRAWS).to(gl.int32, bitcast=True)
                kept = kept_of(weights, others, draws, dropout[1])
            rounded = as_left(kept, grads)
            if not IS_NARROW:
                grad_weights = start_products(values, grads)
                mixing = warpgroup_mma(rounded, grads, of_values, is_async=True)
            deltas = field_of(buffers.records, at[0], DELTAS)
            grad_weights = warpgroup_mma_wait(0 if IS_NARROW else 1, deps=(grad_weights,))
            if len(dropout):
                grad_scores = (kept * grad_weights - weights * deltas).to(grads.dtype)
            elif IS_NARROW:
                grad_scores = (weights * (grad_weights - deltas)).to(grads.dtype)
            else:
                grad_scores = _rounded_product(weights, grad_weights - deltas, grads)
            if IS_NARROW:
                mixing = warpgroup_mma(rounded, grads, of_values, is_async=True)
            pending = warpgroup_mma(as_left(grad_scores, queries), queries, of_keys, is_async=True)
            if taken == 0:
                wait_until_sent()
            wait_until_free(buffers.handover.free, slot)
            buffers.grad_scores.index(2 * slot[0] + HALF).store(grad_scores)
            fence_async_shared()
            sync_warps()
            mbarrier.arrive(buffers.handover.filled.index(slot[0]))
            of_keys, of_values = warpgroup_mma_wait(0, deps=(pending, mixing))
            at, slot = next_stage(at, buffers.by_step), next_stage(slot, buffers.handover.free)
            step = _next_step(step, job, plan)
        both = (of_keys * (scale * boost), of_values * boost if len(dropout) else of_values)
        _send_grads(results, (job.batch, quotient(job.head, plan.schedule.group), first), both, buffers, slot, HALF)
    wait_until_sent()


@gluon.jit
def _load_keys(number: gl.tensor, sources: Sources, buffers: Buffers, plan: Plan) -> None:
    batch, head, block, _ = place_of(number, plan.schedule)
    stage, more = number % buffers.by_job.shape[0], number < plan.schedule.jobs
    done = buffers.by_job.index(stage)
    mbarrier.expect(done, 4 * sources.key.block_type.nbytes, more)
    for half in gl.static_range(2):
        corner = (batch, quotient(head, plan.sharers), block * BLOCK + half * TILE, 0)
        fetch(sources.key, corner, done, buffers.key_tiles.index(2 * stage + half), more)
        fetch(sources.value, corner, done, buffers.value_tiles.index(2 * stage + half), more)


@gluon.jit
def _load_step(cursor: gl.tuple, sources: Sources, buffers: Buffers, plan: Plan, CAUSAL: gl.constexpr) -> gl.tuple:
    """Starts the copies for the step at the cursor, if there is one, and moves on."""
    number, job, step, left, at = cursor
    more, done, head = number < plan.schedule.jobs, buffers.by_step.index(at[0]), job.head + step.member
    SMALL: gl.constexpr = sources.records.block_type.nbytes + len(sources.bits) * BLOCK * TILE // 8
    mbarrier.expect(done, 2 * sources.query.block_type.nbytes + SMALL, more)
    fetch(sources.query, (job.batch, head, step.tile * TILE, 0), done, buffers.queries.index(at[0]), more)
    fetch(sources.grad_out, (job.batch, head, step.tile * TILE, 0), done, buffers.grads.index(at[0]), more)
    record = (job.batch * plan.schedule.heads + head) * plan.tiles + step.tile
    fetch(sources.records, (record, 0), done, buffers.records.index(at[0]), more)
    if len(sources.bits):
        corner = (_mask_plane(job.batch, head, plan), step.tile * (TILE // WORD), job.block * BLOCK)
        fetch(sources.bits[0], corner, done, buffers.bits[0].index(at[0]), more)
    step, left = _next_step(step, job, plan), left - 1
    if left == 0:
        number += 1
        job, step = _job(number, plan, CAUSAL)
        left = job.steps
    return number, job, step, left, next_stage(at, buffers.by_step)


@gluon.jit
def _query_grads(
    sources: Sources,
    buffers: Buffers,
    plan: Plan,
    sums: gl.tensor,
    result: gl.tuple,
    CAUSAL: gl.constexpr,
) -> None:
    """No barrier frees what is loaded. Once a step's scores are handed over, the step before it is done with."""
    AHEAD: gl.constexpr = buffers.by_job.shape[0] - 1
    PARTS: gl.constexpr = buffers.key_tiles.shape[2] // TILE
    squares = buffers.key_tiles._reinterpret(
        buffers.key_tiles.dtype, [buffers.key_tiles.shape[0] * PARTS, TILE, TILE], SWIZZLED
    )
    staged = new_tiles(result[0], PARTS) if len(result) else gl.allocate_shared_memory(gl.float32, [SQUARE], UNSWIZZLED)
    if AHEAD:
        _load_keys(gl.to_tensor(0), sources, buffers, plan)
    first_job, first_step = _job(0, plan, CAUSAL)
    cursor = (gl.to_tensor(0), first_job, first_step, first_job.steps, first_stage())
    for _early in range(buffers.by_step.shape[0] - 1):
        cursor = _load_step(cursor, sources, buffers, plan, CAUSAL)
    held, slot = first_stage(), first_stage()
    for number in range(plan.schedule.jobs):
        _load_keys(number + AHEAD, sources, buffers, plan)
        job, step = _job(number, plan, CAUSAL)
        wait_until_filled(buffers.by_job, held)
        for _ in range(job.steps):
            plane = gl.program_id(0) if len(result) else job.batch * plan.schedule.heads + job.head + step.member
            for part in gl.static_range(PARTS):
                square = (plane * plan.tiles + step.tile) * PARTS + part
                total = zero_sums(TILE)
                if len(result):
                    last = gl.minimum(plan.schedule.turns - 1, step.tile // 2) if CAUSAL else plan.schedule.turns - 1
                    total = as_square(gl.load(square_at(sums, square), job.block < last, 0.0, cache_modifier=".cg"))
                if part == 0:
                    wait_until_filled(buffers.handover.filled, slot)
                for half in gl.static_range(2):
                    keys = squares.index((2 * held[0] + half) * PARTS + part).permute((1, 0))
                    grad_scores = buffers.grad_scores.index(2 * slot[0] + half)
                    total = warpgroup_mma(keys, grad_scores, total, use_acc=half + len(result) > 0, is_async=True)
                if part == 0:
                    cursor = _load_step(cursor, sources, buffers, plan, CAUSAL)
                total = warpgroup_mma_wait(0, deps=(total,))
                if part == 0 or not len(result):
                    tma.store_wait(0)
                sync_warps()
                if part == PARTS - 1:
                    mbarrier.arrive(buffers.handover.free.index(slot[0]))
                if not len(result):
                    staged.store(as_held(total))
                    fence_async_shared()
                    sync_warps()
                    box = staged._reinterpret(gl.float32, sums.block_shape, sums.layout)
                    _add_by_tma(sums, (square * sums.block_shape[0], 0), box)
                elif job.block > 0:
                    gl.store(square_at(sums, square), as_held(total), cache_modifier=".cg")
                else:
                    corner = (job.batch, job.head, step.tile * TILE, part * TILE)
                    send(result[0], corner, (total * result[1]).permute(1, 0), staged.index(part))
            slot, step = next_stage(slot, buffers.handover.free), _next_step(step, job, plan)
        held = next_stage(held, buffers.by_job)
    wait_until_sent()
    staged._keep_alive()


@gluon.jit(
    do_not_specialize=["batch_planes", "head_planes", "threshold", "units", "turns", "shares", "group", "sharers"]
)
def attention_grads_kernel(
    query: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    key: tma.tensor_descriptor,
    value: tma.tensor_descriptor,
    records: tma.tensor_descriptor,
    sums: gl.tensor,
    grad_query: tma.tensor_descriptor,
    grad_key: tma.tensor_descriptor,
    grad_value: tma.tensor_descriptor,
    bits: tma.tensor_descriptor,
    spans: gl.tensor,
    batch_planes: gl.tensor,
    head_planes: gl.tensor,
    key_draws: gl.tensor,
    threshold: gl.tensor,
    boost: gl.tensor,
    scale: gl.tensor,
    units: gl.tensor,
    turns: gl.tensor,
    shares: gl.tensor,
    group: gl.tensor,
    sharers: gl.tensor,
    CAUSAL: gl.constexpr,
) -> None:
    """The gradients of keys and values are for each `group` of heads. `sums` is a descriptor of cleared sums.

    With `grad_query`, a unit is a whole head, so no other program adds to its sums. They are then a pointer to room for
    one head in each program, and the head's last job writes the gradient.
    """
    IS_NARROW: gl.constexpr = query.block_shape[3] == TILE
    HELD: gl.constexpr = 2 if IS_NARROW else 1
    STAGES: gl.constexpr = HELD + 2
    SLOTS: gl.constexpr = HELD + 1
    buffers = Buffers(
        new_tiles(key, 2 * HELD),
        new_tiles(value, 2 * HELD),
        new_barriers(HELD, 1),
        new_tiles(query, STAGES),
        new_tiles(grad_out, STAGES),
        new_lines(records, STAGES),
        () if bits is None else (new_lines(bits, STAGES),),
        new_barriers(STAGES, 1),
        gl.allocate_shared_memory(query.dtype, [2 * SLOTS, TILE, TILE], SWIZZLED),
        Ring(new_barriers(SLOTS, 2), new_barriers(SLOTS, 1)),
    )
    fence_async_shared()
    mask = () if bits is None else (spans, batch_planes, head_planes)
    schedule = new_schedule(units, turns, shares, query.shape[1], group)
    plan = Plan(schedule, gl.cdiv(query.shape[2], TILE), key.shape[2], sharers, mask)
    sources = Sources(query, grad_out, records, key, value, () if bits is None else (bits,))
    result = () if grad_query is None else (grad_query, scale * boost)
    results = (grad_key, grad_value)
    dropout = () if key_draws is None else (key_draws, threshold)
    gl.warp_specialize(
        [
            (_query_grads, (sources, buffers, plan, sums, result, CAUSAL)),
            (_key_grads, (buffers, plan, results, (scale, boost), dropout, gl.constexpr(0), CAUSAL)),
            (_key_grads, (buffers, plan, results, (scale, boost), dropout, gl.constexpr(1), CAUSAL)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )
