"""Compiles a suite's cases side by side. Other processes fill the shared cache, and the run then finds them there."""

import logging
import os
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, fields, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn

import psutil
from torch.fx import GraphModule

from runner.errors import RunError
from runner.isolation.pool import Pool, Worker
from runner.optimize.compile.graphs import Compiler, Runnable
from runner.optimize.compile.model import CompiledModel
from runner.pipeline import Case, Facts, Run, UndoLog
from runner.pipeline.executor import Job
from runner.scratch import scratch_folder
from runner.stages.compile import CompileStage
from runner.stages.compile.check import applying
from runner.stages.compile.set_up import compiling
from runner.tensors import tensors_in
from runner.torch_private import optional
from runner.torch_private.compiler import needs_kernels_at_once

COLD_CASES_TO_SEE = 3
SECONDS_TO_START = 12
"""About what the processes need for their imports and their first graph."""
CASES_SURE_TO_PAY = 60
BYTES_A_PROCESS = 2 * 2**30
"""On the host, and as much on an accelerator, where each has a context and its case's inputs."""
MOST_INPUT_BYTES = 2**30

log = logging.getLogger(__name__)


class Ahead:
    """Call `after` with each compiled case. It starts the processes once, when the cases so far show that it pays."""

    def __init__(self, settings: CompileStage, run: Run, compiler: Compiler, undo: UndoLog) -> None:
        self._settings, self._run, self._pool = settings, run, Pool()
        undo.defer("the processes that compile ahead", self._pool.close)
        self._processes = _processes(settings, run) if compiler.cache.is_shared and len(run.cases) > 1 else 1
        self._cold_seconds: list[float] = []
        self.facts: Facts | None = None
        if self._processes > 1 and compiler.cache.was_empty and len(self._left()) >= CASES_SURE_TO_PAY:
            # Their server imports while the first cases compile here.
            self._pool.warm_ahead(self._job([], run.folder))

    def after(self, case: Case) -> None:
        record = case.record.compile
        if self.facts or self._processes < 2 or not (record and record.cache_misses and record.first_step_seconds):
            return
        self._cold_seconds.append(record.first_step_seconds)
        # The first case also starts the compiler.
        seconds = self._cold_seconds[1:]
        if len(seconds) < COLD_CASES_TO_SEE:
            return
        if sum(seconds) / len(seconds) * len(left := self._left()) * (1 - 1 / self._processes) > SECONDS_TO_START:
            self._compile([each.name for each in left if _input_bytes(each) <= MOST_INPUT_BYTES])

    def _left(self) -> list[Case]:
        return [case for case in self._run.cases if _awaits_compile(case)]

    def _compile(self, names: list[str]) -> None:
        started, processes = time.perf_counter(), min(self._processes, len(names))
        self._run.device.empty_cache()
        self._run.progress(f"{len(names)} cases, in {processes} processes")
        try:
            self._fill_cache(names, processes)
        except (RunError, OSError):
            log.info("The cases compile one after another, since other processes could not start.", exc_info=True)
        self.facts = {"cases": len(names), "processes": processes, "seconds": time.perf_counter() - started}

    def _job(self, names: list[str], folder: Path) -> Job:
        """It repeats the earlier stages in full. Even their first call of attention changes the cache's key."""
        run, settings = self._run, self._settings
        assert run.plan
        earlier = {name: stage for name, stage in run.plan.stages.items() if name in (*settings.needs, *settings.after)}
        same = {each.name: getattr(settings, each.name) for each in fields(settings)}
        same |= {"forked_workers": 1, "trace": False, "resolvers": {}}
        plan = replace(run.plan, stages=earlier | {"compile": _CompileOnly(**same, names=names)})
        return Job(plan, folder, device_index=run.device.index, exported=run.exported)

    def _fill_cache(self, names: list[str], processes: int) -> None:
        """Whatever fails in those processes fails again in the run, which reports it."""
        with scratch_folder() as scratch, ExitStack() as ending:
            ending.callback(self._pool.close)
            workers = []
            for number in range(processes):
                job = replace(self._job(names, scratch / str(number)), followers=processes - number - 1)
                workers.append(self._pool.start(job, scratch / "log"))
                ending.callback(workers[-1].end)
            while workers:
                ready = wait([worker.events for worker in workers], 0.1)
                workers = [each for each in workers if (ready and each.events not in ready) or _is_working(each)]


def _processes(settings: CompileStage, run: Run) -> int:
    with optional("compiling cases side by side"):
        # Autotuning times kernels as it compiles, and so needs the device to itself.
        if run.plan and run.part.shards == run.part.ranks == 1 and not needs_kernels_at_once():
            room = min(psutil.virtual_memory().available, run.device.free_memory()) // BYTES_A_PROCESS
            return min(settings.processes, len(os.sched_getaffinity(0)), room)
    return 1


def _is_working(worker: Worker) -> bool:
    """What it sends is read and dropped, or it would wait on a full pipe."""
    try:
        while worker.events.poll():
            if worker.events.recv() == ("timing", True):
                worker.note_timing(True)
    except EOFError:
        return False
    return not worker.has_died()


def _awaits_compile(case: Case) -> bool:
    return case.status == "ok" and case.role != "bound_only" and not (case.record.compile or case.record.candidate)


def _input_bytes(case: Case) -> int:
    with case.open("meta", "reference") as instance:
        return sum(tensor.nbytes for tensor in tensors_in((instance.args, instance.kwargs, instance.parameters())))


class _CompiledError(Exception):
    """Ends a step at its first graph."""


@dataclass
class _CompileOnly(CompileStage):
    """It runs no kernel. A kernel's first run tunes it and caches the choice, which a busy device would spoil."""

    names: list[str] = field(default_factory=list)

    def run(self, run: Run, folder: Path) -> None:
        with compiling(self, run, folder) as (compiler, _):

            def compile_and_stop(graph: GraphModule, inputs: list[Any]) -> Runnable:
                compiler.backend(graph, inputs)
                return _stop

            def compile_only(case: Case) -> None:
                # Each case goes to the first process that is free.
                try:
                    (run.folder.parent / f"case_{places[case.name]}").touch(exist_ok=False)
                except FileExistsError:
                    return
                case.add_transform("compile", applying(CompiledModel(replace(compiler, backend=compile_and_stop))))
                with suppress(_CompiledError), case.open(run.device.torch_device, "candidate") as instance:
                    instance.step()

            places = {name: place for place, name in enumerate(self.names)}
            run.cases = [case for case in run.cases if case.name in places]
            run.for_each_case(compile_only)


def _stop(*_: object) -> NoReturn:
    raise _CompiledError
