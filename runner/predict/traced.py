"""One micro-batch of one rank, as traced. Sharding, accumulation and pipelines are worked out from it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from runner.predict.segments import Place


class Weight(NamedTuple):
    """As a rank has it before FSDP2 shards it."""

    elements: int
    bytes: int
    is_trained: bool
    spread: str
    """The dimension of the layout whose ranks FSDP2 does not shard it over: tensor, expert, or none."""


@dataclass(frozen=True, eq=False)
class Unit:
    """What FSDP2 gathers at once. Twin blocks share one."""

    weights: tuple[Weight, ...]
    is_block: bool = True


@dataclass(eq=False)
class Traced:
    places: list[Place]
    units: list[Unit]
    root: Unit
    """The weights that are in no other unit."""
    held: dict[str, int]
    """The bytes that were there before the step, but for the weights: inputs, cache, optimizer and other."""
    kind: str = "forward"
    batch: int | None = None
    accumulation: int = 1
    adds_optimizer: bool = False
    master_weights: bool = False
    scales_loss: bool = False
    clips: bool = False
    boundary_bytes: int = 0
    """Of the tensor that goes from block to block."""
    largest_bytes: int = 0
    """Of one allocation."""
    notes: list[str] = field(default_factory=list)

    @property
    def needs_gradients(self) -> bool:
        return self.kind in ("backward", "train")
