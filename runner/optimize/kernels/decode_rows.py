"""The steps of decoding that take one token's row at a time: norms, gates, and choosing and mixing experts."""

import triton
import triton.language as tl

from runner.optimize.kernels.decode_matmul import activate
from runner.optimize.kernels.overlap import wait_for_inputs


@triton.jit
def norm_kernel(
    x: tl.tensor, out: tl.tensor, gain: tl.tensor, residual: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GAIN_OFFSET: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """out = residual + norm(x)."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    gains = tl.load(gain + column, inside, 0.0)
    wait_for_inputs(OVERLAP)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    skipped = 0.0 if residual is None else tl.load(residual + at, inside, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + at, values * inverse * (gains.to(tl.float32) + GAIN_OFFSET) + skipped, inside)


@triton.jit
def gate_kernel(
    both: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr
) -> None:
    """activation(gate) * up, of the two side by side."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both + row * 2 * WIDTH + column, column < WIDTH).to(tl.float32)
    up = tl.load(both + (row * 2 + 1) * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, activate(gate, ACTIVATION) * up, column < WIDTH)


@triton.jit
def route_kernel(
    logits: tl.tensor, chosen: tl.tensor, shares: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr, NORMALISE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A token's likeliest experts and their softmax, which may be taken among those alone."""
    wait_for_inputs(OVERLAP)
    expert = tl.arange(0, BLOCK)
    scores = tl.load(logits + tl.program_id(0) * EXPERTS + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
    # Even among NaNs each place must go to one expert, since the next kernel takes it for an address.
    left = tl.where(scores > -1e38, scores, tl.where(expert < EXPERTS, -1e38, -float("inf")))
    rank = tl.full((BLOCK,), TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        is_next = expert == tl.argmax(left, 0)
        rank, left = tl.where(is_next, place, rank), tl.where(is_next, -float("inf"), left)
    odds = tl.exp(scores - tl.max(scores))
    total = tl.sum(tl.where(rank < TOP_K, odds, 0.0) if NORMALISE else odds)
    tl.store(chosen + tl.program_id(0) * TOP_K + rank, expert, rank < TOP_K)
    tl.store(shares + tl.program_id(0) * TOP_K + rank, odds / total, rank < TOP_K)


@triton.jit
def mix_kernel(
    results: tl.tensor, shares: tl.tensor, residual: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """out = residual + the experts' results, each by its share."""
    wait_for_inputs(OVERLAP)
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(residual + token * WIDTH + column, column < WIDTH).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        total += tl.load(shares + choice) * tl.load(results + choice * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
