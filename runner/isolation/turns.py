"""Runs that take turns, so that a machine's drift hits them all alike. Each has a thread, and only one goes on."""

import threading
from dataclasses import dataclass
from secrets import token_hex
from typing import Literal

from runner.isolation.server_process import STOP

Wish = Literal["sample", "finish", "start", "meet"]
"""To take more samples, to go on after the last of them, to start a repeat, or to begin sampling with the others."""

MOST_SHARE_OF_MEMORY = 0.1
"""What the processes that wait for their turn may hold together."""
SECONDS_BETWEEN_LOOKS = 0.1


@dataclass(eq=False)
class Seat:
    circle: "Circle"
    wish: Wish = "start"
    repeat: int = 0
    turns: int = 0
    share_of_memory: float = 0.0
    meeting: str | None = None

    @property
    def has_company(self) -> bool:
        return len(self.circle.seats) > 1

    def before_repeat(self, repeat: int) -> None:
        self.repeat = repeat
        self.circle.wait(self, "start")

    def pass_turn(self, wish: Wish, share_of_memory: float) -> str | None:
        """It gives the name that is shared by all who sample together, or None for one that is alone."""
        self.share_of_memory = share_of_memory
        self.turns += 1
        self.circle.wait(self, wish)
        return self.meeting


class Circle:
    """Take the seats, then `open` it. Every seat must `leave` in the end."""

    def __init__(self) -> None:
        self.seats: list[Seat] = []
        self._changed = threading.Condition()
        self._running: Seat | None = None

    def join(self) -> Seat:
        self.seats.append(seat := Seat(self))
        return seat

    def open(self) -> None:
        with self._changed:
            self._hand_on()

    def wait(self, seat: Seat, wish: Wish) -> None:
        with self._changed:
            if seat is self._running and (wish, seat.repeat) != ("start", 0):
                seat.wish = wish
                self._hand_on()
            while seat is not self._running and not STOP.is_set():
                self._changed.wait(SECONDS_BETWEEN_LOOKS)

    def leave(self, seat: Seat) -> None:
        with self._changed:
            self.seats.remove(seat)
            if seat is self._running:
                self._hand_on()

    def _hand_on(self) -> None:
        met = [seat for seat in self.seats if seat.wish == "meet"]
        is_full = sum(seat.share_of_memory for seat in met) > MOST_SHARE_OF_MEMORY

        def urgency(seat: Seat) -> tuple[int, ...]:
            # Every other repeat goes backwards, so that no run is always the first.
            place = self.seats.index(seat) * (-1 if seat.repeat % 2 else 1)
            if seat.wish in ("sample", "finish"):
                return 0, seat.wish == "finish", seat.turns, place
            return 1, not (is_full and seat in met), seat.repeat, seat in met, place

        self._running = min(self.seats, key=urgency, default=None)
        if self._running in met:
            name = token_hex(6) if len(met) > 1 else None
            for seat in met:
                seat.wish, seat.turns, seat.meeting = "sample", 0, name
        self._changed.notify_all()
