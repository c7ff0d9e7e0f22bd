"""The static cache. Every sequence starts at slot 0, whatever its padding, and a sliding window is a ring."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from runner.optimize.decoding.structure import Stack


class LayerCache(NamedTuple):
    """Keys and values are [batch, key heads, slots, head width]. Position p lies in slot p % slots."""

    keys: Tensor
    values: Tensor
    cos: Tensor
    sin: Tensor

    @property
    def slots(self) -> int:
        return self.keys.shape[2]

    def of_sequences(self, rows: slice) -> "LayerCache":
        return self._replace(keys=self.keys[rows], values=self.values[rows])


@dataclass
class Lengths:
    """How many tokens of each sequence the cache holds. The host keeps its own count, so that it never has to ask."""

    on_device: Tensor
    on_host: list[int]


def allocate(stack: Stack, batch: int, capacity: int) -> list[LayerCache]:
    attentions = [layer.attention for layer in stack.layers]
    angles = {rope: stack.angles(rope, capacity) for rope in {attention.rope for attention in attentions}}
    caches = []
    for attention in attentions:
        shape = (batch, attention.key_heads, min(capacity, attention.window or capacity), attention.width)
        keys, values = (torch.zeros(shape, dtype=stack.dtype, device=stack.device) for _ in range(2))
        caches.append(LayerCache(keys, values, *angles[attention.rope]))
    return caches
