"""Matmuls of a few rows, which take as long as their weights take to read.

A launch multiplies by up to three matrices as if they were one, so no weights are merged or copied. `weights`,
`scales`, `offsets` and `biases` have a pointer for each matrix, or are empty. With an `ACTIVATION` the matrices are
gate and up, and the result is activation(gate) * up. `BITS` is 8 or 4 for integer weights, else 0.
"""

import triton
import triton.language as tl

from runner.optimize.kernels.overlap import prefetch, wait_for_inputs

# An integer field of a word, masked where it lies and read as a float32, is a denormal: q * 2**(bit - 149). So one AND
# converts a weight, where a real conversion would be slower than the memory. x is scaled up to meet it halfway.
X_EXPONENT = tl.constexpr(90)
RESCALE = tl.constexpr(2.0 ** (149 - 90))
DENORMAL_BITS = tl.constexpr(24)


@triton.jit
def activate(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """SiLU, or GELU by tanh, which is a sigmoid too."""
    inner = gate if ACTIVATION == "silu" else 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    return gate * tl.sigmoid(inner)


@triton.jit
def _pick(pointers: tl.tuple, which: tl.tensor) -> tl.tensor:
    found = pointers[0]
    for index in tl.static_range(1, len(pointers)):
        found = tl.where(which == index, pointers[index], found)
    return found


@triton.jit
def _rows_of(
    tile: tl.tensor, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The matrix and the row in it, for each row of a tile. Rows past the end repeat the last."""
    line = tl.arange(0, ROWS)
    if GATED:
        which, row = line % 2, tile * (ROWS // 2) + line // 2
        if N0 % (ROWS // 2):
            row = tl.minimum(row, N0 - 1)
    else:
        first = tile * ROWS
        if (N0 % ROWS or N1 % ROWS) or N2 % ROWS:
            first, line = tl.minimum(first + line, N0 + N1 + N2 - 1), 0
        which = (first >= N0).to(tl.int32) + (first >= N0 + N1).to(tl.int32)
        row = first - tl.where(which == 0, 0, tl.where(which == 1, N0, N0 + N1)) + line
    return which, row


@triton.jit
def _load_block(
    rows: tl.tuple, start: tl.tensor, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, EACH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weights from column `start` on as [rows, lanes, each], and for 4 bits each lane's scale and offset.

    A lane is one thread's share of a row. Loads of three axes would leave Triton free to deal the rows to the threads.
    """
    FIELDS: tl.constexpr = 32 // BITS if BITS else 1
    at = start // FIELDS + tl.arange(0, LANES * EACH // FIELDS)[None, :]
    if K % (LANES * EACH):
        tile = tl.load(rows[0][:, None] + at, at < K // FIELDS, 0, eviction_policy="evict_first")
    else:
        tile = tl.load(rows[0][:, None] + at, eviction_policy="evict_first")
    block: tl.tuple = (tl.reshape(tile, (ROWS, LANES, EACH // FIELDS)),)
    if BITS == 4:
        group = tl.minimum(start + tl.arange(0, LANES)[None, :] * EACH, K - 1) // GROUP
        for index in tl.static_range(1, 3):
            block += (tl.reshape(tl.load(tl.ravel(rows[index][:, None] + group)), (ROWS, LANES, 1)),)
    return block


@triton.jit
def _load_x(
    x: tl.tensor, gain: tl.tensor, at: tl.tensor, K: tl.constexpr, GAIN_OFFSET: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """x times the norm's weight, and each lane's sum of squares. The norm's divisor is applied to the result."""
    values = tl.load(x + at, at < K, 0.0).to(tl.float32)
    squares = tl.sum(values * values, 2, keep_dims=True)
    if gain is not None:
        gains = tl.load(gain + at, at < K, 0.0).to(tl.float32)
        values *= gains + GAIN_OFFSET if GAIN_OFFSET != 0 else gains
    return values, squares


@triton.jit
def _multiply_block(
    block: tl.tuple, x: tl.tensor, gain: tl.tensor, start: tl.tensor, K: tl.constexpr, GAIN_OFFSET: tl.constexpr,
    BITS: tl.constexpr, LANES: tl.constexpr, EACH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each lane's products for each row, and its sum of the squares of x."""
    lane = start + tl.arange(0, LANES)[None, :, None] * EACH
    if BITS == 0:
        values, squares = _load_x(x, gain, lane + tl.arange(0, EACH)[None, None, :], K, GAIN_OFFSET)
        products = tl.sum(block[0].to(tl.float32) * values, 2, keep_dims=True)
    else:
        FIELDS: tl.constexpr = 32 // BITS
        field = tl.arange(0, FIELDS)[None, None, :]
        # A byte holds its first column in the high half.
        bit = (field ^ 1) * 4 if BITS == 4 else field * 8
        shift = tl.where(bit < DENORMAL_BITS, 0, 8)
        mask = tl.full(bit.shape, 2**BITS - 1, tl.int32) << (bit - shift)
        factor = ((shift - bit + X_EXPONENT + 127) << 23).to(tl.float32, bitcast=True)
        for index in tl.static_range(EACH // FIELDS):
            is_word = tl.arange(0, EACH // FIELDS)[None, None, :] == index
            word = tl.sum(tl.where(is_word, block[0], 0), 2, keep_dims=True)
            if BITS == 8:
                word ^= -0x7F7F7F80  # adds 128 to each byte
            codes = ((word >> shift) & mask).to(tl.float32, bitcast=True)
            values, more_squares = _load_x(x, gain, lane + index * FIELDS + field, K, GAIN_OFFSET)
            more = tl.sum(codes * (values * factor), 2, keep_dims=True)
            more_x = tl.sum(values, 2, keep_dims=True)
            if index == 0:
                products, squares, sum_of_x = more, more_squares, more_x
            else:
                products, squares, sum_of_x = products + more, squares + more_squares, sum_of_x + more_x
        if BITS == 4:
            products = (products * RESCALE + block[2].to(tl.float32) * sum_of_x) * block[1].to(tl.float32)
        else:
            products = products * RESCALE - 128.0 * sum_of_x
    return products, squares


@triton.jit
def matvec_kernel(
    x: tl.tensor, out: tl.tensor, weights: tl.tuple, scales: tl.tuple, offsets: tl.tuple, biases: tl.tuple,
    gain: tl.tensor, residual: tl.tensor, chosen: tl.tensor, eps: tl.tensor,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr, GAIN_OFFSET: tl.constexpr, TOP_K: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, EACH: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """out = residual + weights @ norm(x), for one token. Integer weights come as 32-bit words.

    With `chosen` experts, the grid's second axis is the choice. Gate and up read the token, and down each choice's row.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    WIDTH: tl.constexpr = K * BITS // 32 if BITS else K
    BLOCK: tl.constexpr = LANES * EACH
    LAST: tl.constexpr = (K - 1) // BLOCK * BLOCK
    OUTPUTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    N: tl.constexpr = N0 if GATED else N0 + N1 + N2
    which, row = _rows_of(tl.program_id(0), N0, N1, N2, ROWS, GATED)
    if chosen is not None:
        wait_for_inputs(OVERLAP)
        row += tl.load(chosen + tl.program_id(1)) * (N0 + N1)
        out += tl.program_id(1) * N
        if not GATED:
            x += tl.program_id(1) * K
    rows: tl.tuple = (_pick(weights, which) + row.to(tl.int64) * WIDTH,)
    if BITS == 4:
        rows += (_pick(scales, which) + row * (K // GROUP), _pick(offsets, which) + row * (K // GROUP))
    block = _load_block(rows, 0, K, BITS, GROUP, ROWS, LANES, EACH)
    if BITS == 8:
        scale = tl.load(_pick(scales, which) + row)
    if len(biases):
        bias = tl.load(_pick(biases, which) + row)
    if AHEAD:
        prefetch(rows[0], AHEAD, ROWS)
    if chosen is None:
        wait_for_inputs(OVERLAP)
    column = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    if residual is not None:
        skipped = tl.load(residual + column, column < N)

    products, squares = tl.zeros((ROWS, LANES, 1), tl.float32), tl.zeros((1, LANES, 1), tl.float32)
    for start in range(0, LAST, BLOCK):
        following = _load_block(rows, start + BLOCK, K, BITS, GROUP, ROWS, LANES, EACH)
        more, more_squares = _multiply_block(block, x, gain, start, K, GAIN_OFFSET, BITS, LANES, EACH)
        products, squares, block = products + more, squares + more_squares, following
    more, more_squares = _multiply_block(block, x, gain, LAST, K, GAIN_OFFSET, BITS, LANES, EACH)

    total = tl.sum(tl.sum(products + more, 2), 1)
    if gain is not None:
        total *= tl.rsqrt(tl.sum(tl.sum(squares + more_squares, 2), 1) / K + eps)
    if BITS == 8:
        total *= scale.to(tl.float32)
    if len(biases):
        total += bias.to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(total, (OUTPUTS, 2)))
        total = activate(gate, ACTIVATION) * up
    if residual is not None:
        total += skipped.to(tl.float32)
    tl.store(out + column, total, column < N)


@triton.jit
def _load_4_bits(
    rows: tl.tensor, scales: tl.tensor, offsets: tl.tensor, start: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """One group of each row, as numbers."""
    packed = tl.load(rows[:, None] + start // 2 + tl.arange(0, GROUP // 2)[None, :], eviction_policy="evict_first")
    scale, offset = tl.load(scales + start // GROUP), tl.load(offsets + start // GROUP)
    # Or-ing into the mantissa of 2**23 converts faster than the instruction for it.
    codes = (tl.interleave(packed >> 4, packed & 15).to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23
    return ((codes + offset.to(tl.float32)[:, None]) * scale.to(tl.float32)[:, None]).to(scale.dtype)


@triton.jit(do_not_specialize=["tokens"])
def matmul_kernel(
    x: tl.tensor, out: tl.tensor, weights: tl.tuple, scales: tl.tuple, offsets: tl.tuple, biases: tl.tuple,
    gain: tl.tensor, residual: tl.tensor, chosen: tl.tensor, eps: tl.tensor, tokens: tl.tensor,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr, GAIN_OFFSET: tl.constexpr, TOP_K: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The same on the tensor cores, for up to `TOKENS` tokens.

    With `chosen` experts, the grid's second axis is the expert, and one that no token chose is not read.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    OUTPUTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    N: tl.constexpr = N0 if GATED else N0 + N1 + N2
    which, row = _rows_of(tl.program_id(0), N0, N1, N2, ROWS, GATED)
    source = tl.arange(0, TOKENS)
    target, live = source, source < tokens
    if chosen is not None:
        wait_for_inputs(OVERLAP)
        target = tl.full((TOKENS,), -1, tl.int32)
        for rank in tl.static_range(TOP_K):
            choice = source * TOP_K + rank
            target = tl.where(tl.load(chosen + choice, live, -1) == tl.program_id(1), choice, target)
        if tl.max(target) < 0:
            return
        live = target >= 0
        row += tl.program_id(1) * (N0 + N1)
        if not GATED:
            source = target
    rows = _pick(weights, which) + row.to(tl.int64) * (K // 2 if BITS == 4 else K)
    if AHEAD:
        prefetch(rows, AHEAD, ROWS)
    if chosen is None:
        wait_for_inputs(OVERLAP)
    column = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    at, inside = target[None, :] * N + column[:, None], live[None, :] & (column < N)[:, None]
    if residual is not None:
        skipped = tl.load(residual + at, inside)

    total, squares = tl.zeros((ROWS, TOKENS), tl.float32), tl.zeros((TOKENS, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)[None, :]
        within = k < K if K % BLOCK else tl.full((1, BLOCK), True, tl.int1)
        values = tl.load(x + source[:, None] * K + k, live[:, None] & within, 0.0)
        if gain is not None:
            wide = values.to(tl.float32)
            squares += wide * wide
            values = (wide * (tl.load(gain + k, within, 0.0).to(tl.float32) + GAIN_OFFSET)).to(values.dtype)
        if BITS == 4:
            first = row * (K // GROUP)
            block = _load_4_bits(rows, _pick(scales, which) + first, _pick(offsets, which) + first, start, GROUP)
        else:
            block = tl.load(rows[:, None] + k, within, 0, eviction_policy="evict_first")
        total = tl.dot(block.to(values.dtype), tl.trans(values), total, input_precision="ieee")

    if gain is not None:
        total *= tl.rsqrt(tl.sum(squares, 1) / K + eps)[None, :]
    if BITS == 8:
        total *= tl.load(_pick(scales, which) + row).to(tl.float32)[:, None]
    if len(biases):
        total += tl.load(_pick(biases, which) + row).to(tl.float32)[:, None]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(total, (OUTPUTS, 2, TOKENS)), (0, 2, 1)))
        total = activate(gate, ACTIVATION) * up
    if residual is not None:
        total += skipped.to(tl.float32)
    tl.store(out + at, total, inside)


@triton.jit
def dequantise_kernel(
    weight: tl.tensor, scales: tl.tensor, offsets: tl.tensor, out: tl.tensor, groups: tl.tensor,
    ROWS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """4-bit weights as numbers, for a prompt's matmul. Each group is taken as a row of its own."""
    group = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), groups - 1)
    values = _load_4_bits(weight + group * (GROUP // 2), scales + group, offsets + group, 0, GROUP)
    tl.store(out + group[:, None] * GROUP + tl.arange(0, GROUP)[None, :], values)
