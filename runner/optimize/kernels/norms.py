"""LayerNorm or RMSNorm with the residual sum before it. Backward, one pass gives the gradient of every parameter too.

    total = x + gate * dropout(branch + branch_bias)
    normed = norm(total) * (offset + weight) + bias

Any part but x may be None. Rows come in groups, each with its own parameters, as AdaLN has them for each sample.
`strides` has each parameter's step from one group to the next.
"""

import triton
import triton.language as tl

from runner.optimize.kernels.activations import is_kept


@triton.jit
def _vector(vectors: tl.tensor, at: tl.tensor, inside: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    return ABSENT if vectors is None else tl.load(vectors + at, inside, 0.0).to(tl.float32)


@triton.jit
def norm_kernel(
    x: tl.tensor,
    branch: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    moments: tl.tensor,
    branch_bias: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    row_draws: tl.tensor,
    column_draws: tl.tensor,
    threshold: tl.tensor,
    boost: tl.tensor,
    group_rows: tl.tensor,
    strides: "tl.tuple",
    offset: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`moments` gets each row's mean and its inverse deviation."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside, group = row * WIDTH + column, column < WIDTH, tl.program_id(0) // group_rows
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if branch is not None:
        added = tl.load(branch + at, inside, 0.0).to(tl.float32) + _vector(
            branch_bias, group * strides[0] + column, inside, 0.0
        )
        if row_draws is not None:
            kept = is_kept(tl.load(row_draws + row), tl.load(column_draws + column, inside), threshold)
            added = tl.where(kept, added * boost, 0.0)
        rounded = (values + added * _vector(gate, group * strides[1] + column, inside, 1.0)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        values = rounded.to(tl.float32)
    mean = 0.0
    if CENTRED:
        mean = tl.sum(values) / WIDTH
        values = tl.where(inside, values - mean, 0.0)
    inverse = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    gains = offset + _vector(weight, group * strides[2] + column, inside, 1.0)
    result = values * inverse * gains + _vector(bias, group * strides[3] + column, inside, 0.0)
    tl.store(normed + at, result, inside)
    tl.store(moments + 2 * row, mean)
    tl.store(moments + 2 * row + 1, inverse)


@triton.jit
def norm_backward_kernel(
    grad_normed: tl.tensor,
    grad_total: tl.tensor,
    total: tl.tensor,
    moments: tl.tensor,
    branch: tl.tensor,
    grad_x: tl.tensor,
    grad_branch: tl.tensor,
    sums: tl.tensor,
    branch_bias: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    row_draws: tl.tensor,
    column_draws: tl.tensor,
    threshold: tl.tensor,
    boost: tl.tensor,
    group_rows: tl.tensor,
    strides: "tl.tuple",
    offset: tl.tensor,
    SUMMED: tl.constexpr,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The grid is (groups, shares). Each program leaves in `sums` its share of the gradients of some parameters.

    The bits of SUMMED say which, in the order branch_bias, gate, weight, bias.
    """
    group, share, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    inside = column < WIDTH
    gains = offset + _vector(weight, group * strides[2] + column, inside, 1.0)
    gates = _vector(gate, group * strides[1] + column, inside, 1.0)
    shifts = _vector(branch_bias, group * strides[0] + column, inside, 0.0)
    if row_draws is not None:
        draws = tl.load(column_draws + column, inside)
    of_branch_bias = tl.zeros((BLOCK,), tl.float32)
    of_gate, of_weight, of_bias = of_branch_bias, of_branch_bias, of_branch_bias
    for row in tl.range(group * group_rows + share, (group + 1) * group_rows, tl.num_programs(1), num_stages=STAGES):
        at = tl.cast(row, tl.int64) * WIDTH + column
        grad = tl.load(grad_normed + at, inside, 0.0).to(tl.float32)
        skipped = _vector(grad_total, at, inside, 0.0)
        branches = _vector(branch, at, inside, 0.0)
        inverse = tl.load(moments + 2 * row + 1)
        unit = (tl.load(total + at, inside, 0.0).to(tl.float32) - tl.load(moments + 2 * row)) * inverse
        of_weight, of_bias, grad = of_weight + grad * unit, of_bias + grad, grad * gains
        along, mean = tl.sum(grad * unit) / WIDTH, tl.sum(grad) / WIDTH if CENTRED else 0.0
        grad = (grad - mean - unit * along) * inverse + skipped
        tl.store(grad_x + at, grad, inside)
        if row_draws is not None:
            grad = tl.where(is_kept(tl.load(row_draws + row), draws, threshold), grad * boost, 0.0)
        of_gate, of_branch_bias = of_gate + grad * (branches + shifts), of_branch_bias + grad
        if grad_branch is not None:
            tl.store(grad_branch + at, grad * gates, inside)
    COUNT: tl.constexpr = (SUMMED & 1) + (SUMMED >> 1 & 1) + (SUMMED >> 2 & 1) + (SUMMED >> 3)
    place = sums + (group * tl.num_programs(1) + share) * COUNT * WIDTH + column
    found = (of_branch_bias * gates, of_gate, of_weight, of_bias)
    for bit in tl.static_range(4):
        if SUMMED >> bit & 1:
            tl.store(place, found[bit], inside)
            place += WIDTH
