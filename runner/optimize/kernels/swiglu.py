"""SwiGLU: hidden = silu(gate) * up.

The backward pass needs `hidden` for the next matmul's gradient, and `up` only as up * silu'(gate), which equals
hidden * (1 / gate + 1 - sigmoid(gate)). So `up` need not be kept, in any format with the range of float32.
The like holds for the other activations of the form x * share(x), such as GELU.
"""

import triton
import triton.language as tl

from runner.optimize.kernels.activations import inverse, share_of
from runner.optimize.kernels.launch import tile_at, update_amax

# Stands in for a gate of zero, whose `hidden` would hold no trace of `up`.
LEAST_GATE = tl.constexpr(2.0**-40)


@triton.jit
def nonzero(gate: tl.tensor) -> tl.tensor:
    """As `gated` and `gated_grads` take a gate."""
    gate = gate.to(tl.float32)
    return tl.where(tl.abs(gate) < LEAST_GATE, LEAST_GATE, gate)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, PTX: tl.constexpr = False) -> tl.tensor:
    return gate * share_of(gate, ACTIVATION, PTX)[0] * up.to(tl.float32)


@triton.jit
def gated_grads(
    grad_out: tl.tensor,
    gate: tl.tensor,
    kept: tl.tensor,
    KEPT_HIDDEN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PTX: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients of gate and up. `kept` is `hidden` or `up`."""
    grad_out = grad_out.to(tl.float32)
    share, rise = share_of(gate, ACTIVATION, PTX)
    if KEPT_HIDDEN:
        slope = (inverse(gate, PTX) if PTX else gate * inverse(gate * gate)) + rise
    else:
        slope = share * (1.0 + gate * rise)
    return grad_out * (kept.to(tl.float32) * slope), grad_out * (gate * share)


@triton.jit
def largest_slope(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """The larger of the two derivatives, in magnitude."""
    grad_gate, grad_up = gated_grads(tl.cast(1.0, tl.float32), gate, up, False, "silu")
    return tl.maximum(tl.abs(grad_gate), tl.abs(grad_up))


@triton.jit
def swiglu_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    hidden: tl.tensor,
    amax: tl.tensor,
    slope_amax: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`slope_amax` gets the largest derivative, which bounds the gradients before any is computed."""
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        row, column, inside = tile_at(tile, rows, width, ROWS, COLUMNS)
        at = row * width + column
        gates, ups = nonzero(tl.load(gate + at, inside, 0.0)), tl.load(up + at, inside, 0.0)
        result = gated(gates, ups, "silu")
        tl.store(hidden + at, result, inside)
        update_amax(amax, result)
        if slope_amax is not None:
            update_amax(slope_amax, largest_slope(gates, ups))


@triton.jit
def swiglu_backward_kernel(
    grad_out: tl.tensor,
    gate: tl.tensor,
    kept: tl.tensor,
    grad_gate_ptr: tl.tensor,
    grad_up_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    KEPT_HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        row, column, inside = tile_at(tile, rows, width, ROWS, COLUMNS)
        at = row * width + column
        grad_gate, grad_up = gated_grads(
            tl.load(grad_out + at, inside, 0.0),
            nonzero(tl.load(gate + at, inside, 0.0)),
            tl.load(kept + at, inside, 0.0),
            KEPT_HIDDEN,
            "silu",
        )
        tl.store(grad_gate_ptr + at, grad_gate, inside)
        tl.store(grad_up_ptr + at, grad_up, inside)
