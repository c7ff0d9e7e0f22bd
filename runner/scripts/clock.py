"""Moments of a job, as the device reaches them. Taking and reading one waits for nothing."""

from time import perf_counter
from typing import Any

import torch

from runner.torch_private import taps

Mark = tuple[float, Any]
"""The host's time, and on an accelerator an event in the job's stream."""


class Clock:
    def __init__(self) -> None:
        self.place = torch.device("cpu")
        self._api: Any = None
        self._stream: Any = None
        self._index, self._stream_id = 0, -1

    def use(self, place: torch.device) -> None:
        """The first accelerator stays, since the events of two cannot be set against each other."""
        if self._api is None:
            self.place, self._api, self._index = place, getattr(torch, place.type), place.index or 0

    @property
    def is_free(self) -> bool:
        return self._api is None

    def is_capturing(self) -> bool:
        """While a device graph is captured, an event would become part of it, and asking about one would spoil it."""
        return self._api is not None and bool(self._api.is_current_stream_capturing())

    def mark(self) -> Mark:
        if self._api is None or self.is_capturing():
            return perf_counter(), None
        event = self._api.Event(enable_timing=True)
        # The public `current_stream` takes longer than all the rest, so it is asked only once the stream has changed.
        if (current := taps.current_stream(self._index).stream_id) != self._stream_id:
            self._stream, self._stream_id = self._api.current_stream(self.place), current
        event.record(self._stream)
        return perf_counter(), event


def is_reached(mark: Mark) -> bool:
    return mark[1] is None or bool(mark[1].query())


def between(start: Mark, end: Mark) -> float:
    """Seconds. Both must have been reached."""
    if start[1] is None or end[1] is None:
        return end[0] - start[0]
    return max(0.0, float(start[1].elapsed_time(end[1])) / 1e3)
