"""What the finishing warps of a Hopper matmul do with half a tile, held as strips of rows, in two parts each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from runner.optimize.kernels.activations import LOG2_E, activate, is_kept
from runner.optimize.kernels.swiglu import gated, gated_grads, largest_slope

# The rows that the finishing warps work on at a time: what their registers hold.
STRIP_ROWS = gl.constexpr(8)
PART = gl.constexpr(128)
PIECES = gl.constexpr(16)
# The gradient of a gate loads this many pieces ahead of their use. More would spill registers.
AHEAD = gl.constexpr(4)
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
def load_pieces(
    matrices: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    FIRST: gl.constexpr,
    END: gl.constexpr,
    OUTSIDE: gl.constexpr,
) -> gl.tuple:
    """These pieces of each matrix. A load queues behind the operands' copies for microseconds, so it starts early."""
    found: gl.tuple = ()
    for piece in gl.static_range(FIRST, END):
        at, inside = _place(piece, row, column, rows, width)
        for each in gl.static_range(len(matrices)):
            found += (gl.load(matrices[each] + at, inside, OUTSIDE, eviction_policy=EVICT),)
    return found


@gluon.jit
def store_grads(
    strips: gl.tuple,
    saved: gl.tuple,
    tensors: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    ACTIVATION: gl.constexpr,
) -> None:
    """`saved` is the first pieces of hidden and gate. A row of the result is gate's gradient, then up's."""
    for piece in gl.static_range(PIECES):
        at, inside = _place(piece, row, column, rows, width, 2)
        grad_gate, grad_up = gated_grads(
            strips[piece // 2][piece % 2], saved[2 * piece + 1], saved[2 * piece], True, ACTIVATION
        )
        if piece + AHEAD < PIECES:
            saved += load_pieces(tensors[:2], row, column, rows, width, piece + AHEAD, piece + AHEAD + 1, None)
        gl.store(tensors[2] + at, grad_gate, inside, eviction_policy=EVICT)
        gl.store(tensors[2] + width + at, grad_up, inside, eviction_policy=EVICT)


@gluon.jit
def store_plain(
    strips: gl.tuple, tensors: gl.tuple, row: gl.tensor, column: gl.tensor, rows: gl.tensor, width: gl.tensor
) -> None:
    for piece in gl.static_range(2 * len(strips)):
        at, inside = _place(piece, row, column, rows, width)
        gl.store(tensors[0] + at, strips[piece // 2][piece % 2], inside)


@gluon.jit
def load_by_column(vector: gl.tensor, column: gl.tensor, width: gl.tensor) -> gl.tuple:
    return gl.load(vector + column, column < width), gl.load(vector + column + PART, column + PART < width)


@gluon.jit
def load_draws(tensors: gl.tuple, row: gl.tensor, column: gl.tensor, rows: gl.tensor, width: gl.tensor) -> gl.tuple:
    """Of dropout, for both parts' columns and then for each strip's rows."""
    draws = load_by_column(tensors[4], column, width)
    for strip in gl.static_range(PIECES // 2):
        line = row[:, None] + strip * STRIP_ROWS
        draws += (gl.load(tensors[3] + line, line < rows),)
    return draws


@gluon.jit
def store_activated(
    strips: gl.tuple,
    biases: gl.tuple,
    draws: gl.tuple,
    tensors: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    ACTIVATION: gl.constexpr,
) -> None:
    """The activation of the product and the bias, and its slope. Both are after dropout, if there are draws."""
    for part in gl.static_range(2):
        added = biases[part].to(gl.float32)
        for strip in gl.static_range(len(strips)):
            at, inside = _place(2 * strip + part, row, column, rows, width)
            values, slope = activate(strips[strip][part].to(gl.float32) + added, ACTIVATION)
            if len(draws):
                boost = gl.where(is_kept(draws[2 + strip], draws[part], tensors[5]), tensors[6], 0.0)
                values, slope = values * boost, slope * boost
            gl.store(tensors[0] + at, values, inside, eviction_policy=EVICT)
            gl.store(tensors[1] + at, slope, inside, eviction_policy=EVICT)


@gluon.jit
def store_sloped(
    strips: gl.tuple,
    slopes: gl.tuple,
    totals: gl.tuple,
    grads: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
) -> gl.tuple:
    """The product times the slopes. Gives each part's `totals` with those added, for the gradient of a bias."""
    found: gl.tuple = ()
    for part in gl.static_range(2):
        total = totals[part]
        for strip in gl.static_range(len(strips)):
            at, inside = _place(2 * strip + part, row, column, rows, width)
            values = strips[strip][part] * slopes[2 * strip + part]
            gl.store(grads + at, values, inside, eviction_policy=EVICT)
            total += values.to(gl.float32)
        found += (total,)
    return found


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
        biases = load_by_column(tensors[6], column, width)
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
