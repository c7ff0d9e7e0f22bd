"""Records which swaps were made, which were not and why, and which of them ran."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from runner.errors import RunError
from runner.results.records import NotSwapped, Swapped

USER = "user"


@dataclass
class Witness:
    swaps: list[Swapped] = field(default_factory=list)
    not_swapped: list[NotSwapped] = field(default_factory=list)
    on_entry: Callable[[Swapped | NotSwapped], object] = lambda _: None
    _counts: dict[tuple[str, str], Callable[[], int]] = field(default_factory=dict)

    def expect(self, target: str, op: str, by: str, count: Callable[[], int], *, ran: bool | None = None) -> None:
        """`count` grows when the swap runs, or goes into a graph. `ran` is for one that is decided as it runs."""
        if (target, op) not in self._counts:
            self._counts[target, op] = count
            self.swaps.append(Swapped(target, op, by, ran))
            self.on_entry(self.swaps[-1])
        elif ran:
            next(swap for swap in self.swaps if (swap.target, swap.op) == (target, op)).ran = True

    def pass_over(self, target: str, by: str, reason: str) -> None:
        if (record := NotSwapped(target, by, reason)) not in self.not_swapped:
            self.not_swapped.append(record)
            self.on_entry(record)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around a step, it sets each swap's `ran`. Once is proof: later steps reuse the code, or replay a graph."""
        unproved = [(swap, self._counts[swap.target, swap.op]) for swap in self.swaps if not swap.ran]
        before = [count() for _, count in unproved]
        yield
        for (swap, count), earlier in zip(unproved, before, strict=True):
            swap.ran = count() > earlier
            if swap.by == USER and not swap.ran:
                raise RunError(
                    f"The swap of {swap.target} for {swap.op} did not run in the step. The model must call the target "
                    "by that name: a function that it took with `from ... import` is swapped in the importing module."
                )
