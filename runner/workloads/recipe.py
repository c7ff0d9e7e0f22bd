"""A recipe holds no tensors, and builds the same instance on any device. Importing it does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from runner.devices.base import Device
from runner.dtypes import DType
from runner.layout import Layout, Share
from runner.results.records import Quantisation, Size
from runner.undo import UndoLog

if TYPE_CHECKING:
    from runner.workloads.instance import Instance
    from runner.workloads.quantised import Convert


class Recipe(ABC):
    """Only a recipe writes its `size` and its description. Both get better as it is built, whoever asks for that."""

    size: Size | None = None
    tokens: int | None = None
    quantisation: Quantisation | None = None
    is_never_whole = False
    """Whether a device holds only its shard. It is then built by `build_unfilled`, and every form is sharded."""

    @abstractmethod
    def build(self, device: str, undo: UndoLog) -> Instance:
        """The reference form on a torch device, `meta` included, with the same weights and inputs every time."""

    def build_unfilled(self, device: str, undo: UndoLog) -> Instance:
        """For sharding, which brings the weights to the device. Until then they are on meta or on the host."""
        return self.build(device, undo)

    def build_without_cache(self, device: str, undo: UndoLog) -> Instance:
        """For a candidate that brings a KV cache of its own. It cannot take a step until then."""
        return self.build(device, undo)

    def parts(self) -> list[tuple[Recipe, float]]:
        """What to count in its place, and how many times. Of a request: its prefill, and a few decode steps."""
        return [(self, 1)]

    def for_one_device(self) -> Recipe:
        """What a check builds. Of a model that is never whole, it is an excerpt."""
        return self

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
    layout: Layout | None = None
    importing: Callable[[str], AbstractContextManager[object]] = nullcontext
    """Surrounds code that may import libraries and set them up."""
    rank: int = 0
    convert: Convert | None = None
    """Quantises one weight. A quantised model needs it on any device but meta."""
    lacks_math: Callable[[str], bool] = lambda _: False
    """Whether the chip cannot multiply in a format. Only the weights of such a checkpoint are then quantised."""

    @property
    def state_shards(self) -> int:
        return self.layout.state_shards if self.layout else 1

    @property
    def batch_number(self) -> int:
        """Which of the job's batches this rank works on."""
        return self.rank // self.share.parts

    @property
    def share(self) -> Share:
        parts = self.layout.sequence_parts if self.layout else 1
        return Share(self.rank % parts, parts)

    def description(self) -> dict[str, str]:
        """One rank's share is other work than the whole job's."""
        return {"share": f"one rank of {self.layout.ranks}"} if self.layout and self.layout.one_rank else {}
