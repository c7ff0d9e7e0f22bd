"""The kernels before and after the one of hopper_attention_grads.py, and the formats that they share with it.

A record holds what that kernel needs of 64 queries. The sums are the queries' gradient in float32, as squares of
64 columns by 64 queries. They lie in the order in which threads hold them, so that each access is 16 bytes wide.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from runner.optimize.kernels.hopper_attention_parts import TILE, line_of, new_tiles, send, sums_layout, wait_until_sent

ROW_STEP = gl.constexpr(8)
"""Strides come in steps of this many elements, so that Triton knows their alignment."""
SQUARE = gl.constexpr(64 * 64)
RECORD = gl.constexpr(4 * 64)
# A record's fields. A fourth fills it up to a power of two.
LOG_TOTALS, DELTAS, DRAWS = map(gl.constexpr, range(3))
IN_FOURS = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def as_held(square: gl.tensor) -> gl.tensor:
    flat = square.reshape(4, 2, 8, 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(SQUARE)
    return gl.convert_layout(flat, IN_FOURS, assert_trivial=True)


@gluon.jit
def as_square(flat: gl.tensor) -> gl.tensor:
    square = flat.reshape(8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(TILE, TILE)
    return gl.convert_layout(square, sums_layout(TILE), assert_trivial=True)


@gluon.jit
def square_at(sums: gl.tensor, number: gl.tensor) -> gl.tensor:
    return sums + number.to(gl.int64) * SQUARE + gl.arange(0, SQUARE, IN_FOURS)


@gluon.jit
def field_of(records: gl.shared_memory_descriptor, stage: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    return line_of(records, stage, FIELD, TILE).load(gl.SliceLayout(0, sums_layout(TILE)))[None, :]


@gluon.jit
def _place(heads: gl.tensor, length: gl.tensor) -> gl.tuple:
    """The batch, the head, the first query, and the number of the tile among all."""
    tiles, line = gl.cdiv(length, TILE), gl.program_id(0) // heads
    batch, head, tile = line // tiles, gl.program_id(0) % heads, line % tiles
    return batch, head, tile * TILE, (batch * heads + head) * tiles + tile


@gluon.jit
def _load_rows(tensor: gl.tensor, strides: gl.tuple, index: gl.tuple, inside: gl.tensor) -> gl.tensor:
    batch, head, row, column = index
    line = batch.to(gl.int64) * strides[0] + head.to(gl.int64) * strides[1] + row.to(gl.int64) * strides[2]
    return gl.load(tensor + line * ROW_STEP + column, inside, 0.0).to(gl.float32)


@gluon.jit(do_not_specialize=["heads", "length"])
def attention_records_kernel(
    out: gl.tensor,
    grad_out: gl.tensor,
    log_totals: gl.tensor,
    draws: gl.tensor,
    deltas: gl.tensor,
    records: gl.tensor,
    sums: gl.tensor,
    boost: gl.tensor,
    out_strides: gl.tuple,
    grad_strides: gl.tuple,
    heads: gl.tensor,
    length: gl.tensor,
    WIDTH: gl.constexpr,
    PADDED: gl.constexpr,
) -> None:
    """Fills `records` and `deltas`, and clears `sums`. A query past the end gets weights of zero."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    batch, head, first, tile = _place(heads, length)
    within, column = gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT)), gl.arange(0, PADDED, gl.SliceLayout(0, LAYOUT))
    is_query, at = first + within < length, (batch * heads + head).to(gl.int64) * length + first + within
    index, inside = (
        (batch, head, first + within[:, None], column[None, :]),
        is_query[:, None] & (column < WIDTH)[None, :],
    )
    product = _load_rows(out, out_strides, index, inside) * _load_rows(grad_out, grad_strides, index, inside)
    record = records + tile.to(gl.int64) * RECORD
    gl.store(record + LOG_TOTALS * TILE + within, gl.load(log_totals + at, is_query, float("inf")))
    if draws is not None:
        gl.store(record + DRAWS * TILE + within, gl.load(draws + at, is_query, 0).to(gl.float32, bitcast=True))
    delta = gl.sum(product, 1) / boost
    gl.store(deltas + at, delta, is_query)
    gl.store(record + DELTAS * TILE + within, delta)
    if sums is not None:
        for part in gl.static_range(PADDED // TILE):
            gl.store(square_at(sums, tile * (PADDED // TILE) + part), 0.0)


@gluon.jit
def attention_query_sums_kernel(
    sums: gl.tensor, grad_query: tma.tensor_descriptor, factor: gl.tensor, PARTS: gl.constexpr
) -> None:
    batch, head, first, tile = _place(grad_query.shape[1], grad_query.shape[2])
    staged = new_tiles(grad_query, PARTS)
    for part in gl.static_range(PARTS):
        total = as_square(gl.load(square_at(sums, tile * PARTS + part))) * factor
        send(grad_query, (batch, head, first, part * TILE), total.permute(1, 0), staged.index(part))
    wait_until_sent()
    staged._keep_alive()
