"""What the Gluon attention kernels share: their schedule, their rings of buffers, and the way of tiles in and out."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

TILE = gl.constexpr(64)
"""The rows of one warpgroup's matmul."""
BLOCK = gl.constexpr(128)
"""The rows of a job, which two warpgroups share."""
MOST_JOBS = 2**21
"""Up to here `quotient` is exact."""
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Triton 3.7 renamed it.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


class Schedule(NamedTuple):
    """Each program takes every so-manyth unit of work. A unit is `turns` jobs, and a job is one block of a group."""

    jobs: gl.tensor
    """Of this program."""
    turns: gl.tensor
    shares: gl.tensor
    """The units of one group of heads."""
    heads: gl.tensor
    group: gl.tensor


class Ring(NamedTuple):
    """The barriers of buffers that are used in turn."""

    filled: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.constexpr_function
def sums_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def left_layout(columns: int) -> gl.DotOperandLayout:
    """Of a left operand in registers, for a product of so many columns."""
    return gl.DotOperandLayout(0, sums_layout(columns), 2)


@gluon.jit
def quotient(number: gl.tensor, by: gl.tensor) -> gl.tensor:
    """A division of integers takes hundreds of cycles, in which the tensor cores would wait."""
    inverse = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [by.to(gl.float32)], gl.float32, True, 1)
    whole = ((number + 0.5) * inverse).to(gl.int32)
    # This tells ptxas that all threads agree, so that what follows from it stays in uniform registers.
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [whole], gl.int32, True, 1)


@gluon.jit
def divided(number: gl.tensor, by: gl.tensor) -> gl.tuple:
    whole = quotient(number, by)
    return whole, number - whole * by


@gluon.jit
def new_schedule(units: gl.tensor, turns: gl.tensor, shares: gl.tensor, heads: gl.tensor, group: gl.tensor) -> Schedule:
    return Schedule(gl.cdiv(units - gl.program_id(0), gl.num_programs(0)) * turns, turns, shares, heads, group)


@gluon.jit
def place_of(job: gl.tensor, schedule: Schedule) -> gl.tuple:
    """The batch, the first head, the block and the turn.

    Two turns pair a late block with an early one, so that all units of causal attention take equally long.
    """
    _, turns, shares, heads, group = schedule
    rounds, turn = divided(job, turns)
    groups, share = divided(gl.program_id(0) + rounds * gl.num_programs(0), shares)
    batch, head = divided(groups * group, heads)
    return batch, head, gl.where(turn == turns - 1, share, (turns - turn) * shares - 1 - share), turn


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def new_tiles(like: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(like.dtype, [COUNT, like.block_shape[2], like.block_shape[3]], SWIZZLED)


@gluon.jit
def new_lines(like: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for boxes of 32-bit numbers, which `line_of` reads."""
    return gl.allocate_shared_memory(like.dtype, [COUNT, like.block_type.numel], gl.NVMMASharedLayout(0, 32, 1))


@gluon.jit
def line_of(
    lines: gl.shared_memory_descriptor, stage: gl.tensor, PART: gl.constexpr, LENGTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    PARTS: gl.constexpr = lines.shape[1] // LENGTH
    return lines._reinterpret(lines.dtype, [lines.shape[0] * PARTS, LENGTH], UNSWIZZLED).index(stage * PARTS + PART)


@gluon.jit
def first_stage() -> gl.tuple:
    """A place in a ring: the stage, and the phase of its barriers."""
    return gl.to_tensor(0), gl.to_tensor(0)


@gluon.jit
def next_stage(at: gl.tuple, barriers: gl.shared_memory_descriptor) -> gl.tuple:
    wraps = at[0] == barriers.shape[0] - 1
    return gl.where(wraps, 0, at[0] + 1), at[1] ^ wraps.to(gl.int32)


@gluon.jit
def wait_until_filled(barriers: gl.shared_memory_descriptor, at: gl.tuple) -> None:
    mbarrier.wait(barriers.index(at[0]), at[1])


@gluon.jit
def wait_until_free(barriers: gl.shared_memory_descriptor, at: gl.tuple) -> None:
    """In the first round this passes at once."""
    mbarrier.wait(barriers.index(at[0]), at[1] ^ 1)


@gluon.jit
def fetch(
    tensor: tma.tensor_descriptor,
    corner: gl.tuple,
    done: gl.shared_memory_descriptor,
    into: gl.shared_memory_descriptor,
    wanted: gl.tensor = True,
) -> None:
    box = into._reinterpret(tensor.dtype, tensor.block_shape, tensor.layout)
    tma.async_copy_global_to_shared(tensor, corner, done, box, wanted)


@gluon.jit
def zero_sums(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros((TILE, COLUMNS), gl.float32, sums_layout(COLUMNS))


@gluon.jit
def start_products(left: gl.tensor, rows: gl.shared_memory_descriptor) -> gl.tensor:
    """Starts left @ rows.T."""
    return warpgroup_mma(left, rows.permute((1, 0)), zero_sums(rows.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def as_left(values: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.convert_layout(values.to(right.dtype), left_layout(right.shape[-1]), assert_trivial=True)


@gluon.jit
def columns_apart(COLUMNS: gl.constexpr) -> gl.tuple:
    """A product's column numbers, as a part that is a constant for each register and a part that is the thread's.

    Whole numbers would be computed once, outside the loop, and take a register each.
    """
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, sums_layout(COLUMNS)))[None, :]
    return column & ~6, column & 6


@gluon.jit
def kept_of(weights: gl.tensor, draws: gl.tensor, others: gl.tensor, threshold: gl.tensor) -> gl.tensor:
    """Dropout as by `is_kept`, whose comparisons LLVM would move away from their use and pack into registers."""
    return gl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .s32 t; mul.lo.s32 t, $2, $3; setp.ge.s32 p, t, $4; selp.b32 $0, $1, 0, p; }",
        "=r,r,r,r,r", [weights, draws, others, threshold], gl.float32, False, 1,
    )  # fmt: skip


@gluon.jit
def send(
    tensor: tma.tensor_descriptor, corner: gl.tuple, values: gl.tensor, through: gl.shared_memory_descriptor
) -> None:
    """Starts a store. Before `through` is used again, and before the program ends, `wait_until_sent`."""
    through.store(values.to(through.dtype))
    fence_async_shared()
    sync_warps()
    tma.async_copy_shared_to_global(
        tensor, corner, through._reinterpret(tensor.dtype, tensor.block_shape, tensor.layout)
    )


@gluon.jit
def wait_until_sent() -> None:
    tma.store_wait(0)
    sync_warps()
