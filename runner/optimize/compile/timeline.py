"""The timeline: what the compiler does, as one line of attributes for each event."""

import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from runner.errors import describe
from runner.optimize.compile.resolvers import BUILT_IN, Call, Resolver
from runner.undo import UndoLog

Line = dict[str, Any]
"""Resolvers may add any attribute."""

log = logging.getLogger(__name__)


class Timeline:
    def __init__(
        self,
        resolvers: Mapping[str, Sequence[Resolver]] | None = None,
        write: Callable[[Line, dict[str, str]], None] = lambda line, attached: None,
    ) -> None:
        """`resolvers` add to the built-in ones. `write` gets each line at once, with the texts attached to it."""
        self.lines: list[Line] = []
        self.labels: Line = {}
        self.count = 0
        self.seconds_by_phase: dict[str, float] = {}
        self.own_seconds = 0.0
        """What resolving and writing has cost."""
        self._resolvers, self._write_out = resolvers or {}, write
        self._open_calls: list[Call] = []
        self._nested_seconds = [0.0]
        self._warned_of: set[str] = set()

    def write_to(self, lines: list[Line], labels: Line, undo: UndoLog) -> None:
        """Until `undo` unwinds, the events are one model's. They join its lines, each with these labels."""
        undo.set_attribute(self, "lines", lines)
        undo.set_attribute(self, "labels", labels)

    @contextmanager
    def span(self, event: str, **arguments: Any) -> Iterator[Call]:
        """`before`, then `after` or `failed`. Set `result` on the call that this gives."""
        call = Call(event, "before", self._inherited() | arguments)
        self._write(call)
        self._open_calls.append(call)
        start = time.perf_counter()
        try:
            yield call
            call.phase = "after"
        except BaseException as error:
            call.phase, call.error = "failed", error
            raise
        finally:
            self._open_calls.pop()
            self._write(call, duration=time.perf_counter() - start)

    def instant(self, event: str, **arguments: Any) -> None:
        self._write(Call(event, "instant", arguments))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Count the time spent here, less that of phases inside, towards `seconds_by_phase`."""
        self._nested_seconds.append(0.0)
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            own = seconds - self._nested_seconds.pop()
            self._nested_seconds[-1] += seconds
            self.seconds_by_phase[name] = self.seconds_by_phase.get(name, 0.0) + own

    def notes_of(self, event: str) -> dict[str, Any]:
        """The notes of the innermost such call in progress. With none, what is noted is dropped."""
        return next((call.notes for call in reversed(self._open_calls) if call.event == event), {})

    def _inherited(self) -> Line:
        outer = self._open_calls[-1].arguments if self._open_calls else {}
        return {key: outer[key] for key in ("graph_index", "runtime_shape", "backend_name") if key in outer}

    def _write(self, call: Call, **measured: float) -> None:
        start = time.perf_counter()
        fixed: Line = {"index": self.count, "time": time.time(), "event": call.event, "phase": call.phase}
        fixed |= self.labels | measured
        if call.error is not None:
            fixed |= {"error_type": type(call.error).__name__, "error_message": str(call.error)}
        line = fixed | self._resolve(call) | fixed
        attached, call.attached = call.attached, {}
        self._write_out(line, attached)
        self.lines.append(line)
        self.count += 1
        self.own_seconds += time.perf_counter() - start

    def _resolve(self, call: Call) -> Line:
        attributes: Line = {}
        for resolver in (*BUILT_IN[call.event], *self._resolvers.get(call.event, ())):
            try:
                attributes |= json.loads(json.dumps(dict(resolver(call) or {}), default=repr, allow_nan=False))
            except (Exception, SystemExit) as error:
                problem = f"{getattr(resolver, '__name__', resolver)}: {describe(error)}"
                attributes.setdefault("resolver_errors", []).append(problem)
                if problem not in self._warned_of:
                    self._warned_of.add(problem)
                    log.warning("A resolver of %s failed. %s", call.event, problem)
        return attributes
