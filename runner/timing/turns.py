"""Sampling in short turns with other processes, so that each pair of turns meets the same machine."""

from collections.abc import Callable
from math import inf
from time import perf_counter

Take = Callable[[int], list[list[float]]]
"""Takes so many samples of each step, in alternation: one list of seconds for each step."""

TURN_SECONDS = 0.03
COLD_BELOW_SECONDS = 0.1
"""A shorter step's first call in a turn refills the caches that the others emptied, so it is no sample."""


class Turns:
    def __init__(self, meet: Callable[[], str | None], pass_on: Callable[[], object]) -> None:
        """Both return once it is our turn. `meet` gives the name of the meeting, or None if nobody else came."""
        self._meet, self._pass_on = meet, pass_on
        self.meeting: str | None = None
        self.lengths: list[int] = []
        """The samples in each turn."""
        self._off_the_clock, self._turn_ends = 0.0, 0.0
        self._shortest = inf

    def now(self) -> float:
        """A clock that stands still between our turns."""
        return perf_counter() - self._off_the_clock

    def around(self, take: Take) -> Take:
        """Waits until the others have warmed up too."""
        started = perf_counter()
        self.meeting = self._meet()
        self._off_the_clock += perf_counter() - started

        def begin_turn() -> None:
            started = perf_counter()
            if self.lengths:
                self._pass_on()
            if not self.lengths or self._shortest < COLD_BELOW_SECONDS:
                take(1)
            self._off_the_clock += perf_counter() - started
            self._turn_ends = self.now() + TURN_SECONDS
            self.lengths.append(0)

        def take_in_turns(count: int) -> list[list[float]]:
            samples = []
            for _ in range(count):
                if not self.lengths or self.now() >= self._turn_ends:
                    begin_turn()
                samples.append([each for (each,) in take(1)])
                self.lengths[-1] += 1
                self._shortest = min(self._shortest, *samples[-1])
            return list(map(list, zip(*samples, strict=True)))

        return take_in_turns if self.meeting else take
