"""The sum of a gradient's shares. Inductor takes up to five kernels for it, each with its launch."""

from collections.abc import Iterable

import torch
from torch import Tensor

from runner.optimize.kernels.rows import sum_rows
from runner.optimize.rewrites.ops import kernel


@kernel(lambda shares, dtype: shares.new_empty((shares.shape[0], shares.shape[2]), dtype=dtype))
def sum_shares(shares: Tensor, dtype: torch.dtype) -> Tensor:
    """Of (groups, shares, width)."""
    return sum_rows(shares.contiguous(), dtype)


def shared_dtype(parameters: Iterable[Tensor | None]) -> torch.dtype:
    """For their gradients, which then need no cast."""
    dtypes = {each.dtype for each in parameters if each is not None}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32
