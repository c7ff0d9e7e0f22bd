"""The compiler of one run: its cache, its timeline and its workers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from runner.devices.detect import find_kind
from runner.errors import RunError
from runner.garbage import collections_rare
from runner.optimize.compile.cache import Cache
from runner.optimize.compile.graphs import Compiler, load_backend
from runner.optimize.compile.timeline import Timeline
from runner.optimize.compile.timeline_files import TimelineFiles
from runner.optimize.compile.watch import Watcher
from runner.pipeline import Run
from runner.pipeline.watch import KERNEL_LOADER_VARIABLE
from runner.stages.compile import CompileStage
from runner.stages.compile.debugging import write_script
from runner.targets import load_target
from runner.torch_private import compiler as internals


def warm_up(settings: CompileStage) -> None:
    has_accelerator = True
    with suppress(RunError):
        has_accelerator = find_kind("auto").is_accelerator
    internals.warm_up(settings.backend, is_for_cpu=not has_accelerator)


@contextmanager
def compiling(settings: CompileStage, run: Run, folder: Path) -> Iterator[tuple[Compiler, bool | None]]:
    """The compiler, and whether the process is fresh. A later stage may compile again, so it lasts the whole run."""
    is_fresh, undo, dtype = internals.is_fresh(), run.undo, run.settings.dtype
    keyed_on = (dtype.weights, dtype.math, dtype.autocast, run.device.kind, run.device.name)
    cache = Cache(undo, lambda: (keyed_on, sorted(run.code_keys.items())), keyed_operators=run.code_keys)
    with run.importing("the compiler"):
        backend = load_backend(settings, run.device, cache)
        resolvers = {event: list(map(load_target, names)) for event, names in settings.resolver_targets().items()}
    run.device.prepare_tracing(undo)
    if settings.cache == "shared":
        models = sorted({str(case.recipe.describe().get("model")) for case in run.cases})
        cache.use_shared_folder(settings.cache_dir, models, settings.cache_gib * 2**30)
    else:
        cache.use_empty_folder()
    undo.set_environment(KERNEL_LOADER_VARIABLE, os.environ.get(KERNEL_LOADER_VARIABLE))
    undo.defer("compiled kernels", internals.clear_caches)
    undo.defer("compiled code", torch.compiler.reset)
    files = TimelineFiles(folder, undo)
    timeline = Timeline(resolvers, files.write)
    watcher = Watcher(timeline, undo, spans=settings.trace or bool(resolvers))
    if settings.trace:
        files.add_structured_trace(undo)
    with undo.scope() as stage:
        stage.enter(collections_rare())
        internals.skip_guard_timing(stage)
        if run.device.kind == "cuda":
            internals.autotune_unwatched(stage)
        if settings.forked_workers and run.device.compile_workers_may_fork:
            internals.fork_kernel_workers(settings.forked_workers, stage)
        yield Compiler(settings, backend, watcher, cache, partial(write_script, settings, timeline, folder)), is_fresh
