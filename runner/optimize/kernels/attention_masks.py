"""Reads a dense attention mask once, and leaves what the attention kernels need to skip its empty parts.

Windows, padding and packed documents all arrive as dense masks, so nothing here asks which of them a mask is.
"""

import triton
import triton.language as tl

SPAN_ROWS = tl.constexpr(64)
WORD = tl.constexpr(32)
FAR = tl.constexpr(2**30)
# What is padded to this holds the largest tile of any kernel.
PADDING = tl.constexpr(128)
# A key that a bias puts this far below its row's best has a weight of exactly zero, unless scores are as far apart.
OUT_OF_REACH = tl.constexpr(-60000.0)


@triton.jit
def _word_at(plane: tl.tensor, word: tl.tensor, row: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    words = tl.cdiv(columns, PADDING) * (PADDING // WORD)
    return (plane.to(tl.int64) * words + word) * (tl.cdiv(rows, PADDING) * PADDING) + row


@triton.jit
def unpack(
    bits: tl.tensor,
    plane: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Whether each of these rows sees each column from `first` on."""
    column = tl.arange(0, COLUMNS)[None, :]
    words = tl.load(bits + _word_at(plane, first // WORD, row, rows, columns))[:, None]
    for word in tl.static_range(1, COLUMNS // WORD):
        later = tl.load(bits + _word_at(plane, first // WORD + word, row, rows, columns))[:, None]
        words = tl.where(column // WORD == word, later, words)
    return words & (1 << column % WORD) != 0


@triton.jit
def span_of(spans: tl.tensor, plane: tl.tensor, first: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Spans count their start back from FAR, so that both ends grow from zero by a maximum."""
    at = spans + 2 * (plane * tl.cdiv(rows, PADDING) * (PADDING // SPAN_ROWS) + first // SPAN_ROWS)
    before, end = tl.load(at), tl.load(at + 1)
    if ROWS > SPAN_ROWS:
        before, end = tl.maximum(before, tl.load(at + 2)), tl.maximum(end, tl.load(at + 3))
    return -before + FAR, end


@triton.jit
def _widen(spans: tl.tensor, block: tl.tensor, start: tl.tensor, end: tl.tensor) -> None:
    tl.atomic_max(spans + 2 * block, -start + FAR, sem="relaxed")
    tl.atomic_max(spans + 2 * block + 1, end, sem="relaxed")


@triton.jit
def _pack(
    bits: tl.tensor,
    visible: tl.tensor,
    plane: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    WORDS: tl.constexpr = SPAN_ROWS // WORD
    words = tl.sum(visible.reshape(SPAN_ROWS, WORDS, WORD) << tl.arange(0, WORD)[None, None, :], 2)
    word = first // WORD + tl.arange(0, WORDS)[None, :]
    tl.store(bits + _word_at(plane, word, row[:, None], rows, columns), words)


@triton.jit
def summarise_mask_kernel(
    mask: tl.tensor,
    best: tl.tensor,
    query_bits: tl.tensor,
    key_bits: tl.tensor,
    query_spans: tl.tensor,
    key_spans: tl.tensor,
    strides: tl.tuple,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
) -> None:
    """One tile of a boolean mask, or of a bias whose rows have the maxima `best`. A bias gets no bits.

    The results start as zeros.
    """
    down = tl.cdiv(queries, PADDING) * (PADDING // SPAN_ROWS)
    across = tl.cdiv(keys, PADDING) * (PADDING // SPAN_ROWS)
    tiles_down, tiles_across, tile = tl.cdiv(queries, SPAN_ROWS), tl.cdiv(keys, SPAN_ROWS), tl.program_id(0)
    plane = tile // (tiles_down * tiles_across)
    first_query, first_key = tile // tiles_across % tiles_down * SPAN_ROWS, tile % tiles_across * SPAN_ROWS
    query, key = first_query + tl.arange(0, SPAN_ROWS), first_key + tl.arange(0, SPAN_ROWS)
    inside = (query < queries)[:, None] & (key < keys)[None, :]
    corner = mask + (plane // heads).to(tl.int64) * strides[0] + (plane % heads).to(tl.int64) * strides[1]
    values = tl.load(corner + query.to(tl.int64)[:, None] * strides[2] + key[None, :] * strides[3], inside, 0)
    if best is None:
        visible = (values != 0).to(tl.int32)
    else:
        tops = tl.load(best + plane.to(tl.int64) * queries + query, query < queries, 0).to(tl.float32)
        visible = (inside & ~(values.to(tl.float32) - tops[:, None] < OUT_OF_REACH)).to(tl.int32)
    if tl.max(visible) != 0:
        if best is None:
            _pack(query_bits, visible, plane, query, first_key, queries, keys)
            _pack(key_bits, visible.T, plane, key, first_query, keys, queries)
        _widen(query_spans, plane * down + first_query // SPAN_ROWS, first_key, tl.minimum(first_key + SPAN_ROWS, keys))
        last_query = tl.minimum(first_query + SPAN_ROWS, queries)
        _widen(key_spans, plane * across + first_key // SPAN_ROWS, first_query, last_query)
