"""A tensor of any size in a fixed, small space, with distances between tensors kept."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch.nn.functional import pad

# A prime, so that no row length of a tensor lines up with it.
WIDTH = 65_521
ROWS_AT_ONCE = 256
# Masks use -inf or the format's lowest number, to which a score may have been added.
MASKED_BELOW = 0.99


class Special(NamedTuple):
    """How many elements are no ordinary number. The sums take them as zero."""

    nan: int = 0
    plus_inf: int = 0
    minus_inf: int = 0
    lowest: int = 0
    """At the lowest number of the format."""

    @property
    def invalid(self) -> int:
        return self.nan + self.plus_inf

    @property
    def masked(self) -> int:
        return self.minus_inf + self.lowest


@dataclass(frozen=True)
class Sketch:
    """The elements in rows of WIDTH, each row given a fixed random sign, summed.

    It is linear and every element counts, so the squared distance between two sketches is an unbiased estimate of that
    between the tensors. A tensor of one row is kept whole.
    """

    shape: tuple[int, ...]
    values: torch.Tensor
    special: Special
    is_rounded: bool = True
    """False for integers and booleans."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        dense = tensor.detach().to_dense()
        flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)
        shape, is_rounded = tuple(tensor.shape), flat.is_floating_point()
        # fp8 saturates at its lowest number, which is then no mask.
        lowest = MASKED_BELOW * torch.finfo(flat.dtype).min if is_rounded and flat.itemsize > 1 else -math.inf
        if flat.numel() <= WIDTH:
            whole, counts = _ordinary(flat.cpu().double(), lowest)
            return cls(shape, whole, Special(*counts.tolist()), is_rounded)
        dtype = torch.float64 if flat.dtype == torch.float64 else torch.float32
        rows = -(-flat.numel() // WIDTH)
        signs = (torch.randint(2, (rows, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1).to(flat.device, dtype)
        total = torch.zeros(WIDTH, dtype=dtype, device=flat.device)
        special = torch.zeros(len(Special._fields), dtype=torch.int64, device=flat.device)
        for part, part_signs in zip(flat.split(ROWS_AT_ONCE * WIDTH), signs.split(ROWS_AT_ONCE), strict=True):
            block, counts = _ordinary(pad(part.to(dtype), (0, -part.numel() % WIDTH)).view(-1, WIDTH), lowest)
            special += counts
            total += block.mul_(part_signs).sum(0)
        return cls(shape, total.cpu().nan_to_num().double(), Special(*special.tolist()), is_rounded)

    @classmethod
    def zeros_like(cls, tensor: torch.Tensor) -> Self:
        length = min(WIDTH, tensor.numel() * (2 if tensor.is_complex() else 1))
        return cls(tuple(tensor.shape), torch.zeros(length, dtype=torch.float64), Special())

    def __add__(self, other: Self) -> Self:
        special = Special(*map(sum, zip(self.special, other.special, strict=True)))
        return type(self)(self.shape, self.values + other.values, special)


def _ordinary(values: torch.Tensor, lowest: float) -> tuple[torch.Tensor, torch.Tensor]:
    """A copy with zeros for the special elements, and their counts in the order of `Special`."""
    nan, plus_inf, minus_inf, masked = values.isnan(), values.isposinf(), values.isneginf(), values <= lowest
    counts = torch.stack([kind.sum() for kind in (nan, plus_inf, minus_inf, masked & ~minus_inf)])
    return values.masked_fill(nan | plus_inf | masked, 0.0), counts
