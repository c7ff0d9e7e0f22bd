"""Chooses a strategy for a case and applies it to each build of that case."""

from collections.abc import Mapping
from functools import partial, update_wrapper
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runner.optimize.compile.aot import Artifact
from runner.optimize.compile.entry import call_through, new_entry
from runner.optimize.compile.graphs import GraphCompiler, Runnable
from runner.optimize.compile.pieces import compile_in_pieces
from runner.optimize.compile.regions import Plan, compile_regions, plan_regions
from runner.optimize.compile.side_outputs import with_side_outputs_detached
from runner.pipeline import Facts
from runner.stages.compile import CompileStage
from runner.torch_private import compiler as internals
from runner.undo import UndoLog
from runner.workloads.instance import Instance, sum_of_floating_outputs

GRAPH_MODES = ("reduce-overhead", "max-autotune")


def choose(settings: CompileStage, instance: Instance, plan: Plan | None) -> tuple[str, str]:
    """The strategy, and why."""
    if settings.strategy == "regional" and plan is None:
        return "whole", "regional was asked for, but the workload has no repeated blocks"
    if settings.strategy != "auto":
        return settings.strategy, "asked for"
    if settings.debug or settings.shapes or (isinstance(settings.eager_pieces, list) and settings.eager_pieces):
        return "piecewise", "the settings name pieces"
    if settings.fullgraph:
        return "whole", "compile.fullgraph asks for one graph"
    if plan is None:
        return "whole", "the workload has no repeated blocks"
    if instance.kind == "decode":
        return "whole", "a decode step is bound by launches, and each block reads its own slot of the KV cache"
    if settings.mode in GRAPH_MODES:
        return "whole", f"compile.mode={settings.mode} replays device graphs, and one is faster than one a block"
    return "regional", f"{sum(len(paths) for paths in plan.repeated)} modules repeat"


class CompiledCase:
    """The case's "compile" transform. It holds code and no tensors, and the code fits every build of the case."""

    def __init__(
        self, compiler: GraphCompiler, traces: Mapping[CodeType, int], labels: Facts, why_whole: str = ""
    ) -> None:
        """`why_whole` overrules the choice of a strategy."""
        self._compiler, self._settings = compiler, compiler.settings
        self._traces_so_far = max(traces.values(), default=0)
        self._labels, self._why_whole = labels, why_whole
        self._entries: dict[object, Runnable] = {}
        self._plan: Plan | None = None
        self._returns_its_loss = False
        self._regions_that_ran: set[str] = set()
        self.strategy = ""
        self.facts: Facts = {}
        self.lines: list[Facts] = []

    def __call__(self, instance: Instance, undo: UndoLog) -> None:
        if not self.strategy:
            self._decide(instance)
        undo.set_attribute(self._compiler.timeline, "labels", self._labels)
        self._configure_dynamo(undo)
        if self._plan and isinstance(instance.module, nn.Module):
            which_ran = compile_regions(instance.module, self._plan, self._compiled_forward, undo)
            undo.defer("the regions' calls", lambda: self._regions_that_ran.update(which_ran()))
        elif isinstance(instance.call, DistributedDataParallel):
            module = instance.call.module
            undo.set_attribute(module, "forward", self._compiled_forward("whole", module.forward))
        else:
            instance.call = partial(call_through, self._entry("whole"), instance.call)

    def note_idle_regions(self) -> bool:
        """Once a step has run and its build is closed, notes the regions that it never called. True if no block ran."""
        if not self._plan:
            return False
        blocks = [paths[0] for paths in self._plan.repeated]
        if idle := [path for path in (*blocks, *self._plan.heads) if path not in self._regions_that_ran]:
            self.facts["regions"] = [region for region in self.facts["regions"] if region["module"] not in idle]
            self.facts["regions_not_called"] = idle
            self.facts["why"] += f", but the step never calls the forward of {idle[0]}"
        return bool(blocks) and self._regions_that_ran.isdisjoint(blocks)

    def _decide(self, instance: Instance) -> None:
        plan = plan_regions(instance.module) if self._settings.strategy in ("auto", "regional") else None
        self.strategy, why = ("whole", self._why_whole) if self._why_whole else choose(self._settings, instance, plan)
        self.facts = {"strategy": self.strategy, "why": why}
        if plan and self.strategy == "regional":
            self._plan = plan
            self._returns_its_loss = instance.loss is not sum_of_floating_outputs
            module: Any = instance.module
            if not self._settings.embeddings:
                tables = [group for group in plan.regions if type(module.get_submodule(group[0])) is nn.Embedding]
                plan.regions = [group for group in plan.regions if group not in tables]
                self.facts["eager_embeddings"] = [path for group in tables for path in group]
            paths = [*plan.regions, *([head] for head in plan.heads)]
            self.facts["regions"] = [
                {"module": group[0], "type": type(module.get_submodule(group[0])).__name__, "copies": len(group)}
                for group in paths
            ]
            self.facts["eager_loops"] = [*plan.wrappers, *plan.loops]

    def _configure_dynamo(self, undo: UndoLog) -> None:
        # The limit is on a function's traces, whoever made them: other cases, and copies of a block that differ.
        copies = max(map(len, self._plan.regions), default=1) if self._plan else 1
        room = self._traces_so_far + copies - 1
        config = internals.dynamo_config
        changes: Facts = {
            name: getattr(config, name) + room for name in ("recompile_limit", "accumulated_recompile_limit")
        }
        # transformers sets a context variable inside its checkpoints, which would leave each such block eager.
        changes["skip_fwd_side_effects_in_bwd_under_checkpoint"] = True
        if self.strategy != "whole":
            # Gradients already leave a region or piece at a time, and a piece cannot restart Dynamo over a float.
            changes |= {"optimize_ddp": False, "specialize_float": True}
        if self._plan:
            # A region's trace holds on to little, and closing the case collects it.
            changes["run_gc_after_compile"] = False
        undo.enter(config.patch(changes))

    def _compiled_forward(self, region: str, forward: Runnable) -> Runnable:
        return update_wrapper(partial(call_through, self._entry(region), forward), forward, updated=())

    def _backend(self, region: str) -> internals.Backend:
        if self.strategy == "piecewise":
            return partial(compile_in_pieces, self._compiler)
        if self._plan and region == self._plan.final_head and self._returns_its_loss:
            return partial(with_side_outputs_detached, self._compiler.whole_graph)
        return self._compiler.whole_graph

    def _entry(self, region: str) -> Runnable:
        if region not in self._entries:
            settings, entry = self._settings, new_entry(region)
            self._entries[region] = (
                Artifact(entry, self._compiler)
                if self.strategy == "aot"
                else torch.compile(
                    entry,
                    backend=self._backend(region),
                    dynamic=True if settings.shapes else settings.dynamic,
                    # A head's graph breaks at each boundary by design.
                    fullgraph=settings.fullgraph and not (self._plan and region in self._plan.heads),
                )
            )
        return self._entries[region]
