"""The two narrow products of a LoRA adapter's backward pass, from one reading of its layer's gradient."""

import triton
import triton.language as tl


@triton.jit
def adapter_grads_kernel(
    grads: tl.tensor,
    lora_b: tl.tensor,
    middle: tl.tensor,
    grad_middle: tl.tensor,
    grad_b: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Shares of grads @ lora_b and of grads.T @ middle. The grid is the number of shares of each."""
    across, share = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column, rank = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANK_BLOCK)[None, :]
    in_b, inside_b = column[:, None] * RANK + rank, (column[:, None] < width) & (rank < RANK)
    weights, total = tl.load(lora_b + in_b, inside_b, 0.0), tl.zeros((COLUMNS, RANK_BLOCK), tl.float32)
    for first in range(share * ROWS, rows, tl.num_programs(1) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        tile = tl.load(grads + row * width + column[None, :], (row < rows) & (column[None, :] < width), 0.0)
        in_middle, inside = row * RANK + rank, (row < rows) & (rank < RANK)
        total = tl.dot(tile.T, tl.load(middle + in_middle, inside, 0.0), total)
        tl.store(grad_middle + across * rows * RANK + in_middle, tl.dot(tile, weights), inside)
    tl.store(grad_b + share.to(tl.int64) * width * RANK + in_b, total, inside_b)
