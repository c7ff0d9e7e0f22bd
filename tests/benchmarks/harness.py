"""What each bench_<topic>.py yields from `measure(device)`."""

import time
from dataclasses import dataclass


@dataclass
class Comparison:
    """Both figures come from one run on one machine, and less is better."""

    what: str
    ours: float
    peer: float | None = None
    peer_name: str = ""
    unit: str = "s"
    target: float | None = None
    """The least ratio of the peer's figure to ours; with no peer, the most that ours may be."""
    floor: float | None = None
    """What neither side can go under, such as importing torch."""

    @property
    def ratio(self):
        return None if self.peer is None else self.peer / self.ours if self.ours else float("inf")

    @property
    def is_met(self):
        if self.target is None:
            return None
        return self.ours <= self.target if self.peer is None else self.ratio >= self.target


def seconds_of(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
