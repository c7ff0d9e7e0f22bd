"""The projections of a w8a8 model, as Triton kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.optimize.decoding.structure import Activation
from runner.optimize.kernels.int8_matmul import int8_matmul_kernel, quantise_rows_kernel
from runner.optimize.kernels.launch import block_for, blocks_in
from runner.optimize.quantise import quantised

LEAST_DOT, FEW_TOKENS, MOST_MATRICES = 16, 64, 3


def is_int8(linears: Sequence[Any]) -> bool:
    """Whether one launch of `project_int8` can serve them all."""
    are_int8 = all((weight := quantised(linear)) and weight.format.math for linear in linears)
    return are_int8 and len(linears) <= MOST_MATRICES and len({linear.bias is None for linear in linears}) == 1


def project_int8(
    x: Tensor,
    linears: Sequence[Any],
    activation: Activation | None,
    residual: Tensor | None,
    overlap: Mapping[str, Any],
) -> Tensor:
    (tokens, depth), block = x.shape, block_for(x.shape[1])
    integers, x_scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(tokens, dtype=torch.float32)
    warps = min(max(block // 1024, 1), 16)
    quantise_rows_kernel[(tokens,)](x, integers, x_scales, depth, block, num_warps=warps, **overlap)
    parts = [[each.quantised_weight.data for each in linears], [each.quantised_weight.scales for each in linears]]
    parts.append([each.bias for each in linears if each.bias is not None])
    if activation and len(linears) == 1:
        parts = [[half for each in part for half in each.chunk(2)] for part in parts]
    sizes = [len(weight) for weight in parts[0][: 1 if activation else None]]
    out, tiles = x.new_empty(tokens, sum(sizes)), tiles_for(tokens, depth, bool(activation))
    programs = blocks_in(tokens, tiles["TOKENS"]) * sum(blocks_in(size, tiles["ROWS"]) for size in sizes)
    int8_matmul_kernel[(programs,)](
        integers, x_scales, out, residual, *map(tuple, parts), tokens, depth, *[*sizes, 0, 0][:3], activation,
        **tiles, **overlap,
    )  # fmt: skip
    return out


def tiles_for(tokens: int, depth: int, is_gated: bool) -> dict[str, int]:
    """Few tokens wait for the weights, so narrow tiles spread those over all processors."""
    if tokens <= FEW_TOKENS:
        height = max(block_for(tokens), LEAST_DOT)
        rows, deepest, warps, stages = 32, 512 if height == LEAST_DOT else 256, 4, 4
    else:
        height, rows, deepest, warps, stages = 128, 64 if is_gated else 128, 128, 4, 3
    # The largest power of two that divides it.
    step = min(depth & -depth, deepest)
    return {"TOKENS": height, "ROWS": rows, "DEPTH": step, "num_warps": warps, "num_stages": stages}
