"""Dropout that Inductor fuses into its neighbours at little cost, and whose mask is not kept."""

from torch import Tensor

from runner.optimize.kernels.dropout import dropout_factors, matrix_draws
from runner.optimize.rewrites.ops import composite


@composite
def dropped(x: Tensor, dropout: float) -> Tensor:
    rows, columns = matrix_draws(x.shape[:-1], x.shape[-1], x.device)
    return (x * dropout_factors(rows, columns, dropout)).to(x.dtype)
