"""What the finishing warps of a Hopper matmul do with half a tile, held as strips of rows, in two parts each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from runner.optimize.kernels.swiglu import LOG2_E, gated, gated_grads, largest_slope

# The rows that the finishing warps work on at a time: what their registers hold.
STRIP_ROWS = gl.constexpr(8)
PART = gl.constexpr(128)
# What streams through must not push the operands out of the cache.
EVICT = gl.constexpr("evict_first")


@gluon.jit
def store_gated(
    strips: gl.tuple, tensors: gl.tuple, row: gl.tensor, column: gl.tensor, rows: gl.tensor, width: gl.tensor
) -> None:
    hidden, gate = tensors[:2]
    largest = gl.zeros_like(strips[0][0], dtype=gl.float32)
    slope_amax = largest
    for strip in gl.static_range(len(strips)):
        at, inside = _place(2 * strip, row, column, rows, width)
        values = gated(strips[strip][0], strips[strip][1])
        gl.store(gate + at, strips[strip][0], inside, eviction_policy=EVICT)
        gl.store(hidden + at, values, inside, eviction_policy=EVICT)
        largest = gl.maximum(largest, gl.abs(values))
        slope_amax = gl.maximum(slope_amax, largest_slope(strips[strip][0], strips[strip][1]))
    # For a float8 cast, as in swiglu_kernel.
    if len(tensors) > 2:
        gl.atomic_max(tensors[2], gl.max(gl.max(largest, 1), 0), sem="relaxed")
        gl.atomic_max(tensors[3], gl.max(gl.max(slope_amax, 1), 0), sem="relaxed")


@gluon.jit
def _place(piece: gl.constexpr, row: gl.tensor, column: gl.tensor, rows: gl.tensor, width: gl.tensor) -> gl.tuple:
    line, lane = row[:, None] + piece // 2 * STRIP_ROWS, column + piece % 2 * PART
    return line.to(gl.int64) * width + lane, (line < rows) & (lane < width)


@gluon.jit
def store_grads(
    strips: gl.tuple, tensors: gl.tuple, row: gl.tensor, column: gl.tensor, rows: gl.tensor, width: gl.tensor
) -> None:
    hidden, gate, grad_gate_ptr, grad_up_ptr = tensors
    PIECES: gl.constexpr = 2 * len(strips)
    # Loads run this many pieces ahead of their use, since no other warps are there to hide the wait for memory.
    AHEAD: gl.constexpr = 4
    saved: gl.tuple = ()
    for piece in gl.static_range(PIECES + AHEAD):
        if piece < PIECES:
            at, inside = _place(piece, row, column, rows, width)
            gates = gl.load(gate + at, inside, eviction_policy=EVICT)
            saved += ((gates, gl.load(hidden + at, inside, eviction_policy=EVICT)),)
        if piece >= AHEAD:
            at, inside = _place(piece - AHEAD, row, column, rows, width)
            grad_out = strips[(piece - AHEAD) // 2][(piece - AHEAD) % 2]
            grad_gate, grad_up = gated_grads(grad_out, saved[piece - AHEAD][0], saved[piece - AHEAD][1], True)
            gl.store(grad_gate_ptr + at, grad_gate, inside, eviction_policy=EVICT)
            gl.store(grad_up_ptr + at, grad_up, inside, eviction_policy=EVICT)


@gluon.jit
def store_exponentials(
    strips: gl.tuple,
    tensors: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    across: gl.tensor,
) -> None:
    """Also each row's sum and largest logit within this tile, and the logit of its label.

    A bias may follow the six tensors, and a soft cap the bias. What is stored then holds the cap's slope too.
    """
    exponentials, labels, shifts, chosen, sums, maxima = tensors[:6]
    if len(tensors) > 6:
        biases = (
            gl.load(tensors[6] + column, column < width),
            gl.load(tensors[6] + column + PART, column + PART < width),
        )
    if len(tensors) > 7:
        cap = gl.load(tensors[7])
        steepness = 2 * LOG2_E / cap
    given: gl.tuple = ()
    for strip in gl.static_range(len(strips)):
        line = row + strip * STRIP_ROWS
        given += ((gl.load(labels + line, line < rows).to(gl.int32), gl.load(shifts + line, line < rows)),)
    for strip in gl.static_range(len(strips)):
        line, label, shift = row + strip * STRIP_ROWS, given[strip][0][:, None], given[strip][1][:, None]
        for part in gl.static_range(2):
            at, inside = _place(2 * strip + part, row, column, rows, width)
            logits, slope = strips[strip][part].to(gl.float32), 1.0
            if len(tensors) > 6:
                logits += biases[part]
            if len(tensors) > 7:
                tanh = 1 - 2 / (gl.exp2(logits * steepness) + 1)
                logits, slope = gl.where(biases[part] > -float("inf"), cap * tanh, -float("inf")), 1 - tanh * tanh
            logits = gl.where(inside, logits, -float("inf"))
            values = gl.exp2((logits - shift) * LOG2_E)
            gl.store(exponentials + at, values * slope, inside, eviction_policy=EVICT)
            gl.store(chosen + line[:, None] + 0 * column, logits, inside & (column + part * PART == label))
            if part == 0:
                total, largest = values, logits
            else:
                total, largest = total + values, gl.maximum(largest, logits)
        at = across.to(gl.int64) * rows + line
        gl.store(sums + at, gl.sum(total, 1), line < rows)
        gl.store(maxima + at, gl.max(largest, 1), line < rows)
