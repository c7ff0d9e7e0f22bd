"""Matmuls of a few rows, which take as long as their weights take to read.

A launch multiplies by up to three matrices as if they were one, so no weights are merged or copied. `weights`,
`scales`, `offsets` and `biases` have a pointer for each matrix, or are empty. With an `ACTIVATION` the matrices are
gate and up, and the result is activation(gate) * up. `BITS` is 8 or 4 for integer weights, else 0.
"""

import triton
import triton.language as tl

from runner.optimize.kernels.activations import share_of
from runner.optimize.kernels.overlap import near_the_end, wait_for_inputs


@triton.jit
def activate(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return gate * share_of(gate, ACTIVATION)[0]


@triton.jit
def pick(pointers: tl.tuple, which: tl.tensor) -> tl.tensor:
    found = pointers[0]
    for index in tl.static_range(1, len(pointers)):
        found = tl.where(which == index, pointers[index], found)
    return found


@triton.jit
def rows_of(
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
def _load_4_bits(
    rows: tl.tensor, scales: tl.tensor, offsets: tl.tensor, start: tl.tensor,
    K: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A block of whole groups of each row, as numbers."""
    ROWS: tl.constexpr = rows.shape[0]
    at = start // 2 + tl.arange(0, BLOCK // 2)[None, :]
    packed = tl.load(rows[:, None] + at, at < K // 2, 0, eviction_policy="evict_first")
    group = tl.minimum(start // GROUP + tl.arange(0, BLOCK // GROUP)[None, :, None], K // GROUP - 1)
    scale, offset = tl.load(scales[:, None, None] + group), tl.load(offsets[:, None, None] + group)
    # Or-ing into the mantissa of a power of two converts faster than the instruction for it.
    BITS: tl.constexpr = tl.uint16 if scale.dtype.primitive_bitwidth == 16 else tl.uint32
    power = tl.full((), 2.0**scale.dtype.fp_mantissa_width, tl.float32).to(scale.dtype)
    codes = tl.interleave(packed >> 4, packed & 15).to(BITS) | power.to(BITS, bitcast=True)
    groups = tl.reshape(codes.to(scale.dtype, bitcast=True) - power, (ROWS, BLOCK // GROUP, GROUP))
    return tl.reshape((groups + offset) * scale, (ROWS, BLOCK))


@triton.jit(do_not_specialize=["tokens"])
def matmul_kernel(
    x: tl.tensor, out: tl.tensor, weights: tl.tuple, scales: tl.tuple, offsets: tl.tuple, biases: tl.tuple,
    residual: tl.tensor, chosen: tl.tensor, tokens: tl.tensor,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr, TOP_K: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """out = residual + x @ weights.T on the tensor cores, for up to `TOKENS` tokens.

    With `chosen` experts, the grid's second axis is the expert, and one that no token chose is not read.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    OUTPUTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    N: tl.constexpr = N0 if GATED else N0 + N1 + N2
    which, row = rows_of(tl.program_id(0), N0, N1, N2, ROWS, GATED)
    source = tl.arange(0, TOKENS)
    target, live = source, source < tokens
    wait_for_inputs(OVERLAP)
    if chosen is not None:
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
    rows = pick(weights, which) + row.to(tl.int64) * (K // 2 if BITS == 4 else K)
    column = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    at, inside = target[None, :] * N + column[:, None], live[None, :] & (column < N)[:, None]
    if residual is not None:
        skipped = tl.load(residual + at, inside)

    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)[None, :]
        within = k < K if K % BLOCK else tl.full((1, BLOCK), True, tl.int1)
        values = tl.load(x + source[:, None] * K + k, live[:, None] & within, 0.0)
        if BITS == 4:
            scaling = pick(scales, which) + row * (K // GROUP), pick(offsets, which) + row * (K // GROUP)
            block = _load_4_bits(rows, scaling[0], scaling[1], start, K, GROUP, BLOCK)
        else:
            block = tl.load(rows[:, None] + k, within, 0, eviction_policy="evict_first")
        total = tl.dot(block.to(values.dtype), tl.trans(values), total, input_precision="ieee")
    near_the_end(OVERLAP)

    if BITS == 8:
        total *= tl.load(pick(scales, which) + row).to(tl.float32)[:, None]
    if len(biases):
        total += tl.load(pick(biases, which) + row).to(tl.float32)[:, None]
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
    values = _load_4_bits(weight + group * (GROUP // 2), scales + group, offsets + group, 0, GROUP, GROUP, GROUP)
    tl.store(out + group[:, None] * GROUP + tl.arange(0, GROUP)[None, :], values)
