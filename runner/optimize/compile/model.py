"""Compiles a model in place, by the strategy that suits it, and tells what came of it."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn.parallel import DistributedDataParallel

from runner.accuracy.samples import device_of
from runner.devices.base import Device
from runner.devices.detect import device_class
from runner.optimize.compile.background import building_in_background
from runner.optimize.compile.cache import Cache
from runner.optimize.compile.entry import call_through, new_entry
from runner.optimize.compile.graphs import Compiler, Runnable, load_backend
from runner.optimize.compile.options import CompileOptions
from runner.optimize.compile.passes import passes_of, stays_eager, witness_of_replays
from runner.optimize.compile.pieces import compile_in_pieces
from runner.optimize.compile.regions import Regions, compile_regions, find_regions
from runner.optimize.compile.replays import Replays, replayed
from runner.optimize.compile.side_outputs import with_side_outputs_detached
from runner.optimize.compile.summary import summarise
from runner.optimize.compile.timeline import Line, Timeline
from runner.optimize.compile.watch import Watcher
from runner.results.records import Compilation, Region
from runner.torch_private import UNAVAILABLE, caches, optional, options
from runner.torch_private import compiler as internals
from runner.torch_private.modules import is_profiling
from runner.undo import UndoLog


def compile_model(model: nn.Module, undo: UndoLog, settings: CompileOptions | None = None) -> "CompiledModel":
    """Until `undo` unwinds. The work is done at the first call, so take the record after it."""
    settings, where = settings or CompileOptions(), device_of(model.parameters())
    device = device_class(where.type)(where.index or 0)
    cache = Cache(undo, lambda: device.name)
    compiler = Compiler(settings, load_backend(settings, device, cache), Watcher(Timeline(), undo), cache)
    device.prepare_tracing(undo)
    compiled, forward = CompiledModel(compiler), model.forward
    if (call := compiled.apply(model, forward, undo)) is not forward:
        undo.set_attribute(model, "forward", call)
    return compiled


def dynamo_options(strategy: str | None, other_traces: int) -> dict[str, object]:
    # transformers sets a context variable inside its checkpoints, which would leave each such block eager.
    changes: dict[str, object] = {"dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint": True}
    # The limit is on a function's traces, whoever made them: other cases, and copies of a block that differ.
    for limit in ("dynamo.recompile_limit", "dynamo.accumulated_recompile_limit"):
        with optional(f"the compiler option {limit}"):
            changes[limit] = options.read(limit) + other_traces
    if strategy != "whole":
        # Gradients already leave a region or piece at a time, and a piece cannot restart Dynamo over a float.
        changes |= {"dynamo.optimize_ddp": False, "dynamo.specialize_float": True}
    if strategy == "regional":
        # A region's trace holds on to little, and closing the case collects it.
        changes["dynamo.run_gc_after_compile"] = False
    return changes


class CompiledModel:
    """It holds code and no tensors, and the code fits every build of the model."""

    def __init__(self, compiler: Compiler, why_whole: str = "", **labels: object) -> None:
        """`why_whole` overrules the choice of a strategy. `labels` go on each of its lines of the timeline."""
        self._compiler, self._settings, self._labels = compiler, compiler.settings, labels
        self._first_step = Compilation()
        self._replays: Replays | None = None
        """Of the build that is open."""
        self.start_over(why_whole)

    def start_over(self, why_whole: str = "") -> None:
        """Forget the code so far. The time that it took still counts towards the first step."""
        self._compiler, self._why_whole = replace(self._compiler), why_whole
        self._traces_so_far = max(self._compiler.watcher.traces.values(), default=0)
        self._choice = Compilation(backend=self._settings.backend)
        self._entries: dict[str, Runnable] = {}
        self._regions: Regions | None = None
        self._called: set[str] = set()
        self._lines: list[Line] = []
        self._has_failed = False

    def apply(
        self, model: object, call: Runnable, undo: UndoLog, *, decodes: bool = False, only_loss_trains: bool = False
    ) -> Runnable:
        """`call` runs the model, perhaps through a wrapper. This gives what to call in its place.

        `only_loss_trains` promises that no gradient reaches an output that the model's own loss comes from.
        """
        if not self._choice.strategy:
            self._choose(model, decodes)
        self._compiler.timeline.write_to(self._lines, self._labels, undo)
        self._configure_dynamo(undo)
        # An artifact is loaded without tracing, so no pass could check or report what it did.
        self._compiler.passes = () if self._choice.strategy == "aot" else passes_of(model)
        if self._regions and isinstance(model, nn.Module):
            is_plain = (self._settings.backend, self._settings.mode) == ("inductor", "default")
            if is_plain and (witness := witness_of_replays(model)):
                # A profile names the operator of each kernel, which it cannot do inside a graph.
                replays = Replays(device_of(model.parameters()), witness, is_profiling)
                undo.set_attribute(self, "_replays", replays)
                undo.defer("the blocks' CUDA graphs", replays.drop)
            detaching = self._regions.final_head if only_loss_trains else None
            compile_regions(model, self._regions, partial(self._compiled, detaching=detaching), self._called, undo)
        elif isinstance(call, DistributedDataParallel):
            undo.set_attribute(call.module, "forward", self._compiled("whole", call.module.forward))
        else:
            return self._compiled("whole", call)
        return call

    def take_first_step(self, build: Callable[[], AbstractContextManager[Any]], device: Device) -> None:
        """`build` opens a build that this was applied to, with a `step()`. Where no block runs, it tries `whole`."""
        timeline, spent = self._compiler.timeline, self._first_step
        self._has_failed = True
        with build() as instance, UndoLog() as undo:
            undo.set_attribute(timeline, "seconds_by_phase", phases := dict(spent.seconds_by_phase))
            device.synchronize()
            device.reset_peak_memory()
            start = time.perf_counter() - phases.get("check", 0)
            tracing_before = timeline.own_seconds + internals.structured_trace_seconds()
            with timeline.phase("run"), building_in_background(timeline):
                instance.step()
                device.synchronize()
            seconds = time.perf_counter() - phases.get("check", 0) - start
            tracing = timeline.own_seconds + internals.structured_trace_seconds() - tracing_before
            spent.first_step_seconds = (spent.first_step_seconds or 0) + seconds
            spent.tracing_seconds = (spent.tracing_seconds or 0) + tracing
            spent.seconds_by_phase, spent.peak_memory, self._has_failed = phases, device.peak_memory(), False
        blocks = {paths[0] for paths in self._regions.repeated} if self._regions else set()
        if blocks and blocks.isdisjoint(self._called):
            self.start_over("regional was tried, but the step never calls the forward of the repeated blocks")
            self.take_first_step(build, device)

    def record(self, *, is_sharded: bool = False) -> Compilation:
        """As of now. Each later call of the model may compile more."""
        spent = self._first_step
        record = replace(
            summarise(self._choice, self._lines, self._compiler.watcher, is_sharded),
            first_step_seconds=spent.first_step_seconds,
            seconds_by_phase=spent.seconds_by_phase,
            tracing_seconds=spent.tracing_seconds,
            peak_memory=spent.peak_memory,
        )
        if self._has_failed:
            record.compiled, record.reason = False, "the first step failed"
        elif self._regions and (idle := [path for path in self._regions.watched if path not in self._called]):
            record.regions = [region for region in record.regions if region.module not in idle]
            record.regions_not_called = idle
            record.why = f"{record.why}, but the step never calls the forward of {idle[0]}"
        return record

    def _choose(self, model: Any, decodes: bool) -> None:
        choice, settings = self._choice, self._settings
        replays = isinstance(model, nn.Module) and witness_of_replays(model) is not None
        regions = find_regions(model, whole_blocks=replays) if settings.strategy in ("auto", "regional") else None
        strategy, why = settings.choose_strategy(sum(map(len, regions.repeated)) if regions else None, decodes)
        why_whole = self._why_whole or self._why_not(strategy)
        choice.strategy, choice.why = ("whole", why_whole) if why_whole else (strategy, why)
        if regions and choice.strategy == "regional":
            if not settings.embeddings:
                tables = [paths for paths in regions.groups if type(model.get_submodule(paths[0])) is nn.Embedding]
                regions.groups = [paths for paths in regions.groups if paths not in tables]
                choice.eager_embeddings = [path for paths in tables for path in paths]
            regions.leave_eager(lambda path: stays_eager(model.get_submodule(path)))
            choice.regions = [
                Region(paths[0], type(model.get_submodule(paths[0])).__name__, len(paths)) for paths in regions.compiled
            ]
            self._regions, choice.eager_loops = regions, [*regions.wrappers, *regions.loops]

    def _why_not(self, strategy: str) -> str | None:
        if strategy not in ("piecewise", "aot"):
            return None
        if strategy == "aot" and not self._compiler.cache.folder:
            return "aot was asked for, but there is no cache folder to keep an artifact in"
        with optional(feature := f"compile.strategy={strategy}"):
            internals.tracing_with(internals.static_fakes(()))
            if strategy == "aot":
                caches.require_artifacts()
            return None
        return f"{strategy} is unavailable: {UNAVAILABLE[feature]}"

    def _configure_dynamo(self, undo: UndoLog) -> None:
        copies = max(map(len, self._regions.groups), default=1) if self._regions else 1
        options.write_where_present(dynamo_options(self._choice.strategy, self._traces_so_far + copies - 1), undo)

    def _compiled(self, region: str, function: Runnable, detaching: str | None = None) -> Runnable:
        if region not in self._entries:
            self._entries[region] = self._new_entry(region, detaching)
        called: tuple[Any, ...] = (function,)
        if self._regions and isinstance(function, MethodType):
            # An older Dynamo guards on a bound method's identity, and would compile each copy of a block anew.
            called = (function.__func__, function.__self__)
        return update_wrapper(partial(call_through, self._entries[region], *called), function, updated=())

    def _kind_of_block(self, region: str) -> str | None:
        """A first block may differ from the others of its class, as T5's does."""
        repeated = {each.type for each in self._choice.regions if each.copies > 1}
        return next(
            (each.type for each in self._choice.regions if each.module == region and each.type in repeated), None
        )

    def _replayable(self, target: str, graph: GraphModule, inputs: list[Any]) -> Runnable:
        if not self._replays:
            return self._compiler.whole_graph(graph, inputs)
        with UndoLog() as undo:
            internals.keep_saved_tensors(undo)
            return replayed(lambda: self._replays, graph, self._compiler.whole_graph(graph, inputs), target)

    def _new_entry(self, region: str, detaching: str | None) -> Runnable:
        settings, backend = self._settings, self._compiler.whole_graph
        if self._choice.strategy == "aot":
            # Its import needs names that only a recent torch has.
            from runner.optimize.compile.aot import Artifact

            return Artifact(new_entry(region), self._compiler)
        if self._choice.strategy == "piecewise":
            backend = partial(compile_in_pieces, self._compiler)
        elif region == detaching:
            backend = partial(with_side_outputs_detached, backend)
        elif kind := self._kind_of_block(region):
            backend = partial(self._replayable, kind)
        return torch.compile(
            new_entry(region),
            backend=backend,
            dynamic=True if settings.shapes else settings.dynamic,
            # A head's graph breaks at each boundary by design.
            fullgraph=settings.fullgraph and not (self._regions and region in self._regions.heads),
        )
