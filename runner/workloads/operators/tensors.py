"""Seeded inputs for an operator."""

from collections.abc import Sequence

import torch

Size = Sequence[int]
LARGEST_INTEGER = 100


class Tensors:
    """What an operator's `inputs` gets as `make`. Tensors are made on the device, since they can take gigabytes."""

    def __init__(self, device: str, dtype: torch.dtype, seed: int = 0, layout: str = "row_major") -> None:
        self.device, self.dtype = device, dtype
        self.constants: list[torch.Tensor] = []
        self.has_layout = False
        self._layout = layout
        self._generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)

    def __call__(self, size: Size, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Normal values; for integers, small ones of either sign."""
        tensor = self._empty(size, dtype or self.dtype)
        if self._generator is None:
            return tensor
        if tensor.is_floating_point() or tensor.is_complex():
            return tensor.normal_(generator=self._generator)
        if tensor.dtype == torch.bool:
            return tensor.random_(0, 2, generator=self._generator)
        least = -LARGEST_INTEGER if tensor.dtype.is_signed else 0
        return tensor.random_(least, LARGEST_INTEGER, generator=self._generator)

    def positive(self, size: Size, spread: float = 0.5) -> torch.Tensor:
        """Within `spread` of 1, for a divisor or a logarithm."""
        tensor = self._empty(size, self.dtype)
        if self._generator is None:
            return tensor
        if tensor.is_floating_point() or tensor.is_complex():
            return tensor.uniform_(1 - spread, 1 + spread, generator=self._generator)
        return tensor.random_(1, 2 if self.dtype == torch.bool else LARGEST_INTEGER, generator=self._generator)

    def matrix(self, size: Size) -> torch.Tensor:
        """The right-hand side of a matmul, in the case's layout."""
        self.has_layout = True
        return self(size) if self._layout == "row_major" else self((*size[:-2], size[-1], size[-2])).mT

    def mask(self, size: Size, chance: float = 0.5) -> torch.Tensor:
        tensor = self._empty(size, torch.bool)
        return tensor if self._generator is None else tensor.bernoulli_(chance, generator=self._generator)

    def indices(self, size: Size, below: int) -> torch.Tensor:
        tensor = self._empty(size, torch.int64)
        return tensor if self._generator is None else tensor.random_(0, max(1, below), generator=self._generator)

    def permutation(self, count: int) -> torch.Tensor:
        """Indices with no repeat, for a write whose result would otherwise depend on the order."""
        if self._generator is None:
            return self._empty((count,), torch.int64)
        return torch.randperm(count, device=self.device, generator=self._generator)

    def constant(self, tensor: torch.Tensor) -> torch.Tensor:
        """Marks an input that gets no gradient."""
        self.constants.append(tensor)
        return tensor

    def _empty(self, size: Size, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)
