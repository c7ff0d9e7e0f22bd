"""Watches torch's compiler at work and puts what it does on the timeline."""

import inspect
import re
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from traceback import FrameSummary
from types import CodeType
from typing import Any

from runner.errors import describe
from runner.optimize.compile.cache import require_whole_library
from runner.optimize.compile.entry import code_behind
from runner.optimize.compile.keys import TORCH_FOLDER
from runner.optimize.compile.regions import BOUNDARY_NAME
from runner.optimize.compile.resolvers import Call
from runner.optimize.compile.timeline import Line, Timeline
from runner.torch_private import UNAVAILABLE, caches, optional, options
from runner.torch_private import compiler as internals
from runner.torch_private.intercept import Arguments, Around, Proceed, can_intercept, intercept
from runner.undo import UndoLog

PLUMBING = (TORCH_FOLDER, inspect.getfile(code_behind))
PROOF = "proof that no code was left eager"
RECOMPILES = "counting recompiles"
SPANS = "the timeline of Inductor and its caches"


class Watcher:
    """Its methods run around the calls in `intercept.CALLS`. Those that only add spans are left out without `spans`."""

    def __init__(self, timeline: Timeline, undo: UndoLog | None, *, spans: bool = False) -> None:
        """With no `undo` it watches nothing, and leaves torch as it is."""
        self.timeline = timeline
        self.traces: Counter[CodeType] = Counter()
        """How often Dynamo has traced each function."""
        self.lookups = 0
        """How often a cache was asked."""
        self._traced_for: set[tuple[int, object]] = set()
        self._left_eager: dict[tuple[str, str], Line] = {}
        self._depth_of_break: dict[tuple[str, str], int] = {}
        self._is_retrace = False
        self._restarts = 0
        watches: dict[str, dict[str, Around]] = {
            PROOF: {"frame": self.frame, "graph_break": self.graph_break},
            RECOMPILES: {"frame": self.count_trace, "recompile": self.recompile},
            "finding damage in the compile cache": {"find_entry": self.find_entry, "kernel_load": self.kernel_load},
        }
        self.follows_breaks = can_intercept("graph_break")
        """Whether torch tells what a graph break leaves eager. If not, only code with no break is proved compiled."""
        for name in () if self.follows_breaks else filter(can_intercept, ("break_in_words", "break_by_method")):
            watches[PROOF] = {"frame": self.frame, name: self.break_in_words, "step_break": self.break_in_words}
        if spans:
            watches[SPANS] = {
                "autograd_load": partial(self._load, "autograd"),
                "inductor_load": self.inductor_load,
                "inductor_loaded": self.inductor_loaded,
                "inductor_run": self.inductor_run,
                **{f"{level}_store": partial(self._store, level) for level in ("autograd", "inductor")},
                **dict.fromkeys(("kernel_wait", "triton_build"), self.kernel_wait),
            }
        self._watching = {feature for feature, arounds in watches.items() if undo and intercept(feature, arounds, undo)}

    def sees(self, feature: str) -> bool:
        return feature in self._watching and feature not in UNAVAILABLE

    def count_trace(self, arguments: Arguments, proceed: Proceed) -> Any:
        # Models share library code. Only a second trace for the same model is a recompile.
        trace = (id(arguments["code"]), tuple(self.timeline.labels.items()))
        self._is_retrace, self._restarts = trace in self._traced_for, 0
        self._traced_for.add(trace)
        self.traces[arguments["code"]] += 1
        return proceed()

    def frame(self, arguments: Arguments, proceed: Proceed) -> Any:
        code: CodeType = arguments["code"]
        try:
            with self.timeline.phase("trace"):
                return proceed()
        except Exception as error:
            survived = isinstance(error, internals.Unsupported)
            with optional(PROOF):
                survived = survived or options.read("dynamo.suppress_errors")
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

    def recompile(self, arguments: Arguments, proceed: Proceed) -> Any:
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

    def graph_break(self, arguments: Arguments, proceed: Proceed) -> Any:
        error = arguments["exc"]
        if not error.logged and BOUNDARY_NAME not in str(error):
            self._note_break(error, list(error.real_stack or ()))
        return proceed()

    def break_in_words(self, arguments: Arguments, proceed: Proceed) -> Any:
        reason = arguments.get("reason", "Dynamo cannot trace this instruction")
        if BOUNDARY_NAME not in reason:
            stack = list(arguments.get("user_stack") or internals.stack_being_traced())
            self._note_break(Exception(reason.rpartition(":\n\n")[2]), stack)
        return proceed()

    def _note_break(self, error: Exception, stack: list[FrameSummary]) -> None:
        stack = stack or [FrameSummary("unknown", 0, "")]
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

    def inductor_load(self, arguments: Arguments, proceed: Proceed) -> Any:
        # An entry of the autograd cache fetches its forward and backward in this way.
        if "cache_key" in self.timeline.notes_of("compiler_manager_load"):
            return proceed()
        self.timeline.notes_of("compiler_manager_compile")["key"] = arguments["key"]
        return self._load("inductor", arguments, proceed)

    def _load(self, level: str, arguments: Arguments, proceed: Proceed) -> Any:
        with (
            self.timeline.phase("cache"),
            self.timeline.span("compiler_manager_load", cache_level=level, **arguments) as call,
        ):
            call.result = proceed()
            call.notes.setdefault("detail", None if "cache_key" in call.notes else "torch cannot key this graph")
        return call.result

    def find_entry(self, arguments: Arguments, proceed: Proceed) -> Any:
        notes = self.timeline.notes_of("compiler_manager_load")
        entries = caches.entries_of(arguments["cls"], arguments["key"])
        self.lookups += 1
        notes.setdefault("cache_key", arguments["key"])
        notes.setdefault("cache_has_entry", bool(entries))
        for entry in entries:
            with suppress(FileNotFoundError):
                # torch names an entry by its hash, but never compares the two.
                if caches.entry_name(entry.read_bytes()) != entry.name:
                    entry.unlink()
                    notes["detail"] = "the entry is corrupt"
        found = proceed()
        if found[2]["cache_status_detailed"] == "guard_miss":
            notes["detail"] = "the entry's guards do not hold for these shapes"
        return found

    def inductor_loaded(self, arguments: Arguments, proceed: Proceed) -> Any:
        for event in ("compiler_manager_load", "aot_cache_load"):
            self.timeline.notes_of(event).setdefault("sources", []).append(arguments["graph"].source_code)
        return proceed()

    def inductor_run(self, arguments: Arguments, proceed: Proceed) -> Any:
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

    def _store(self, level: str, arguments: Arguments, proceed: Proceed) -> Any:
        self.timeline.notes_of("compiler_manager_compile")["unstored"] = False
        with (
            self.timeline.phase("cache"),
            self.timeline.span("compiler_manager_cache_store", cache_level=level, **arguments) as call,
        ):
            call.result = proceed()
            if not caches.entries_of(getattr(caches, level), arguments["key"]):
                call.notes["skipped"] = "store_condition_not_met"
        return call.result

    def note_skipped_store(self, graph_compile: Call) -> None:
        """Where Inductor ran for a graph, and torch then tried to store nothing."""
        if graph_compile.notes.get("unstored"):
            with self.timeline.span("compiler_manager_cache_store", key=None, cache_level="inductor") as store:
                store.notes["skipped"] = "compiler_returned_no_cache_handle"
                with optional(SPANS):
                    if options.read("inductor.force_disable_caches") or not options.read("inductor.fx_graph_cache"):
                        store.notes["skipped"] = "cache_disabled"

    def kernel_load(self, arguments: Arguments, proceed: Proceed) -> Any:
        require_whole_library(Path(arguments["path"]))
        return proceed()

    def kernel_wait(self, arguments: Arguments, proceed: Proceed) -> Any:
        with self.timeline.phase("kernels"):
            return proceed()


def _headline(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _why_eager(error: Exception) -> str:
    if isinstance(error, internals.Unsupported):
        return _headline(error)
    return "an error was suppressed: " + " ".join(describe(error).split("\n")[:2])
