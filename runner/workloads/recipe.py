"""A recipe holds no tensors, and builds the same instance on any device. Importing it does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from runner.devices.base import Device
from runner.dtypes import DType
from runner.results.records import Size
from runner.undo import UndoLog

if TYPE_CHECKING:
    from runner.workloads.instance import Instance


class Recipe(ABC):
    """Only a recipe writes its `size` and its description. Both get better as it is built, whoever asks for that."""

    size: Size | None = None
    tokens: int | None = None

    @abstractmethod
    def build(self, device: str, undo: UndoLog) -> Instance:
        """The reference form on a torch device, `meta` included, with the same weights and inputs every time."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What work this is. `compare` pairs cases by it, so it holds nothing about how the work is run."""

    def smaller(self) -> Recipe | None:
        """The same work in less memory, for a check that does not fit at full size."""
        return None


@dataclass(frozen=True)
class BuildOptions:
    dtype: DType = field(default_factory=DType)
    seed: int = 0
    device: Device | None = None
    """Where it will be timed. A model that cannot fit there is refused before it is built."""
    ranks_sharing_state: int = 1
    importing: Callable[[str], AbstractContextManager[object]] = nullcontext
    """Surrounds code that may import libraries and set them up."""
