"""One run of the stage: for each case, compile, take the first step, check, and sum up."""

import logging
import time
from functools import cache, partial
from pathlib import Path

import torch

from runner.errors import RunError, describe, is_out_of_memory, unknown
from runner.garbage import collections_rare
from runner.optimize.compile import keys
from runner.optimize.compile.background import building_in_background
from runner.optimize.compile.cache import Cache
from runner.optimize.compile.graphs import GraphCompiler
from runner.optimize.compile.resolvers import BUILT_IN
from runner.optimize.compile.strategies import CompiledCase
from runner.optimize.compile.structured_trace import StructuredTrace
from runner.optimize.compile.summary import summarise
from runner.optimize.compile.timeline import EVENTS, Resolver, Timeline
from runner.optimize.compile.watch import Watcher
from runner.pipeline import Case, Facts, Run, UndoLog
from runner.stages.compile import CompileStage
from runner.stages.compile.check import Check
from runner.targets import load_target
from runner.torch_private import compiler as internals
from runner.workloads.instance import Instance

log = logging.getLogger(__name__)


class Session:
    def __init__(self, settings: CompileStage, run: Run, folder: Path) -> None:
        self.settings, self.run = settings, run
        self.fresh_process = not internals.has_compiled_kernels()
        with run.importing("the compiler"):
            run.device.load_compiler()
            internals.start_dynamo()
            self.backend = _backend(settings)
            resolvers = {event: [*BUILT_IN[event], *_users_resolvers(settings, event)] for event in EVENTS}
        if settings.backend == "inductor" and not run.device.is_accelerator:
            internals.require_cpp_compiler()
        self.cache = Cache(settings, keys.folder_key(run), run.undo)
        run.undo.defer("compiled code", internals.forget_compiled_code)
        # The watch lasts to the end of the run, as a case may compile again while a later stage times it.
        self.timeline = Timeline(folder, resolvers, run.undo)
        self.watcher = Watcher(self.timeline, run.undo)
        if settings.trace:
            StructuredTrace(self.timeline, run.undo)

    def compile_cases(self) -> Facts:
        with self.run.undo.scope() as undo:
            undo.enter(collections_rare())
            internals.skip_guard_timing(undo)
            if self.settings.forked_workers and self.run.device.compile_workers_may_fork:
                internals.fork_kernel_workers(self.settings.forked_workers, undo)
            self.run.for_each_case(self._compile_case)
        return {
            "cache": self.settings.cache,
            "cache_folder": str(self.cache.folder) if self.settings.cache == "shared" else None,
            "fresh_process": self.fresh_process,
        }

    def _compile_case(self, case: Case) -> None:
        if case.record.candidate:
            case.facts["compile"] = {"strategy": None, "compiled": False, "reason": "the candidate is timed as it is"}
            return
        case.facts["compile"] = {
            "backend": self.settings.backend,
            "cache": self.settings.cache,
            "compiled": False,
            "first_step_seconds": None,
            "check": None,
        }
        peak = self._first_step_despite_damage(case)
        # The benchmark stage checks operators, with or without this one.
        if self.settings.check and not case.checks_itself:
            self._check(case, peak)

    def _first_step_despite_damage(self, case: Case) -> int | None:
        """A damaged kernel file shows only as an error when loaded, so a failure is tried again in an empty cache."""
        start = len(self.timeline.lines)
        try:
            return self._first_step(case)
        except Exception as error:
            if isinstance(error, RunError) or is_out_of_memory(error):
                raise
            asked_cache = any(line["event"] == "compiler_manager_load" for line in self.timeline.lines[start:])
            if self.cache.was_empty or not asked_cache or self.run.part.ranks > 1:
                raise
            damage = describe(error).partition("\n")[0]
        case.transforms.pop()
        with self.cache.new_generation():
            peak = self._first_step(case)
        log.warning("The compile cache was damaged (%s). It starts again in %s.", damage, self.cache.folder)
        case.facts["compile"]["cache_damage"] = damage
        return peak

    def _first_step(self, case: Case) -> int | None:
        """Gives the step's peak memory."""
        self.timeline.seconds_by_phase.clear()
        before, compiled = dict(case.facts["compile"]), self._new_compile(case=case.name)
        peak = self._step_with(case, compiled)
        facts = case.facts["compile"]
        if not compiled.note_idle_regions():
            facts |= compiled.facts
            return peak
        case.transforms.pop()
        case.facts["compile"] = before
        why = "regional was tried, but the step never calls the forward of the repeated blocks"
        peak = self._step_with(case, self._new_compile(why, case=case.name))
        for key in ("first_step_seconds", "tracing_seconds"):
            before[key] += facts[key]
        return peak

    def _step_with(self, case: Case, compiled: CompiledCase) -> int | None:
        device, facts, phases = self.run.device, case.facts["compile"], self.timeline.seconds_by_phase
        case.add_transform("compile", partial(self._keep_facts_current, case, compiled))
        with case.open(device.torch_device, "candidate") as instance:
            device.synchronize()
            device.reset_peak_memory()
            start, tracing_before, checking_before = (
                time.perf_counter(),
                self._tracing_seconds(),
                phases.get("check", 0),
            )
            with self.timeline.phase("run"), building_in_background(self.timeline):
                instance.step()
                device.synchronize()
            facts["first_step_seconds"] = time.perf_counter() - start - (phases.get("check", 0) - checking_before)
            facts["seconds_by_phase"] = dict(phases)
            facts["tracing_seconds"] = self._tracing_seconds() - tracing_before
            return device.peak_memory()

    def _tracing_seconds(self) -> float:
        return self.timeline.own_seconds + internals.structured_trace_seconds()

    def _check(self, case: Case, peak: int | None) -> None:
        self.run.progress(f"{case.name}: checking against eager")
        self.run.device.empty_cache()
        self.run.device.reset_peak_memory()
        start = time.perf_counter()
        facts = case.facts["compile"]
        why_whole = facts["why"] if facts["strategy"] == "whole" else ""
        another_compile = partial(self._new_compile, why_whole, case=case.name, for_check=True)
        verdict = Check(self.settings, self.run, another_compile)(case, peak)
        verdict |= {"seconds": time.perf_counter() - start, "peak_memory": self.run.device.peak_memory()}
        case.facts["compile"] |= {"check": verdict, "peak_memory": peak}
        if verdict["passed"] is None:
            log.warning("%s is unchecked: %s.", case.name, verdict["reason"])
        if 2 * len(verdict.get("noisy", ())) > verdict.get("tensors", 0):
            counts = (len(verdict["noisy"]), verdict["tensors"], case.name)
            log.warning("Eager's own error hides a wrong result in %d of the %d tensors of %s.", *counts)
        if self.run.agree(verdict["passed"] is False):
            if not verdict.get("conclusive", True):
                raise RunError(
                    f"The compiled result cannot be checked: in eager mode, {verdict['reason']}. "
                    "Mend the workload or its inputs, or use a wider dtype."
                )
            raise RunError(
                f"The compiled result is wrong: {verdict['reason'] or 'another rank found it so'}. "
                "compile.debug=true names the first piece that differs."
            )

    def _new_compile(self, why_whole: str = "", **labels: object) -> CompiledCase:
        # Asked at the first graph: building a workload may register decompositions.
        run_key = cache(partial(keys.run_key, self.run))
        compiler = GraphCompiler(
            self.settings, self.backend, self.timeline, run_key, self.cache.folder, self.run.code_keys
        )
        return CompiledCase(compiler, self.watcher.traces, labels, why_whole)

    def _keep_facts_current(self, case: Case, compiled: CompiledCase, instance: Instance, undo: UndoLog) -> None:
        """The case's transform. Whichever stage opens the case, what it compiles there joins the case's facts."""
        start = len(self.timeline.lines)

        def sum_up() -> None:
            facts = case.facts["compile"]
            said = facts.get("reason")
            compiled.lines += self.timeline.lines[start:]
            facts |= summarise(compiled.lines, sharded=self.run.part.ranks > 1)
            if self.settings.backend != "inductor":
                facts["kernels"] = None
            if facts["first_step_seconds"] is None:
                facts |= {"compiled": False, "reason": "the first step failed"}
            elif not facts["compiled"] and facts["reason"] != said:
                log.warning("%s is not fully compiled: %s", case.name, facts["reason"])

        undo.defer("the compile's summary", sum_up)
        compiled(instance, undo)
        case.facts["compile"] |= compiled.facts


def _backend(settings: CompileStage) -> internals.Backend:
    if ":" in settings.backend:
        backend: internals.Backend = load_target(settings.backend)
        return backend
    known = torch.compiler.list_backends(exclude_tags=())
    if settings.backend not in known:
        raise unknown("compile.backend", settings.backend, known)
    return internals.named_backend(settings.backend, settings.mode, settings.dynamic)


def _users_resolvers(settings: CompileStage, event: str) -> list[Resolver]:
    return [load_target(target) for target in settings.resolver_targets(event)] if event in settings.resolvers else []
