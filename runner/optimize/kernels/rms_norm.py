"""RMSNorm with the residual sum before it, and its backward with the residual's gradient."""

import triton
import triton.language as tl

from runner.optimize.kernels.launch import update_amax


@triton.jit
def rms_norm_kernel(
    x: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    copy: tl.tensor,
    inverse_rms: tl.tensor,
    amax: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """total = x + branch, where there is a branch; `copy` gets the same, for a matmul to accumulate into."""
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * WIDTH + column
        values = tl.load(x + at, inside, 0.0)
        gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
        if branch is not None:
            values = (values.to(tl.float32) + tl.load(branch + at, inside, 0.0).to(tl.float32)).to(values.dtype)
            tl.store(total + at, values, inside)
        if copy is not None:
            tl.store(copy + at, values, inside)
        wide = values.to(tl.float32)
        inverse = tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
        result = wide * inverse * gain
        tl.store(inverse_rms + row, inverse)
        tl.store(normed + at, result, inside)
        update_amax(amax, result)


@triton.jit
def rms_norm_backward_kernel(
    grad_normed: tl.tensor,
    grad_residual: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    inverse_rms: tl.tensor,
    grad: tl.tensor,
    grad_weights: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program leaves its rows' share of the weight's gradient in its own row of `grad_weights`."""
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    share = tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * WIDTH + column
        grad_out = tl.load(grad_normed + at, inside, 0.0).to(tl.float32)
        grad_skip = tl.load(grad_residual + at, inside, 0.0)
        inverse = tl.load(inverse_rms + row)
        unit = tl.load(total + at, inside, 0.0).to(tl.float32) * inverse
        share += grad_out * unit
        scaled = grad_out * gain
        result = (scaled - unit * (tl.sum(scaled * unit) / WIDTH)) * inverse + grad_skip.to(tl.float32)
        tl.store(grad + at, result, inside)
    tl.store(grad_weights + tl.program_id(0) * WIDTH + column, share, inside)
