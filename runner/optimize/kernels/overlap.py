"""Programmatic dependent launch: a kernel starts while the one before it ends, and fetches its weights meanwhile.

Before `wait_for_inputs` a kernel may read only what no kernel of the step writes, and may write nothing.
"""

import triton
import triton.language as tl

# When a kernel lets the next one start. Programs that start early go to the first processors with room, so a kernel of
# a few large programs would be spread unevenly. Before such kernels it is LATE. An `OVERLAP` of 0 is a plain launch.
EARLY, LATE = tl.constexpr(1), tl.constexpr(2)


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait until the kernel before has ended."""
    if OVERLAP == EARLY:
        tl.extra.cuda.gdc_launch_dependents()
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def near_the_end(OVERLAP: tl.constexpr) -> None:
    if OVERLAP == LATE:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(starts: tl.tensor, size: tl.tensor, COUNT: tl.constexpr) -> None:
    """Have the copy engine bring `size` bytes from each of `COUNT` addresses into L2. All are multiples of 16."""
    # Triton repeats a short vector over the threads, and only one of them should ask.
    tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.lt.u32 p, t, $3; setp.gt.and.s32 p, $2, 0, p; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r,r",
        [starts.to(tl.int64), size, tl.full((), COUNT, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
