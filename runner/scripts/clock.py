"""Moments of a job, as the device reaches them. Taking and reading one waits for nothing."""

from time import perf_counter
from typing import Any

import torch

Mark = tuple[float, Any]
"""The host's time, and on an accelerator an event in the job's stream."""


class Clock:
    def __init__(self) -> None:
        self.place = torch.device("cpu")
        self._api: Any = None

    def use(self, place: torch.device) -> None:
        self.place, self._api = place, None if place.type == "cpu" else getattr(torch, place.type)

    def is_capturing(self) -> bool:
        """While a device graph is captured, an event would become part of it, and asking about one would spoil it."""
        return self._api is not None and bool(self._api.is_current_stream_capturing())

    def mark(self) -> Mark:
        if self._api is None or self.is_capturing():
            return perf_counter(), None
        event = self._api.Event(enable_timing=True)
        event.record(self._api.current_stream(self.place))
        return perf_counter(), event


def is_reached(mark: Mark) -> bool:
    return mark[1] is None or bool(mark[1].query())


def between(start: Mark, end: Mark) -> float:
    """Seconds. Both must have been reached."""
    if start[1] is None or end[1] is None or start[1].device != end[1].device:
        return end[0] - start[0]
    return max(0.0, float(start[1].elapsed_time(end[1])) / 1e3)
