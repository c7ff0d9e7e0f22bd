"""The points of a sweep, made on demand from their index."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runner.config.overrides import MOST_POINTS, Axis
from runner.errors import InputError, unknown
from runner.results.mappings import label_of

MOST_NAME_LENGTH = 48


@dataclass(frozen=True)
class Point:
    index: int
    folder: str
    overrides: list[str]
    swept: dict[str, str]

    @property
    def label(self) -> str:
        return label_of(self.swept) or self.folder


class Grid:
    def __init__(self, axes: Sequence[Axis], paired: list[Any]) -> None:
        self.axes = [axis for axis in axes if not axis.key.startswith("hydra")]
        self.swept = [axis for axis in self.axes if len(axis.values) > 1]
        self.dimensions = _dimensions(self.swept, paired)
        """Axes that advance together."""
        self.lengths = [len(together[0].values) for together in self.dimensions]
        self.size = math.prod(self.lengths)
        if self.size > MOST_POINTS:
            raise InputError(f"The sweep has more points than the limit of {MOST_POINTS:,}. Sweep fewer values.")

    @property
    def labels(self) -> dict[str, list[str]]:
        """The values of each swept key."""
        return {axis.key: [axis.label(position) for position in range(len(axis.values))] for axis in self.swept}

    def index_of(self, positions: Sequence[int]) -> int:
        return sum(position * math.prod(self.lengths[at + 1 :]) for at, position in enumerate(positions))

    def positions_of(self, index: int) -> list[int]:
        """The last axis changes fastest, as in Hydra."""
        return [index // math.prod(self.lengths[at + 1 :]) % length for at, length in enumerate(self.lengths)]

    def distance(self, one: int, other: int) -> int:
        """On how many dimensions two points differ."""
        return sum(a != b for a, b in zip(self.positions_of(one), self.positions_of(other), strict=True))

    def point(self, index: int) -> Point:
        placed = zip(self.dimensions, self.positions_of(index), strict=True)
        position_on = {axis.key: position for together, position in placed for axis in together}
        swept = {axis.key: axis.label(position_on[axis.key]) for axis in self.swept}
        words = re.findall(r"[A-Za-z0-9]+", " ".join(swept.values()))
        folder = "_".join([str(index).zfill(len(str(self.size - 1))), *words])[:MOST_NAME_LENGTH].rstrip("_")
        return Point(index, folder, [axis.override(position_on.get(axis.key, 0)) for axis in self.axes], swept)


def _dimensions(swept: list[Axis], paired: list[Any]) -> list[list[Axis]]:
    by_key = {axis.key: axis for axis in swept}
    together_with: dict[str, list[Axis]] = {}
    for keys in paired if all(isinstance(keys, list) for keys in paired) else [paired]:
        for key in map(str, keys):
            if key not in by_key:
                raise unknown("swept key in sweep.paired:", key, by_key)
            if key in together_with:
                raise InputError(f"sweep.paired names {key} twice. Put all keys that advance together in one list.")
            together_with[key] = [by_key[other] for other in keys if other in by_key]
        if len({len(by_key[key].values) for key in keys}) > 1:
            counts = ", ".join(f"{key} has {len(by_key[key].values)}" for key in keys)
            raise InputError(f"Paired keys need equally many values, but {counts}.")
    groups = [together_with.get(axis.key, [axis]) for axis in swept]
    return list({group[0].key: group for group in groups}.values())
