"""Watches torch's compiler at work and puts what it does on the timeline."""

import inspect
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from traceback import FrameSummary
from types import CodeType
from typing import Any

from runner.errors import describe
from runner.optimize.compile.cache import entries_of, is_corrupt, require_whole_library
from runner.optimize.compile.entry import code_behind
from runner.optimize.compile.keys import TORCH_FOLDER
from runner.optimize.compile.regions import BOUNDARY_NAME
from runner.optimize.compile.timeline import Timeline
from runner.pipeline import Facts
from runner.torch_private import compiler as internals
from runner.undo import UndoLog

Proceed = Callable[[], Any]
PLUMBING = (TORCH_FOLDER, inspect.getfile(code_behind))


class Watcher:
    """Each method that is named in `internals.WATCHED` runs in place of that call, and lets it proceed."""

    def __init__(self, timeline: Timeline, undo: UndoLog) -> None:
        self.timeline = timeline
        self.traces: Counter[CodeType] = Counter()
        """How often Dynamo has traced each function."""
        self._traced_for: set[tuple[int, object]] = set()
        self._left_eager: dict[tuple[str, str], Facts] = {}
        self._depth_of_break: dict[tuple[str, str], int] = {}
        self._is_retrace = False
        self._restarts = 0
        for name, (owner, attribute, _) in internals.WATCHED.items():
            _intercept(owner, attribute, getattr(self, name), undo)

    def frame(self, arguments: Facts, proceed: Proceed) -> Any:
        code: CodeType = arguments["code"]
        # Cases share library code. Only a second trace for the same case is a recompile.
        trace = (id(code), tuple(self.timeline.labels.items()))
        self._is_retrace, self._restarts = trace in self._traced_for, 0
        self._traced_for.add(trace)
        self.traces[code] += 1
        try:
            with self.timeline.phase("trace"):
                return proceed()
        except Exception as error:
            survived = isinstance(error, internals.Unsupported) or internals.dynamo_config.suppress_errors
            named = code_behind(code, arguments["locals"])
            where = f"{named.co_filename}:{named.co_firstlineno}"
            if survived and BOUNDARY_NAME in str(error):
                # It calls a region from a loop, where Dynamo cannot go on after the call.
                self.timeline.instant("eager_caller", function=named.co_name, where=where)
            elif survived:
                facts = {"function": named.co_name, "where": where, "reason": _why_eager(error)}
                self._left_eager[code.co_filename, code.co_name] = facts
                self.timeline.instant("eager_frame", **facts)
            raise

    def recompile(self, arguments: Facts, proceed: Proceed) -> Any:
        reasons = proceed()
        if self._is_retrace:
            code = code_behind(arguments["frame"].f_code, arguments["frame"].f_locals)
            reason = reasons[0] if reasons else "unknown"
            # Dynamo appends the line that made the guard where it knows it.
            named = re.findall(r'File "([^"]+)", line (\d+)', reason) or re.findall(r"# (\S+):(\d+) in ", reason)
            file, line = named[-1] if named else (code.co_filename, code.co_firstlineno)
            summary = reason.partition("\n")[0].partition("  #")[0].strip()
            self.timeline.instant("recompile", function=code.co_name, where=f"{file}:{line}", reason=summary)
        return reasons

    def graph_break(self, arguments: Facts, proceed: Proceed) -> Any:
        error = arguments["exc"]
        if not error.logged and BOUNDARY_NAME not in str(error):
            self._note_break(error, list(error.real_stack or [FrameSummary("unknown", 0, "")]))
        return proceed()

    def _note_break(self, error: Exception, stack: list[FrameSummary]) -> None:
        last = next((frame for frame in reversed(stack) if not frame.filename.startswith(PLUMBING)), stack[-1])
        where, reason = f"{last.filename}:{last.lineno}", _headline(error)
        # Dynamo meets a break once from each function on the way down to it.
        is_repeat = len(stack) < self._depth_of_break.get((where, reason), 0)
        self._depth_of_break[where, reason] = len(stack)
        if is_repeat:
            return
        self.timeline.instant("graph_break", reason=reason, where=where, source=last.line)
        # Dynamo gives no word of these: all that a checkpoint runs, torch's own modules, and a function that it gave
        # up on for an earlier case.
        if internals.is_inside_checkpoint(error):
            self.timeline.instant("eager_frame", function="a checkpointed block", where=where, reason=reason)
        for frame in stack:
            if frame.filename.startswith(TORCH_FOLDER) and frame.name == "forward":
                at = f"{frame.filename}:{frame.lineno}"
                self.timeline.instant("eager_frame", function=frame.name, where=at, reason=f"{reason} at {where}")
            elif facts := self._left_eager.get((frame.filename, frame.name)):
                self.timeline.instant("eager_frame", **facts)

    def autograd_load(self, arguments: Facts, proceed: Proceed) -> Any:
        return self._load("autograd", arguments, proceed)

    def inductor_load(self, arguments: Facts, proceed: Proceed) -> Any:
        # An entry of the autograd cache fetches its forward and backward in this way.
        if "cache_key" in self.timeline.notes_of("compiler_manager_load"):
            return proceed()
        self.timeline.notes_of("compiler_manager_compile")["key"] = arguments["key"]
        return self._load("inductor", arguments, proceed)

    def _load(self, level: str, arguments: Facts, proceed: Proceed) -> Any:
        with (
            self.timeline.phase("cache"),
            self.timeline.span("compiler_manager_load", cache_level=level, **arguments) as call,
        ):
            call.result = proceed()
            call.notes.setdefault("detail", None if "cache_key" in call.notes else "torch cannot key this graph")
        return call.result

    def find_entry(self, arguments: Facts, proceed: Proceed) -> Any:
        notes = self.timeline.notes_of("compiler_manager_load")
        entries = entries_of(arguments["cls"], arguments["key"])
        notes.setdefault("cache_key", arguments["key"])
        notes.setdefault("cache_has_entry", bool(entries))
        for entry in entries:
            if is_corrupt(entry):
                entry.unlink(missing_ok=True)
                notes["detail"] = "the entry is corrupt"
        found = proceed()
        if found[2]["cache_status_detailed"] == "guard_miss":
            notes["detail"] = "the entry's guards do not hold for these shapes"
        return found

    def inductor_loaded(self, arguments: Facts, proceed: Proceed) -> Any:
        for event in ("compiler_manager_load", "aot_cache_load"):
            self.timeline.notes_of(event).setdefault("sources", []).append(arguments["graph"].source_code)
        return proceed()

    def inductor_run(self, arguments: Facts, proceed: Proceed) -> Any:
        graph_notes = self.timeline.notes_of("compiler_manager_compile")
        graph_notes["unstored"] = True
        named = {"key": graph_notes.pop("key", None), **arguments.pop("graph_kwargs", {}), **arguments}
        with self.timeline.phase("inductor"), self.timeline.span("compiler_compile", **named) as call:
            try:
                call.result = proceed()
            except internals.RestartAnalysis:
                self._restarts += 1
                call.notes["restart_count"] = self._restarts
                raise
        return call.result

    def autograd_store(self, arguments: Facts, proceed: Proceed) -> Any:
        return self._store("autograd", arguments, proceed)

    def inductor_store(self, arguments: Facts, proceed: Proceed) -> Any:
        return self._store("inductor", arguments, proceed)

    def _store(self, level: str, arguments: Facts, proceed: Proceed) -> Any:
        self.timeline.notes_of("compiler_manager_compile")["unstored"] = False
        with (
            self.timeline.phase("cache"),
            self.timeline.span("compiler_manager_cache_store", cache_level=level, **arguments) as call,
        ):
            call.result = proceed()
            if not entries_of(internals.CACHES[level], arguments["key"]):
                call.notes["skipped"] = "store_condition_not_met"
        return call.result

    def kernel_load(self, arguments: Facts, proceed: Proceed) -> Any:
        require_whole_library(Path(arguments["path"]))
        return proceed()

    def kernel_wait(self, arguments: Facts, proceed: Proceed) -> Any:
        with self.timeline.phase("kernels"):
            return proceed()

    kernel_build = kernel_wait


def _intercept(owner: Any, attribute: str, around: Callable[[Facts, Proceed], Any], undo: UndoLog) -> None:
    declared = inspect.getattr_static(owner, attribute)
    is_bound_specially = isinstance(declared, staticmethod | classmethod)
    function = declared.__func__ if is_bound_specially else declared
    signature = inspect.signature(function)

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        arguments.pop("self", None)
        return around(arguments, lambda: function(*args, **kwargs))

    undo.set_attribute(owner, attribute, type(declared)(intercepted) if is_bound_specially else intercepted)


def _headline(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _why_eager(error: Exception) -> str:
    if isinstance(error, internals.Unsupported):
        return _headline(error)
    return "an error was suppressed: " + " ".join(describe(error).split("\n")[:2])
