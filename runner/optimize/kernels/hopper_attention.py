"""Attention's forward pass for Hopper, in Gluon. One warpgroup loads, and two take 64 queries each.

On this chip the softmax's instructions add to the matmuls' time however they overlap, so there are as few as can be.
bf16 has the range of float32, so a row's shift need only be near its largest score, and the first tile's largest
serves. If a row's sum then overflows, the program does its jobs again with a running maximum, as fp16 does at once.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from runner.optimize.kernels.activations import LOG2_E
from runner.optimize.kernels.attention import HIDDEN
from runner.optimize.kernels.attention_masks import FAR
from runner.optimize.kernels.hopper_attention_parts import (
    BLOCK,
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

STAGES = gl.constexpr(4)
REGISTERS = gl.constexpr(232)
# In log2. With both, a later score may exceed the first tile's by 90.
HEADROOM = gl.constexpr(30.0)
LARGEST_TOTAL = gl.constexpr(2.0**100)
ONE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
BY_THREAD = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)
"""A sum for each of the four threads that hold a row."""


class Buffers(NamedTuple):
    queries: gl.shared_memory_descriptor
    by_job: Ring
    key_tiles: gl.shared_memory_descriptor
    value_tiles: gl.shared_memory_descriptor
    draws: gl.tuple
    by_step: Ring
    results: gl.shared_memory_descriptor
    overflows: gl.shared_memory_descriptor
    judged: gl.shared_memory_descriptor


@gluon.jit
def _steps(block: gl.tensor, key_count: gl.tensor, KEYS: gl.constexpr, CAUSAL: gl.constexpr) -> gl.tensor:
    return gl.cdiv(gl.minimum(key_count, (block + 1) * BLOCK) if CAUSAL else key_count, KEYS)


@gluon.jit
def _jobs(schedule: Schedule, buffers: Buffers, is_exact: gl.tensor) -> gl.tensor:
    """Of the first round, or of the exact one."""
    jobs = schedule.jobs
    if buffers.key_tiles.dtype != gl.bfloat16:
        jobs *= is_exact
    elif is_exact:
        mbarrier.wait(buffers.judged.index(0), 0)
        either = buffers.overflows.index(0).load(ONE) | buffers.overflows.index(1).load(ONE)
        jobs *= gl.max(either, 0)
    return jobs


@gluon.jit
def _load(
    sources: gl.tuple,
    buffers: Buffers,
    schedule: Schedule,
    sharers: gl.tensor,
    CAUSAL: gl.constexpr,
) -> None:
    query, key, value, draws = sources
    KEYS: gl.constexpr = key.block_shape[2]
    held, at = first_stage(), first_stage()
    for is_exact in range(2):
        for job in range(_jobs(schedule, buffers, is_exact)):
            batch, head, block, _turn = place_of(job, schedule)
            wait_until_free(buffers.by_job.free, held)
            done = buffers.by_job.filled.index(held[0])
            mbarrier.expect(done, 2 * query.block_type.nbytes)
            for half in gl.static_range(2):
                corner = (batch, head, block * BLOCK + half * TILE, 0)
                fetch(query, corner, done, buffers.queries.index(2 * held[0] + half))
            held, key_head = next_stage(held, buffers.by_job.free), quotient(head, sharers)
            for step in range(_steps(block, key.shape[2], KEYS, CAUSAL)):
                wait_until_free(buffers.by_step.free, at)
                loaded = buffers.by_step.filled.index(at[0])
                mbarrier.expect(loaded, 2 * key.block_type.nbytes + 4 * KEYS * len(draws))
                fetch(key, (batch, key_head, step * KEYS, 0), loaded, buffers.key_tiles.index(at[0]))
                fetch(value, (batch, key_head, step * KEYS, 0), loaded, buffers.value_tiles.index(at[0]))
                if len(draws):
                    fetch(draws[0], (batch * schedule.heads + head, step * KEYS), loaded, buffers.draws[0].index(at[0]))
                at = next_stage(at, buffers.by_step.free)


@gluon.jit
def _visible(
    products: gl.tensor, first_query: gl.tensor, first_key: gl.tensor, key_count: gl.tensor, CAUSAL: gl.constexpr
) -> gl.tensor:
    KEYS: gl.constexpr = products.shape[1]
    if first_key + KEYS > (gl.minimum(key_count, first_query) if CAUSAL else key_count):
        query = first_query + gl.arange(0, TILE, gl.SliceLayout(1, products.type.layout))[:, None]
        # An end that is the same for all jobs would have its comparisons done once and kept, which spills.
        end = gl.minimum(key_count, query + (1 if CAUSAL else FAR))
        fixed, own = columns_apart(KEYS)
        products = gl.where(fixed < end - first_key - own, products, HIDDEN)
    return products


@gluon.jit
def _weights(
    products: gl.tensor, factor: gl.tensor, shift: gl.tensor, dropout: gl.tuple, buffers: Buffers, stage: gl.tensor
) -> gl.tuple:
    """The weights that are kept, and each thread's sums of all."""
    KEYS: gl.constexpr = products.shape[1]
    weights = gl.exp2(products * factor - shift[:, None])
    sums = gl.sum(gl.sum(weights.reshape(TILE, KEYS // 8, 4, 2), 3), 1)
    if len(dropout):
        others = line_of(buffers.draws[0], stage, 0, KEYS).load(gl.SliceLayout(0, products.type.layout))
        weights = kept_of(weights, dropout[0][:, None], others[None, :], dropout[1])
    return weights, gl.convert_layout(sums, BY_THREAD, assert_trivial=True)


@gluon.jit
def _times(rows: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return rows * gl.convert_layout(factors, gl.SliceLayout(1, rows.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _attend(
    buffers: Buffers,
    schedule: Schedule,
    results: gl.tuple,
    numbers: gl.tuple,
    dropout: gl.tuple,
    HALF: gl.constexpr,
    CAUSAL: gl.constexpr,
) -> None:
    out, tops, log_totals = results
    key_count, factor, boost = numbers
    keys, values, by_step = buffers.key_tiles, buffers.value_tiles, buffers.by_step
    KEYS: gl.constexpr = keys.shape[1]
    DOWN: gl.constexpr = gl.SliceLayout(1, sums_layout(KEYS))
    held, at = first_stage(), first_stage()
    for is_exact in range(2):
        overflows = gl.zeros((TILE,), gl.int32, DOWN)
        for job in range(_jobs(schedule, buffers, is_exact)):
            batch, head, block, _turn = place_of(job, schedule)
            first = block * BLOCK + HALF * TILE
            row, plane = first + gl.arange(0, TILE, DOWN), (batch * schedule.heads + head).to(gl.int64) * out.shape[2]
            own = (gl.load(dropout[0] + plane + row, row < out.shape[2], 0), dropout[1]) if len(dropout) else ()
            wait_until_filled(buffers.by_job.filled, held)
            queries = buffers.queries.index(2 * held[0] + HALF).load(left_layout(KEYS))
            wait_until_filled(by_step.filled, at)
            products = warpgroup_mma_wait(0, deps=(start_products(queries, keys.index(at[0])),))
            mbarrier.arrive(buffers.by_job.free.index(held[0]))
            held = next_stage(held, buffers.by_job.free)
            products = _visible(products, first, 0, key_count, CAUSAL)
            shift = gl.max(products, 1) * factor + (1 - is_exact) * HEADROOM
            weights, totals = _weights(products, factor, shift, own, buffers, at[0])
            mixed = zero_sums(values.shape[2])
            for step in range(1, _steps(block, key_count, KEYS, CAUSAL)):
                earlier, before, at = as_left(weights, values), at[0], next_stage(at, by_step.free)
                wait_until_filled(by_step.filled, at)
                pending = start_products(queries, keys.index(at[0]))
                mixing = warpgroup_mma(earlier, values.index(before), mixed, is_async=True)
                products = _visible(warpgroup_mma_wait(1, deps=(pending,)), first, step * KEYS, key_count, CAUSAL)
                lower = shift
                if is_exact:
                    shift = gl.maximum(shift, gl.max(products, 1) * factor)
                weights, sums = _weights(products, factor, shift, own, buffers, at[0])
                mixed, earlier = warpgroup_mma_wait(0, deps=(mixing, earlier))
                if is_exact:
                    decay = gl.exp2(lower - shift)
                    mixed, totals = _times(mixed, decay), _times(totals, decay)
                totals += sums
                mbarrier.arrive(by_step.free.index(before))
            last = as_left(weights, values)
            finishing = warpgroup_mma(last, values.index(at[0]), mixed, is_async=True)
            total = gl.convert_layout(gl.sum(totals, 1), DOWN, assert_trivial=True)
            overflows |= (total > LARGEST_TOTAL).to(gl.int32)
            gl.store(tops + plane + row, 0.0, row < out.shape[2])
            log_total = gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [total], gl.float32, True, 1)
            gl.store(log_totals + plane + row, log_total + shift, row < out.shape[2])
            mixed, last = warpgroup_mma_wait(0, deps=(finishing, last))
            mbarrier.arrive(by_step.free.index(at[0]))
            at = next_stage(at, by_step.free)
            wait_until_sent()
            send(out, (batch, head, first, 0), _times(mixed, boost / total), buffers.results.index(HALF))
        wait_until_sent()
        if is_exact == 0:
            buffers.overflows.index(HALF).store(gl.full((1,), gl.max(overflows, 0), gl.int32, ONE))
            sync_warps()
            mbarrier.arrive(buffers.judged.index(0))


@gluon.jit(do_not_specialize=["threshold", "units", "turns", "shares", "sharers"])
def hopper_attention_kernel(
    query: tma.tensor_descriptor,
    key: tma.tensor_descriptor,
    value: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    tops: gl.tensor,
    log_totals: gl.tensor,
    query_draws: gl.tensor,
    key_draws: tma.tensor_descriptor,
    threshold: gl.tensor,
    boost: gl.tensor,
    scale: gl.tensor,
    units: gl.tensor,
    turns: gl.tensor,
    shares: gl.tensor,
    sharers: gl.tensor,
    CAUSAL: gl.constexpr,
) -> None:
    """Fills what attention.py's forward kernel fills. `sharers` heads of the queries share one of the keys."""
    buffers = Buffers(
        new_tiles(query, 4),
        Ring(new_barriers(2, 1), new_barriers(2, 2)),
        new_tiles(key, STAGES),
        new_tiles(value, STAGES),
        () if key_draws is None else (new_lines(key_draws, STAGES),),
        Ring(new_barriers(STAGES, 1), new_barriers(STAGES, 2)),
        new_tiles(out, 2),
        gl.allocate_shared_memory(gl.int32, [2, 1], UNSWIZZLED),
        new_barriers(1, 2),
    )
    fence_async_shared()
    schedule = new_schedule(units, turns, shares, query.shape[1], gl.to_tensor(1))
    sources = (query, key, value, () if key_draws is None else (key_draws,))
    results, numbers = (out, tops, log_totals), (key.shape[2], scale * LOG2_E, boost)
    dropout = () if query_draws is None else (query_draws, threshold)
    gl.warp_specialize(
        [
            (_load, (sources, buffers, schedule, sharers, CAUSAL)),
            (_attend, (buffers, schedule, results, numbers, dropout, gl.constexpr(0), CAUSAL)),
            (_attend, (buffers, schedule, results, numbers, dropout, gl.constexpr(1), CAUSAL)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )
