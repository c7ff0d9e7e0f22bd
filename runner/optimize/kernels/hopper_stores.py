"""What the finishing warps of a Hopper matmul do with half a tile, held as strips of rows, in two parts each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from runner.optimize.kernels.activations import LOG2_E, activate, is_kept
from runner.optimize.kernels.swiglu import gated, gated_grads, largest_slope

# The rows that the finishing warps work on at a time: what their registers hold.
STRIP_ROWS = gl.constexpr(8)
PART = gl.constexpr(128)
# What streams through must not push the operands out of the cache.
EVICT = gl.constexpr("evict_first")


@gluon.jit
def store_gated(
    strips: gl.tuple,
    tensors: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    ACTIVATION: gl.constexpr,
) -> None:
    hidden, gate = tensors[:2]
    largest = gl.zeros_like(strips[0][0], dtype=gl.float32)
    slope_amax = largest
    for strip in gl.static_range(len(strips)):
        at, inside = _place(2 * strip, row, column, rows, width)
        values = gated(strips[strip][0], strips[strip][1], ACTIVATION)
        gl.store(gate + at, strips[strip][0], inside, eviction_policy=EVICT)
        gl.store(hidden + at, values, inside, eviction_policy=EVICT)
        largest = gl.maximum(largest, gl.abs(values))
        slope_amax = gl.maximum(slope_amax, largest_slope(strips[strip][0], strips[strip][1]))
    # For a float8 cast, as in swiglu_kernel.
    if len(tensors) > 2:
        gl.atomic_max(tensors[2], gl.max(gl.max(largest, 1), 0), sem="relaxed")
        gl.atomic_max(tensors[3], gl.max(gl.max(slope_amax, 1), 0), sem="relaxed")


@gluon.jit
def _place(
    piece: gl.constexpr, row: gl.tensor, column: gl.tensor, rows: gl.tensor, width: gl.tensor, WIDTHS: gl.constexpr = 1
) -> gl.tuple:
    line, lane = row[:, None] + piece // 2 * STRIP_ROWS, column + piece % 2 * PART
    return line.to(gl.int64) * (WIDTHS * width) + lane, (line < rows) & (lane < width)


@gluon.jit
def store_grads(
    strips: gl.tuple,
    tensors: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    ACTIVATION: gl.constexpr,
) -> None:
    """A row of `grads` gets the gradient of gate, and then that of up."""
    hidden, gate, grads = tensors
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
            at, inside = _place(piece - AHEAD, row, column, rows, width, 2)
            grad_out = strips[(piece - AHEAD) // 2][(piece - AHEAD) % 2]
            grad_gate, grad_up = gated_grads(
                grad_out, saved[piece - AHEAD][0], saved[piece - AHEAD][1], True, ACTIVATION
            )
            gl.store(grads + at, grad_gate, inside, eviction_policy=EVICT)
            gl.store(grads + width + at, grad_up, inside, eviction_policy=EVICT)


@gluon.jit
def store_plain(
    strips: gl.tuple, tensors: gl.tuple, row: gl.tensor, column: gl.tensor, rows: gl.tensor, width: gl.tensor
) -> None:
    for piece in gl.static_range(2 * len(strips)):
        at, inside = _place(piece, row, column, rows, width)
        gl.store(tensors[0] + at, strips[piece // 2][piece % 2], inside)


@gluon.jit
def store_activated(
    strips: gl.tuple,
    tensors: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    ACTIVATION: gl.constexpr,
) -> None:
    """The activation of the product and the bias, and its slope. Both are after dropout, if there are draws."""
    hidden, slopes, bias = tensors[:3]
    DROPS: gl.constexpr = len(tensors) > 3
    # No load can be moved past a store, so all come first.
    biases = (gl.load(bias + column, column < width), gl.load(bias + column + PART, column + PART < width))
    if DROPS:
        draws: gl.tuple = ()
        for strip in gl.static_range(len(strips)):
            line = row[:, None] + strip * STRIP_ROWS
            draws += (gl.load(tensors[3] + line, line < rows),)
    for part in gl.static_range(2):
        lane, added = column + part * PART, biases[part].to(gl.float32)
        if DROPS:
            column_draws = gl.load(tensors[4] + lane, lane < width)
        for strip in gl.static_range(len(strips)):
            at, inside = _place(2 * strip + part, row, column, rows, width)
            values, slope = activate(strips[strip][part].to(gl.float32) + added, ACTIVATION)
            if DROPS:
                boost = gl.where(is_kept(draws[strip], column_draws, tensors[5]), tensors[6], 0.0)
                values, slope = values * boost, slope * boost
            gl.store(hidden + at, values, inside, eviction_policy=EVICT)
            gl.store(slopes + at, slope, inside, eviction_policy=EVICT)


@gluon.jit
def store_sloped(
    strips: gl.tuple,
    tensors: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    half: gl.tensor,
) -> None:
    """The product times the slopes. Row `half` of `sums` gets its sums by column, for the gradient of the bias."""
    grads, slopes, sums = tensors
    saved: gl.tuple = ()
    for piece in gl.static_range(2 * len(strips)):
        at, inside = _place(piece % len(strips) * 2 + piece // len(strips), row, column, rows, width)
        saved += (gl.load(slopes + at, inside, 0.0, eviction_policy=EVICT),)
    for part in gl.static_range(2):
        total = gl.zeros_like(strips[0][0], dtype=gl.float32)
        for strip in gl.static_range(len(strips)):
            at, inside = _place(2 * strip + part, row, column, rows, width)
            values = strips[strip][part].to(gl.float32) * saved[part * len(strips) + strip].to(gl.float32)
            gl.store(grads + at, values, inside, eviction_policy=EVICT)
            total += values
        lane = column + part * PART
        gl.store(sums + half.to(gl.int64) * width + lane, gl.sum(total, 0)[None, :], lane < width)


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
