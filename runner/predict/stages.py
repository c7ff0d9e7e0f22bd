"""The part of a traced step that one rank of a pipeline runs. Without a pipeline, that is all of it."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from runner.errors import ImpossibleError
from runner.predict.job import Job
from runner.predict.segments import Segment
from runner.predict.sharded import Sharded, shard_unit
from runner.predict.traced import Traced


class Turn(NamedTuple):
    segment: Segment
    unit: Sharded | None
    """None between the units, where the root's weights are used."""
    opens: bool
    closes: bool
    """Whether it is the first and the last segment of this pass through the unit."""


@dataclass
class Stage:
    turns: list[Turn]
    units: list[Sharded]
    root: Sharded
    in_flight: float
    """The micro-batches whose activations it holds at once."""

    @cached_property
    def counted(self) -> Counter[Sharded]:
        return Counter([*self.units, self.root])

    def total(self, name: str) -> int:
        return int(sum(getattr(unit, name) * count for unit, count in self.counted.items()))


def stages_of(traced: Traced, job: Job, micro_batches: int) -> list[tuple[Stage, int]]:
    """With how many ranks along the pipeline are like it. Of those, it is the one that holds most."""
    depth, blocks = job.layout.pipeline, [number for number, unit in enumerate(traced.units) if unit.is_block]
    if depth > 1 and depth * job.virtual_stages > len(blocks):
        raise ImpossibleError(
            f"distributed.pipeline={depth} needs {depth * job.virtual_stages} blocks, and the model has {len(blocks)}."
        )
    # The ends have the embedding and the head too, so a remainder goes to the middle.
    extra = sorted(range(depth), key=lambda stage: abs(2 * stage - depth + 1.5))[: len(blocks) % depth]
    sizes = [len(blocks) // depth + (stage in extra) for stage in range(depth)]
    stage_of = dict(zip(blocks, (stage for stage, size in enumerate(sizes) for _ in range(size)), strict=True))
    kinds = [(size, stage == 0, stage == depth - 1) for stage, size in enumerate(sizes)]
    sharded = {unit: shard_unit(unit, traced, job) for unit in {*traced.units, traced.root}}
    turns: dict[int, list[Turn]] = {kinds.index(kind): [] for kind in kinds}
    stage, passes = 0, [(place.unit, place.segment.phase) for place in traced.places]
    for at, (segment, unit) in enumerate(traced.places):
        stage = stage if unit is None else stage_of.get(unit, 0)
        if stage in turns:
            opens, closes = (passes[near : near + 1] != [passes[at]] for near in (at - 1, at + 1))
            turns[stage].append(Turn(segment, None if unit is None else sharded[traced.units[unit]], opens, closes))
    holds_root = {depth - 1} | ({0} if len(blocks) == len(traced.units) else set())
    return [
        (
            Stage(
                own,
                [sharded[unit] for number, unit in enumerate(traced.units) if stage_of.get(number, 0) == stage],
                sharded[traced.root] if stage in holds_root else Sharded(),
                _in_flight(stage, depth, job.virtual_stages, micro_batches),
            ),
            kinds.count(kinds[stage]),
        )
        for stage, own in turns.items()
    ]


def _in_flight(stage: int, depth: int, chunks: int, micro_batches: int) -> float:
    """Under one forward pass for one backward pass, plain or interleaved (Narayanan et al., 2021)."""
    ahead = depth - stage if chunks == 1 else (2 * (depth - stage - 1) + (chunks - 1) * depth + 1) / chunks
    return max(1, min(micro_batches, ahead))
