"""For one case: compile, take the first step, and check."""

import logging
from dataclasses import dataclass, replace
from functools import partial

from runner.errors import RunError, describe, is_out_of_memory
from runner.optimize.compile.graphs import Compiler, require_working_inductor
from runner.optimize.compile.model import CompiledModel
from runner.pipeline import Case, Run, UndoLog
from runner.results.records import Check, Compilation
from runner.stages.compile import CompileStage
from runner.stages.compile.check import applying, check_case, require_passed
from runner.workloads.instance import Instance

log = logging.getLogger(__name__)


def compile_case(case: Case, settings: CompileStage, run: Run, compiler: Compiler) -> None:
    if case.record.candidate:
        case.record.compile = Compilation(compiled=False, reason="the candidate is timed as it is")
        return
    if case.record.compile:
        return
    compiled = _CompiledCase(case, run, compiler, CompiledModel(compiler, case=case.name))
    case.add_transform("compile", compiled.transform)
    try:
        compiled.take_first_step()
        compiled.publish()
        if settings.check and not case.checks_itself:
            compiled.check = check_case(case, settings, run, compiler, compiled.model.record())
            require_passed(compiled.check, case, run)
    except Exception as error:
        is_explained = isinstance(error, RunError) or is_out_of_memory(error)
        if settings.without_compiler == "eager" and settings.backend == "inductor" and not is_explained:
            require_working_inductor(run.device)
        raise
    finally:
        compiled.publish()


def leave_eager(case: Case, reason: str) -> None:
    case.transforms = [(phase, transform) for phase, transform in case.transforms if phase != "compile"]
    case.record.compile = Compilation(compiled=False, reason=f"no compiler works, so eager code is measured. {reason}")


@dataclass
class _CompiledCase:
    case: Case
    run: Run
    compiler: Compiler
    model: CompiledModel
    cache_damage: str | None = None
    check: Check | None = None

    def transform(self, instance: Instance, undo: UndoLog) -> None:
        """A later stage that opens the case may compile again, or fall back to eager code. The record must say so."""
        if self.case.record.compile:
            undo.defer("the compile's record", self.publish)
        applying(self.model)(instance, undo)

    def publish(self) -> None:
        earlier, record = self.case.record.compile, self.model.record(is_sharded=self.run.part.ranks > 1)
        if not record.compiled and record.first_step_seconds and record.reason != (earlier and earlier.reason):
            log.warning("%s is not fully compiled: %s", self.case.name, record.reason)
        cache = "shared" if self.compiler.cache.is_shared else "cold"
        self.case.record.compile = replace(record, cache=cache, cache_damage=self.cache_damage, check=self.check)

    def take_first_step(self) -> None:
        """A damaged kernel file shows only as an error when loaded, so a failure is tried again in an empty cache."""
        device, cache, lookups = self.run.device, self.compiler.cache, self.compiler.watcher.lookups
        step = partial(self.model.take_first_step, partial(self.case.open, device.torch_device, "candidate"), device)
        try:
            return step()
        except Exception as error:
            may_be_damaged = not cache.was_empty and self.compiler.watcher.lookups > lookups
            if not may_be_damaged or isinstance(error, RunError) or is_out_of_memory(error) or self.run.part.ranks > 1:
                raise
            damage = describe(error).partition("\n")[0]
        self.model.start_over()
        with cache.new_generation():
            step()
        self.cache_damage = damage
        log.warning("The compile cache was damaged (%s). It starts again in %s.", damage, cache.folder)
        return None
