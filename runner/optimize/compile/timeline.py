"""The timeline: each event is written as it happens, as a line of JSON and as a span for Perfetto."""

import json
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.errors import describe
from runner.pipeline import Facts
from runner.undo import UndoLog

SPANS = (
    "graph_split",
    "piecewise_compile",
    "compiler_manager_compile",
    "compiler_manager_load",
    "compiler_compile",
    "compiler_manager_cache_store",
    "aot_cache_load",
    "aot_compile",
    "aot_artifact_save",
)
INSTANTS = ("graph_break", "recompile", "eager_frame", "eager_caller", "piece_mismatch", "fallback")
EVENTS = SPANS + INSTANTS

log = logging.getLogger(__name__)


@dataclass
class Call:
    """What a resolver gets. It returns attributes for the event's line, or None."""

    event: str
    phase: str
    """before, after, failed or instant."""
    arguments: dict[str, Any]
    result: Any = None
    error: BaseException | None = None
    notes: Facts = field(default_factory=dict)
    """What was learnt during the call that its result does not tell."""
    attached: dict[str, str] = field(default_factory=dict)

    def attach(self, name: str, text: str) -> None:
        """Keep a text file with the event."""
        if Path(name).name != name or name in ("", ".."):
            raise ValueError(f"{name!r} is not a plain file name")
        self.attached[name] = text


Resolver = Callable[[Call], Mapping[str, Any] | None]


class Timeline:
    def __init__(self, folder: Path, resolvers: Mapping[str, Sequence[Resolver]], undo: UndoLog) -> None:
        self.folder = folder
        self.lines: list[Facts] = []
        self.labels: Facts = {}
        """Goes on every line: the case, and whether the compile is only for the check."""
        self.seconds_by_phase: dict[str, float] = {}
        self.own_seconds = 0.0
        """What resolving and writing has cost."""
        self._resolvers = resolvers
        self._open_calls: list[Call] = []
        self._nested_seconds = [0.0]
        self._failed_resolvers: Counter[str] = Counter()
        self._lines_file = undo.enter((folder / "timeline.jsonl").open("w", encoding="utf-8", buffering=1))
        self._perfetto = undo.enter((folder / "perfetto.json").open("w", encoding="utf-8", buffering=1))
        # Perfetto reads the list without its closing bracket too, which is what a crash leaves.
        self._perfetto.write("[" + json.dumps({"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "torch"}}))
        undo.defer("the Perfetto trace", lambda: self._perfetto.write("\n]\n"))
        self._pid = os.getpid()
        self.add_to_perfetto(json.dumps({"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "timeline"}}))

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

    def notes_of(self, event: str) -> Facts:
        """The notes of the innermost such call in progress. With none, what is noted is dropped."""
        return next((call.notes for call in reversed(self._open_calls) if call.event == event), {})

    def add_to_perfetto(self, event_json: str) -> None:
        # A forked compile worker inherits the open file.
        if os.getpid() == self._pid:
            self._perfetto.write(",\n" + event_json)

    def _inherited(self) -> Facts:
        outer = self._open_calls[-1].arguments if self._open_calls else {}
        return {key: outer[key] for key in ("graph_index", "runtime_shape", "backend_name") if key in outer}

    def _write(self, call: Call, **measured: float) -> None:
        start = time.perf_counter()
        fixed: Facts = {"index": len(self.lines), "time": time.time(), "event": call.event, "phase": call.phase}
        fixed |= self.labels | measured
        if call.error is not None:
            fixed |= {"error_type": type(call.error).__name__, "error_message": str(call.error)}
        line = fixed | self._resolve(call) | fixed
        if call.attached:
            line["files"] = self._save_files(call, Path("events", f"{line['index']:05}_{call.event}"))
        self.lines.append(line)
        self._lines_file.write(json.dumps(line) + "\n")
        kind = {"before": "B", "instant": "i"}.get(call.phase, "E")
        span = {"name": call.event, "ph": kind, "ts": line["time"] * 1e6, "pid": 1, "tid": 0, "args": line}
        self.add_to_perfetto(json.dumps(span))
        self.own_seconds += time.perf_counter() - start

    def _resolve(self, call: Call) -> Facts:
        attributes: Facts = {}
        for resolver in self._resolvers.get(call.event, ()):
            try:
                attributes |= json.loads(json.dumps(dict(resolver(call) or {}), default=repr, allow_nan=False))
            except (Exception, SystemExit) as error:
                problem = f"{getattr(resolver, '__name__', resolver)}: {describe(error)}"
                attributes.setdefault("resolver_errors", []).append(problem)
                self._failed_resolvers[problem] += 1
                if self._failed_resolvers[problem] == 1:
                    log.warning("A resolver of %s failed. %s", call.event, problem)
        return attributes

    def _save_files(self, call: Call, relative: Path) -> list[str]:
        (self.folder / relative).mkdir(parents=True, exist_ok=True)
        files, call.attached = call.attached, {}
        for name, text in files.items():
            (self.folder / relative / name).write_text(str(text), encoding="utf-8", errors="replace")
        return [(relative / name).as_posix() for name in files]
