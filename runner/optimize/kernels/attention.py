"""Flash attention with a mask, a bias and its gradient, dropout, soft-capping and sinks.

Tensors come as TMA descriptors of (batch, heads, length, width), which read zeros past each end. A mask comes as bits,
and `spans` gives each 64 rows the range of columns in which they see anything: see attention_masks.py.
"""

import triton
import triton.language as tl

from runner.optimize.kernels.activations import LOG2_E, is_kept, tanh
from runner.optimize.kernels.attention_masks import span_of, unpack

HIDDEN = tl.constexpr(-float("inf"))


@triton.jit
def _tile(tensor: tl.tensor, batch: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor = 0) -> tl.tensor:
    return tensor.load([batch, head, row, column]).reshape(tensor.block_shape[2], tensor.block_shape[3])


@triton.jit
def _store(tensor: tl.tensor, batch: tl.tensor, head: tl.tensor, row: tl.tensor, values: tl.tensor) -> None:
    tensor.store([batch, head, row, 0], values.to(tensor.dtype).reshape(1, 1, values.shape[0], values.shape[1]))


@triton.jit
def _along(vectors: tl.tensor, plane: tl.tensor, at: tl.tensor, length: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    pointers = vectors + plane.to(tl.int64) * length + at
    return tl.load(pointers, at < length, 0) if RAGGED else tl.load(pointers)


@triton.jit
def _place(sizes: tl.tuple, blocks: tl.tensor) -> tl.tuple:
    """The programs of one head run together, so that its keys and values stay in the cache."""
    heads, group, _, _, mask_batches, mask_heads = sizes
    plane, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    batch, head = plane // heads, plane % heads
    return block, (plane, batch, head, head // group, batch % mask_batches, head % mask_heads)


@triton.jit
def _scores(
    products: tl.tensor,
    place: tl.tuple,
    sizes: tl.tuple,
    extras: tl.tuple,
    first_query: tl.tensor,
    first_key: tl.tensor,
    BY_KEY: tl.constexpr,
    CAUSAL: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """Scores, the factor that they still need, and their slope. With BY_KEY, each row is a key's."""
    bias, bits, scale, cap = extras[0], extras[1], extras[2], extras[3]
    scores, factor, slope = products, scale, 1.0
    if cap is not None:
        capped = tanh(products * (scale / cap))
        scores, factor, slope = capped, cap, 1.0 - capped * capped
    if bias is not None:
        added = _tile(bias, place[4], place[5], first_query, first_key)
        scores, factor = scores * factor + (added.T if BY_KEY else added).to(tl.float32), 1.0
    down, across = tl.arange(0, products.shape[0]), tl.arange(0, products.shape[1])
    query = first_query + (across[None, :] if BY_KEY else down[:, None])
    key = first_key + (down[:, None] if BY_KEY else across[None, :])
    if bits is not None:
        plane = place[4] * sizes[5] + place[5]
        if BY_KEY:
            visible = unpack(bits, plane, first_key + down, first_query, sizes[3], sizes[2], products.shape[1])
        else:
            visible = unpack(bits, plane, first_query + down, first_key, sizes[2], sizes[3], products.shape[1])
        scores = tl.where(visible, scores, HIDDEN)
    elif RAGGED:
        scores = tl.where(key < sizes[3], scores, HIDDEN)
    if CAUSAL:
        scores = tl.where(key <= query, scores, HIDDEN)
    return scores, factor, slope


@triton.jit
def _weights(
    scores: tl.tensor, factor: tl.tensor, top: tl.tensor, log_total: tl.tensor, BIASED: tl.constexpr
) -> tl.tensor:
    # A bias may be the least float, which must be subtracted before anything multiplies it.
    if BIASED:
        return tl.exp2((scores - top) * LOG2_E - log_total)
    return tl.exp2(scores * (factor * LOG2_E) - log_total)


@triton.jit
def _keys_of(
    first: tl.tensor,
    spans: tl.tensor,
    place: tl.tuple,
    sizes: tl.tuple,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    """Where these queries' keys start, where the tiles start that an edge cuts, and where they end."""
    start, end = 0, sizes[3]
    if spans is not None:
        start, end = span_of(spans, place[4] * sizes[5] + place[5], first, sizes[2], QUERIES)
        start = start // KEYS * KEYS
    edge = end
    if CAUSAL:
        edge, end = tl.minimum(end, first), tl.minimum(end, first + QUERIES)
    return start, tl.maximum(edge // KEYS * KEYS, start), end


@triton.jit
def attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    tops: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    bias: tl.tensor,
    bits: tl.tensor,
    spans: tl.tensor,
    query_draws: tl.tensor,
    key_draws: tl.tensor,
    threshold: tl.tensor,
    boost: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    sizes: tl.tuple,
    CAUSAL: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """`log_totals` gets the log2 of each row's sum of exp(score - top). With no bias, `tops` are 0."""
    QUERIES: tl.constexpr = query.block_shape[2]
    KEYS: tl.constexpr = key.block_shape[2]
    WIDTH: tl.constexpr = value.block_shape[3]
    EDGED: tl.constexpr = CAUSAL or (RAGGED and bits is None)
    blocks = tl.cdiv(sizes[2], QUERIES)
    block, place = _place(sizes, blocks)
    plane, batch, head, key_head = place[0], place[1], place[2], place[3]
    first = (blocks - 1 - block) * QUERIES
    rows = first + tl.arange(0, QUERIES)
    queries = _tile(query, batch, head, first)
    top = tl.full((QUERIES,), HIDDEN, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:
        top, total = total + tl.load(sinks + head).to(tl.float32), total + 1.0
    result = tl.zeros((QUERIES, WIDTH), tl.float32)
    if query_draws is not None:
        draws = _along(query_draws, plane, rows, sizes[2], RAGGED)[:, None]
    start, edge, end = _keys_of(first, spans, place, sizes, QUERIES, KEYS, CAUSAL)
    for AT_EDGE in tl.static_range(1 + EDGED):
        for at in range(edge if AT_EDGE else start, edge if EDGED and not AT_EDGE else end, KEYS):
            products = tl.dot(queries, _tile(key, batch, key_head, at).T)
            scores, factor, _ = _scores(
                products,
                place,
                sizes,
                (bias, bits, scale, cap),
                first,
                at,
                False,
                CAUSAL and AT_EDGE,
                RAGGED and AT_EDGE,
            )
            higher = tl.maximum(top, tl.max(scores, 1) * factor)
            shift = tl.where(higher == HIDDEN, 0.0, higher)
            below = shift[:, None]
            weights = _weights(scores, factor, below, below * LOG2_E if bias is None else 0.0, bias is not None)
            decay = tl.exp2((top - shift) * LOG2_E)
            top, total = higher, total * decay + tl.sum(weights, 1)
            if query_draws is not None:
                others = _along(key_draws, plane, at + tl.arange(0, KEYS), sizes[3], RAGGED)[None, :]
                weights = tl.where(is_kept(draws, others, threshold), weights, 0.0)
            result = tl.dot(weights.to(value.dtype), _tile(value, batch, key_head, at), result * decay[:, None])
    # A row that sees nothing gives zeros, as in torch.
    top, total = tl.where(total == 0, 0.0, top), tl.where(total == 0, 1.0, total)
    _store(out, batch, head, first, result * (boost / total)[:, None])
    log_total = tl.log2(total)
    if bias is None:
        top, log_total = top * 0.0, log_total + top * LOG2_E
    tl.store(tops + plane.to(tl.int64) * sizes[2] + rows, top, rows < sizes[2])
    tl.store(log_totals + plane.to(tl.int64) * sizes[2] + rows, log_total, rows < sizes[2])


@triton.jit
def attention_query_grad_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    grad_out: tl.tensor,
    grad_query: tl.tensor,
    grad_scores: tl.tensor,
    tops: tl.tensor,
    log_totals: tl.tensor,
    deltas: tl.tensor,
    bias: tl.tensor,
    bits: tl.tensor,
    spans: tl.tensor,
    query_draws: tl.tensor,
    key_draws: tl.tensor,
    threshold: tl.tensor,
    boost: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    sizes: tl.tuple,
    CAUSAL: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """Also fills `deltas`, each row's product of out and its gradient, and `grad_scores`, both without the boost."""
    QUERIES: tl.constexpr = query.block_shape[2]
    KEYS: tl.constexpr = key.block_shape[2]
    EDGED: tl.constexpr = CAUSAL or (RAGGED and bits is None)
    blocks = tl.cdiv(sizes[2], QUERIES)
    block, place = _place(sizes, blocks)
    plane, batch, head, key_head = place[0], place[1], place[2], place[3]
    first = (blocks - 1 - block) * QUERIES
    rows = first + tl.arange(0, QUERIES)
    grads = _tile(grad_out, batch, head, first)
    delta = tl.sum(grads.to(tl.float32) * _tile(out, batch, head, first).to(tl.float32), 1) / boost
    tl.store(deltas + plane.to(tl.int64) * sizes[2] + rows, delta, rows < sizes[2])
    queries = _tile(query, batch, head, first)
    top = _along(tops, plane, rows, sizes[2], RAGGED)[:, None]
    log_total = _along(log_totals, plane, rows, sizes[2], RAGGED)[:, None]
    if query_draws is not None:
        draws = _along(query_draws, plane, rows, sizes[2], RAGGED)[:, None]
    result = tl.zeros(queries.shape, tl.float32)
    start, edge, end = _keys_of(first, spans, place, sizes, QUERIES, KEYS, CAUSAL)
    for AT_EDGE in tl.static_range(1 + EDGED):
        for at in range(edge if AT_EDGE else start, edge if EDGED and not AT_EDGE else end, KEYS):
            keys = _tile(key, batch, key_head, at)
            products = tl.dot(queries, keys.T)
            grad_weights = tl.dot(grads, _tile(value, batch, key_head, at).T)
            scores, factor, slope = _scores(
                products,
                place,
                sizes,
                (bias, bits, scale, cap),
                first,
                at,
                False,
                CAUSAL and AT_EDGE,
                RAGGED and AT_EDGE,
            )
            if query_draws is not None:
                others = _along(key_draws, plane, at + tl.arange(0, KEYS), sizes[3], RAGGED)[None, :]
                grad_weights = tl.where(is_kept(draws, others, threshold), grad_weights, 0.0)
            grad = _weights(scores, factor, top, log_total, bias is not None) * (grad_weights - delta[:, None])
            if grad_scores is not None:
                grad_scores.store([batch, head, first, at], grad.to(grad_scores.dtype).reshape(1, 1, QUERIES, KEYS))
            result = tl.dot((grad * slope).to(key.dtype), keys, result)
    _store(grad_query, batch, head, first, result * (scale * boost))
    if grad_scores is not None:
        nothing = tl.zeros((1, 1, QUERIES, KEYS), grad_scores.dtype)
        for at in range(0, sizes[3], KEYS):
            if (at < start) | (at >= end):
                grad_scores.store([batch, head, first, at], nothing)


@triton.jit
def attention_key_grad_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad_out: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    tops: tl.tensor,
    log_totals: tl.tensor,
    deltas: tl.tensor,
    bias: tl.tensor,
    bits: tl.tensor,
    spans: tl.tensor,
    query_draws: tl.tensor,
    key_draws: tl.tensor,
    threshold: tl.tensor,
    boost: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    sizes: tl.tuple,
    CAUSAL: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """The gradients of keys and of values, whichever are given, for each head of the queries."""
    QUERIES: tl.constexpr = query.block_shape[2]
    KEYS: tl.constexpr = key.block_shape[2]
    WIDTH: tl.constexpr = value.block_shape[3]
    block, place = _place(sizes, tl.cdiv(sizes[3], KEYS))
    plane, batch, head, key_head = place[0], place[1], place[2], place[3]
    first = block * KEYS
    keys = _tile(key, batch, key_head, first)
    if grad_key is not None:
        values = _tile(value, batch, key_head, first)
    if query_draws is not None:
        draws = _along(key_draws, plane, first + tl.arange(0, KEYS), sizes[3], RAGGED)[:, None]
    of_keys, of_values = tl.zeros(keys.shape, tl.float32), tl.zeros((KEYS, WIDTH), tl.float32)
    start, end = 0, sizes[2]
    if spans is not None:
        start, end = span_of(spans, place[4] * sizes[5] + place[5], first, sizes[3], KEYS)
    start = tl.maximum(start, first if CAUSAL else 0) // QUERIES * QUERIES
    edge = tl.maximum(start, tl.cdiv(first + KEYS, QUERIES) * QUERIES) if CAUSAL else start
    for AT_EDGE in tl.static_range(1 + CAUSAL):
        for at in range(start if AT_EDGE else edge, tl.minimum(edge, end) if AT_EDGE else end, QUERIES):
            rows = at + tl.arange(0, QUERIES)
            queries, grads = _tile(query, batch, head, at), _tile(grad_out, batch, head, at)
            products = tl.dot(keys, queries.T)
            if grad_key is not None:
                grad_weights = tl.dot(values, grads.T)
            scores, factor, slope = _scores(
                products, place, sizes, (bias, bits, scale, cap), at, first, True, AT_EDGE, False
            )
            top = _along(tops, plane, rows, sizes[2], RAGGED)[None, :]
            log_total = _along(log_totals, plane, rows, sizes[2], RAGGED)[None, :]
            weights = _weights(scores, factor, top, log_total, bias is not None)
            kept = weights
            if query_draws is not None:
                others = _along(query_draws, plane, rows, sizes[2], RAGGED)[None, :]
                kept = tl.where(is_kept(others, draws, threshold), weights, 0.0)
            if grad_value is not None:
                of_values = tl.dot(kept.to(value.dtype), grads, of_values)
            if grad_key is not None:
                delta = _along(deltas, plane, rows, sizes[2], RAGGED)[None, :]
                if query_draws is not None:
                    grad = kept * grad_weights - weights * delta
                else:
                    grad = weights * (grad_weights - delta)
                of_keys = tl.dot((grad * slope).to(key.dtype), queries, of_keys)
    if grad_key is not None:
        _store(grad_key, batch, head, first, of_keys * (scale * boost))
    if grad_value is not None:
        _store(grad_value, batch, head, first, of_values * boost)
