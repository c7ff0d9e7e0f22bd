"""The product of one token with weights of 8 or 4 bits, which come as 32-bit words.

Converting each weight to a float would be slower than the memory. But a field of a word, masked where it lies, is a
denormal float already: q * 2**(bit - 149) as a float32, or two of q * 2**(bit - 133) as bf16. So one AND converts it,
and x is scaled up to meet it. A program prepares all of x once, keeps it in registers, and strides over the rows.
"""

import triton
import triton.language as tl

from runner.optimize.kernels.decode_matmul import pick, rows_of
from runner.optimize.kernels.decode_matvec import load_addends, load_lanes, load_x, store_tile
from runner.optimize.kernels.overlap import near_the_end, wait_for_inputs

WORDS = tl.constexpr(4)
"""Of a lane in one load."""
X_EXPONENT = tl.constexpr(64)


@triton.jit
def _element(words: tl.tensor, index: tl.constexpr) -> tl.tensor:
    """Of the last axis. Each thread holds that whole, so this compiles to nothing."""
    return tl.sum(tl.where(tl.arange(0, words.shape[2])[None, None, :] == index, words, 0), 2, keep_dims=True)


@triton.jit
def _places(BITS: tl.constexpr, MMA: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each column of a word: the shift that brings its field among a denormal's bits, and where it then lies."""
    column = tl.arange(0, 32 // BITS)[None, None, :]
    # A byte holds its first column in the high half.
    bit = (column ^ 1) * 4 if BITS == 4 else column * 8
    shift = bit // 8 * 8 if MMA else bit // 24 * 8
    return shift, bit - shift


@triton.jit
def _prepared(x: tl.tensor, BITS: tl.constexpr, MMA: tl.constexpr) -> tl.tuple:
    """The columns of x that meet one word. For the tensor cores, those that meet its two halves share a register."""
    x *= ((-_places(BITS, MMA)[1] + X_EXPONENT + 127) << 23).to(tl.float32, bitcast=True)
    found: tl.tuple = ()
    if MMA:
        for low in tl.static_range(16 // BITS):
            both = [
                _element(x.to(tl.int32, bitcast=True), low + 16 // BITS),
                _element(x.to(tl.int32, bitcast=True), low),
            ]
            found += (tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,r,r", both, tl.int32, True, 1),)
    else:
        found += (x,)
    return found


@triton.jit
def _dot_by_fma(words: tl.tensor, x: tl.tuple, BITS: tl.constexpr) -> tl.tensor:
    shift, bit = _places(BITS, False)
    mask = tl.full(bit.shape, 2**BITS - 1, tl.int32) << bit
    total = tl.zeros((words.shape[0], words.shape[1], 1), tl.float32)
    for index in tl.static_range(WORDS):
        weights = ((_element(words, index) >> shift) & mask).to(tl.float32, bitcast=True)
        total += tl.sum(weights * x[index][0], 2, keep_dims=True)
    return total * 2.0 ** (149 - X_EXPONENT)


@triton.jit
def _mma(left: tl.tuple, first: tl.tensor, second: tl.tensor, sums: tl.tuple) -> tl.tuple:
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        [left[0], left[1], left[2], left[3], first, second, sums[0], sums[1], sums[2], sums[3]],
        dtype=(tl.float32, tl.float32, tl.float32, tl.float32),
        is_pure=True,
        pack=1,
    )


@triton.jit
def _dot_by_mma(words: tl.tensor, x: tl.tuple, BITS: tl.constexpr) -> tl.tensor:
    """Each thread gives its own x as the left matrix, and its own weights as the right one.

    So the diagonal of the result has the sum of each four threads. One of the four returns it, and the others 0.
    The left matrix has two halves. They hold the x of two products, each of which reads its own half of the result.
    """
    lefts: tl.tuple = ()
    rights: tl.tuple = ()
    for index in tl.static_range(WORDS):
        word, high = _element(words, index), _element(words, index) >> 8
        lefts += x[index]
        if BITS == 4:
            rights += (word & 0x00F000F0, word & 0x000F000F, high & 0x00F000F0, high & 0x000F000F)
        else:
            rights += (word & 0x00FF00FF, high & 0x00FF00FF)
    zeros = tl.zeros((words.shape[0], words.shape[1], 1), tl.float32)
    upper, lower = (zeros, zeros, zeros, zeros), (zeros, zeros, zeros, zeros)
    for at in tl.static_range(0, len(rights), 4):
        left = (lefts[at], lefts[at + 2], lefts[at + 1], lefts[at + 3])
        upper, lower = _mma(left, rights[at], rights[at + 1], upper), _mma(left, rights[at + 2], rights[at + 3], lower)
    thread = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
    own = tl.where(thread // 4 % 2 == 0, upper[0] + lower[2], upper[1] + lower[3])
    return own * tl.where(thread % 4 == thread // 8, 2.0 ** (133 - X_EXPONENT), 0.0)


@triton.jit
def _dot(words: tl.tensor, x: tl.tuple, BITS: tl.constexpr, MMA: tl.constexpr) -> tl.tensor:
    """Of a lane's unsigned weights with its x."""
    return _dot_by_mma(words, x, BITS) if MMA else _dot_by_fma(words, x, BITS)


@triton.jit
def _load_scales(at: tl.tensor, MMA: tl.constexpr) -> tl.tensor:
    """The compiler would pack two bf16 into a register, and so wait for loads that are meant to run ahead."""
    if MMA:
        found = tl.inline_asm_elementwise("ld.global.u16 $0, [$1];", "=r,l", [at.to(tl.int64)], tl.int32, True, 1)
    else:
        found = tl.load(tl.ravel(at)).reshape(at.shape)
    return found


@triton.jit
def _number(scales: tl.tensor, MMA: tl.constexpr) -> tl.tensor:
    return (scales << 16).to(tl.float32, bitcast=True) if MMA else scales.to(tl.float32)


@triton.jit
def _load_tile(
    matrices: tl.tuple, which: tl.tensor, row: tl.tensor,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr, BLOCKS: tl.constexpr,
    MMA: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The words of each block. For 4 bits, then each block's scales and offsets."""
    WIDTH: tl.constexpr = K * BITS // 32
    tile: tl.tuple = ()
    for block in tl.static_range(BLOCKS):
        rows = pick(matrices[0], which) + row.to(tl.int64) * WIDTH
        tile += (load_lanes(rows, block * LANES * WORDS, WIDTH, LANES, WORDS),)
    if BITS == 4:
        for block in tl.static_range(BLOCKS):
            group = tl.minimum((block * LANES + tl.arange(0, LANES)[None, :]) * (8 * WORDS), K - 1) // GROUP
            for kind in tl.static_range(1, 3):
                at = (pick(matrices[kind], which) + row * (K // GROUP))[:, None] + group
                tile += (_load_scales(at[:, :, None], MMA),)
    return tile


@triton.jit
def integer_matvec_kernel(
    x: tl.tensor, out: tl.tensor, weights: tl.tuple, scales: tl.tuple, offsets: tl.tuple, biases: tl.tuple,
    residual: tl.tensor, chosen: tl.tensor, gain: tl.tensor, eps: tl.tensor,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr, GAIN_OFFSET: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr, MMA: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """As `matvec_kernel`. Without `chosen`, the grid's second axis is the token.

    `MMA` takes the tensor cores. It needs bf16, and each four lanes to share a scale.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    N: tl.constexpr = N0 if GATED else N0 + N1 + N2
    FIELDS: tl.constexpr = 32 // BITS
    BLOCKS: tl.constexpr = (K - 1) // (LANES * WORDS * FIELDS) + 1
    TILES: tl.constexpr = (N0 + N1 + N2 - 1) // ROWS + 1
    matrices, expert = (weights, scales, offsets), 0
    if chosen is not None:
        wait_for_inputs(OVERLAP)
        expert = tl.load(chosen + tl.program_id(1)) * (N0 + N1)
    out += tl.program_id(1) * N
    x += tl.program_id(1) * (0 if GATED and chosen is not None else K)
    if residual is not None:
        residual += tl.program_id(1) * N
    which, row = rows_of(tl.program_id(0), N0, N1, N2, ROWS, GATED)
    loaded = _load_tile(matrices, which, expert + row, K, BITS, GROUP, LANES, BLOCKS, MMA)
    if chosen is None:
        wait_for_inputs(OVERLAP)

    column = tl.arange(0, LANES)[None, :, None] * (WORDS * FIELDS) + tl.arange(0, FIELDS)[None, None, :]
    ones = tl.full((1, LANES, WORDS), 0x11111111 if BITS == 4 else 0x01010101, tl.int32)
    squares = tl.zeros((1, LANES, 1), tl.float32)
    xs: tl.tuple = ()
    sums_of_x: tl.tuple = ()
    for block in tl.static_range(BLOCKS):
        prepared: tl.tuple = ()
        for index in tl.static_range(WORDS):
            values, more = load_x(x, gain, (block * LANES * WORDS + index) * FIELDS + column, K, GAIN_OFFSET)
            prepared, squares = prepared + (_prepared(values, BITS, MMA),), squares + more  # noqa: RUF005
        xs += (prepared,)
        sums_of_x += (_dot(ones, prepared, BITS, MMA),)
    inverse_rms = 1.0 if gain is None else tl.rsqrt(tl.sum(tl.sum(squares, 2), 1) / K + eps)

    for tile in range(tl.program_id(0), TILES, tl.num_programs(0)):
        current = loaded
        if tile + tl.num_programs(0) < TILES:
            next_which, next_row = rows_of(tile + tl.num_programs(0), N0, N1, N2, ROWS, GATED)
            loaded = _load_tile(matrices, next_which, expert + next_row, K, BITS, GROUP, LANES, BLOCKS, MMA)
        else:
            near_the_end(OVERLAP)
        which, row = rows_of(tile, N0, N1, N2, ROWS, GATED)
        addends = load_addends(biases, residual, tile, which, row, N, ROWS // 2 if GATED else ROWS)
        if BITS == 8:
            row_scales = tl.load(pick(scales, which) + expert + row)
        products = tl.zeros((ROWS, LANES, 1), tl.float32)
        for block in tl.static_range(BLOCKS):
            if BITS == 8:
                # Flipping its top bit adds 128 to a signed byte.
                products += _dot(current[block] ^ -0x7F7F7F80, xs[block], BITS, MMA) - 128.0 * sums_of_x[block]
            else:
                scale, offset = current[BLOCKS + 2 * block], current[BLOCKS + 2 * block + 1]
                unscaled = _dot(current[block], xs[block], BITS, MMA) + _number(offset, MMA) * sums_of_x[block]
                products += unscaled * _number(scale, MMA)
        total = tl.sum(tl.sum(products, 2), 1) * inverse_rms
        store_tile(out, total * row_scales.to(tl.float32) if BITS == 8 else total, addends, tile, N, ACTIVATION)
