"""How a job's ranks divide a model and its tokens. Importing it does not import torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import isqrt, lcm, log

from runner.errors import ImpossibleError

SIZES = ("replicas", "context", "tensor", "expert")
MOST_SUGGESTED = 3


@dataclass(frozen=True)
class Layout:
    """The ranks form a grid of replicas x shards x context x tensor, with neighbours along the last."""

    ranks: int = 1
    replicas: int = 1
    """Copies of the weights. Each is sharded over its own ranks."""
    context: int = 1
    tensor: int = 1
    expert: int = 1
    """It takes no ranks of its own: each group of this many neighbours divides the experts."""
    one_rank: bool = False
    """Whether rank 0 runs alone, with nothing sent or received."""
    pipeline: int = 1
    """Stages, each a grid of its own. Only a prediction has more than one."""

    @property
    def sequence_parts(self) -> int:
        """How many ranks share one batch."""
        return self.context * self.tensor

    @property
    def state_shards(self) -> int:
        return self.ranks // self.pipeline // self.replicas

    @property
    def is_split(self) -> bool:
        """Whether it changes what a layer computes on a rank, and not only where its weights are kept."""
        return self.sequence_parts * self.expert > 1

    def why_not_the_ranks(self) -> str | None:
        grid = ("pipeline", "replicas", "context", "tensor")
        for names in (grid, ("pipeline", "replicas", "expert")):
            sizes = {name: size for name in names if (size := getattr(self, name)) > 1}
            needed = self.pipeline * self.replicas * (self.sequence_parts if names == grid else self.expert)
            if self.ranks % needed:
                product = " x ".join(f"distributed.{name}={size}" for name, size in sizes.items())
                return f"{product} does not divide {self.ranks} rank{'s' * (self.ranks > 1)}"
        return None

    def require(self, why_not_the_model: Callable[["Layout"], str | None] = lambda _: None) -> None:
        """Refuse it unless it divides the ranks and the model, and name the nearest layouts that do."""
        if not (reason := self.why_not_the_ranks() or why_not_the_model(self)):
            return
        unit = self.pipeline * self.replicas * lcm(self.sequence_parts, self.expert)
        others = {*self._on_these_ranks(), replace(self, ranks=unit * max(1, round(self.ranks / unit)))}
        fitting = [each for each in others if not (each.why_not_the_ranks() or why_not_the_model(each))]
        nearest = sorted(fitting, key=self._distance_to)[:MOST_SUGGESTED]
        raise ImpossibleError(f"{reason}. Nearest valid layouts: {'; or '.join(map(self._changes_to, nearest))}.")

    def _on_these_ranks(self) -> Iterator["Layout"]:
        def choices(name: str, ranks: int) -> set[int]:
            small = [size for size in range(1, isqrt(ranks) + 1) if ranks % size == 0]
            return {1} if getattr(self, name) == 1 else {*small, *(ranks // size for size in small)}

        for replicas in choices("replicas", self.ranks):
            for context in choices("context", shards := self.ranks // replicas):
                for tensor in choices("tensor", shards // context):
                    for expert in choices("expert", shards):
                        yield replace(self, replicas=replicas, context=context, tensor=tensor, expert=expert)

    def _distance_to(self, other: "Layout") -> tuple[float, ...]:
        sizes = [getattr(other, name) for name in ("ranks", *SIZES)]
        ratios = [abs(log(getattr(other, name) / getattr(self, name))) for name in ("ranks", *SIZES)]
        return round(sum(ratios), 9), ratios[0], *sizes

    def _changes_to(self, other: "Layout") -> str:
        changed = [name for name in ("ranks", *SIZES) if getattr(other, name) != getattr(self, name)]
        return " ".join(f"distributed.{name}={getattr(other, name)}" for name in changed)


@dataclass(frozen=True)
class Share:
    """One of the equal parts of a batch's work."""

    index: int = 0
    parts: int = 1

    def of(self, amount: int) -> int:
        """The shares of all parts sum to the amount exactly."""
        return amount * (self.index + 1) // self.parts - amount * self.index // self.parts
