"""What the finishing warps of a Hopper matmul do with half a tile, held as strips of rows, in two parts each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from runner.optimize.kernels.activations import LOG2_E, activate, inverse, is_kept
from runner.optimize.kernels.swiglu import gated, gated_grads, largest_slope, nonzero

# The rows that the finishing warps work on at a time: what their registers hold.
STRIP_ROWS = gl.constexpr(8)
PART = gl.constexpr(128)
PIECES = gl.constexpr(16)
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
        gates = nonzero(strips[strip][0])
        values = gated(gates, strips[strip][1], ACTIVATION, True)
        gl.store(gate + at, gates, inside, eviction_policy=EVICT)
        gl.store(hidden + at, values, inside, eviction_policy=EVICT)
        largest = gl.maximum(largest, gl.abs(values))
        slope_amax = gl.maximum(slope_amax, largest_slope(gates, strips[strip][1]))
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
def load_pieces(matrix: gl.tensor, row: gl.tensor, column: gl.tensor, rows: gl.tensor, width: gl.tensor) -> gl.tuple:
    """Of half a tile. A load queues behind the operands' copies for microseconds, so it starts early."""
    found: gl.tuple = ()
    for piece in gl.static_range(PIECES):
        at, inside = _place(piece, row, column, rows, width)
        found += (gl.load(matrix + at, inside, 0.0, eviction_policy=EVICT),)
    return found


@gluon.jit
def store_grads(
    strips: gl.tuple,
    hidden: gl.tuple,
    gates: gl.tuple,
    grads: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    ACTIVATION: gl.constexpr,
) -> None:
    """A row of the result is gate's gradient, then up's."""
    for strip in gl.static_range(len(strips)):
        for part in gl.static_range(2):
            at, inside = _place(2 * strip + part, row, column, rows, width, 2)
            gate = gates[strip][part].to(gl.float32)
            grad_gate, grad_up = gated_grads(strips[strip][part], gate, hidden[strip][part], True, ACTIVATION, True)
            gl.store(grads + at, grad_gate, inside, eviction_policy=EVICT)
            gl.store(grads + width + at, grad_up, inside, eviction_policy=EVICT)


@gluon.jit
def store_plain(
    strips: gl.tuple,
    added: gl.tuple,
    biases: gl.tuple,
    result: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
) -> None:
    for piece in gl.static_range(2 * len(strips)):
        at, inside = _place(piece, row, column, rows, width)
        values = strips[piece // 2][piece % 2]
        if len(biases):
            values += biases[piece % 2]
        gl.store(result + at, values + added[piece] if len(added) else values, inside)


@gluon.jit
def load_by_column(vector: gl.tensor, column: gl.tensor, width: gl.tensor, OUTSIDE: gl.constexpr = 0) -> gl.tuple:
    first = gl.load(vector + column, column < width, OUTSIDE)
    return first, gl.load(vector + column + PART, column + PART < width, OUTSIDE)


@gluon.jit
def load_by_row(vector: gl.tensor, row: gl.tensor, rows: gl.tensor) -> gl.tuple:
    """For each strip of half a tile."""
    found: gl.tuple = ()
    for strip in gl.static_range(PIECES // 2):
        line = row[:, None] + strip * STRIP_ROWS
        found += (gl.load(vector + line, line < rows),)
    return found


@gluon.jit
def store_activated(
    strips: gl.tuple,
    biases: gl.tuple,
    row_draws: gl.tuple,
    column_draws: gl.tuple,
    tensors: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    ACTIVATION: gl.constexpr,
) -> None:
    """The activation of the product and the bias, and its slope. Both are after dropout, if there are draws."""
    for strip in gl.static_range(len(strips)):
        for part in gl.static_range(2):
            at, inside = _place(2 * strip + part, row, column, rows, width)
            values, slope = activate(strips[strip][part].to(gl.float32) + biases[part], ACTIVATION, True)
            if len(row_draws):
                boost = gl.where(is_kept(row_draws[strip], column_draws[part], tensors[5]), tensors[6], 0.0)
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
    labels: gl.tuple,
    shifts: gl.tuple,
    biases: gl.tuple,
    tensors: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    across: gl.tensor,
) -> None:
    """Also each row's sum and largest logit within this tile, and the logit of its label.

    A bias follows the six tensors, and a soft cap may follow the bias. What is stored then holds the cap's slope too.
    """
    exponentials, _, _, chosen, sums, maxima = tensors[:6]
    if len(tensors) > 7:
        cap = gl.load(tensors[7])
        steepness = 2 * LOG2_E / cap
    for strip in gl.static_range(len(strips)):
        line, label = row + strip * STRIP_ROWS, labels[strip].to(gl.int32) - column
        for part in gl.static_range(2):
            at, inside = _place(2 * strip + part, row, column, rows, width)
            logits, slope = strips[strip][part].to(gl.float32) + biases[part], 1.0
            if len(tensors) > 7:
                tanh = 1 - 2 * inverse(gl.exp2(logits * steepness) + 1, True)
                logits, slope = gl.where(biases[part] > -float("inf"), cap * tanh, -float("inf")), 1 - tanh * tanh
            values = gl.exp2((logits - shifts[strip]) * LOG2_E)
            gl.store(exponentials + at, values * slope, inside, eviction_policy=EVICT)
            gl.store(chosen + line[:, None] + 0 * column, logits, inside & (label == part * PART))
            if part == 0:
                total, largest = values, logits
            else:
                total, largest = total + values, gl.maximum(largest, logits)
        at = across.to(gl.int64) * rows + line
        gl.store(sums + at, gl.sum(total, 1), line < rows)
        gl.store(maxima + at, gl.max(largest, 1), line < rows)
