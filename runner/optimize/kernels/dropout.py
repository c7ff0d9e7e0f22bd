"""Dropout from one random number for each row and each column, which costs a multiplication an element.

The product of two random odd int32 wraps to a uniform one, and any two elements are uncorrelated. Philox, which torch
runs for each element, takes longer than all the rest of an attention kernel.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

# An odd number whose bits look random: 2**32 over the golden ratio.
SPREAD = 0x9E3779B9 - 2**32


def new_draws(shape: Sequence[int], device: torch.device) -> Tensor:
    # Inductor stores what `rand` gives, but would run `randint` anew for each element that reads it.
    return (torch.rand(shape, dtype=torch.float32, device=device).view(torch.int32) * 2 + 1) * SPREAD


def matrix_draws(rows: Sequence[int], width: int, device: torch.device) -> list[Tensor]:
    """Those of the rows and those of the columns, from one kernel."""
    draws = new_draws([width + prod(rows)], device)
    return [draws[width:].view(rows), draws[:width]]


def threshold_and_boost(probability: float) -> tuple[int, float]:
    """An element is kept where its product reaches the threshold, and is then multiplied by the boost."""
    return round(probability * 2**32) - 2**31 | 1, 1 / (1 - probability)


def dropout_factors(row_draws: Tensor, column_draws: Tensor, probability: float) -> Tensor:
    threshold, boost = threshold_and_boost(probability)
    return torch.where(row_draws.unsqueeze(-1) * column_draws.unsqueeze(-2) >= threshold, boost, 0.0)
