"""Regional compiling in a user's process: no option stays changed between calls, and each graph is checked once."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from runner.accuracy.samples import Sample
from runner.devices.base import Device
from runner.errors import first_cause, is_out_of_memory
from runner.garbage import collections_rare
from runner.optimize.compile.background import building_in_background
from runner.optimize.compile.cache import Cache
from runner.optimize.compile.entry import new_entry
from runner.optimize.compile.graphs import Compiler, Runnable, load_backend
from runner.optimize.compile.model import dynamo_options
from runner.optimize.compile.options import CompileOptions
from runner.optimize.compile.passes import GraphPass
from runner.optimize.compile.replays import Replays, replayed
from runner.optimize.compile.taping import tape_generated_code
from runner.optimize.compile.timeline import Timeline
from runner.optimize.compile.watch import Watcher
from runner.optimize.first_use import difference
from runner.optimize.kernels.ahead import builds_ahead
from runner.optimize.ops.registry import Registry
from runner.optimize.ops.witness import Witness
from runner.torch_private import compiler, options
from runner.undo import UndoLog

NAME = "compile"
FORKED_WORKERS = 8


class RegionalCompiler:
    def __init__(
        self, registry: Registry, witness: Witness, backend: str, passes: tuple[GraphPass, ...], copies: int
    ) -> None:
        """`copies` is the most modules that share one region."""
        device: Device = registry.device
        keys, settings = registry.code_keys, CompileOptions(backend=backend, dynamic=None)
        cache = Cache(registry.undo, lambda: (device.name, __name__, sorted(keys.items())), keyed_operators=keys)
        loaded = load_backend(settings, device, cache)
        device.prepare_tracing(registry.undo)
        self._is_on_gpu = device.kind == "cuda"
        self._may_fork = backend == "inductor" and builds_ahead(torch.device(device.torch_device))
        self._compiler = Compiler(settings, loaded, Watcher(Timeline(), None), cache, passes=passes)
        # Compiled code must notice a hook that comes after it, and a weight that is unfrozen or cast.
        skipped = ("dynamo.skip_nnmodule_hook_guards", "dynamo.skip_tensor_guards_with_matching_dict_tags")
        changes = dynamo_options("regional", copies - 1) | dict.fromkeys(skipped, False)
        self._witness, self._options = witness, options.Scoped(changes)

    def region(
        self, path: str, target: str, replays: "weakref.ref[Replays] | None"
    ) -> Callable[[Runnable, tuple[Any, ...], dict[str, Any]], Any]:
        """Gives what calls a function of this region, compiled. Dynamo keeps it for good, so it holds no tensors."""
        graphs: list[None] = []

        def backend(graph: GraphModule, inputs: list[Any]) -> Runnable:
            own = copy.deepcopy(graph).forward
            with UndoLog() as undo:
                undo.enter(collections_rare())
                compiler.keep_saved_tensors(undo)
                if self._is_on_gpu:
                    tape_generated_code(undo)
                if self._may_fork:
                    compiler.fork_kernel_workers(FORKED_WORKERS, undo)
                with building_in_background(self._compiler.timeline):
                    compiled, chosen = self._compiler.whole_graph(graph, inputs), list[Runnable]()
            fast = replayed(replays, graph, compiled, target) if replays else compiled

            def checked_at_first_call(*args: Any) -> Any:
                if not chosen:
                    if reason := why_not_used(compiled, own, Sample.as_called(args)):
                        self._witness.pass_over(target, NAME, reason)
                    else:
                        graphs.append(None)
                        self._witness.expect(target, "torch.compile", NAME, graphs.__len__, ran=True)
                    chosen.append(own if reason else fast)
                return chosen[0](*args)

            return checked_at_first_call

        return partial(self._options.call, torch.compile(new_entry(path), backend=backend))


@contextmanager
def compiling_quickly() -> Iterator[None]:
    """Around a region's first call."""
    with UndoLog() as undo:
        undo.enter(collections_rare())
        compiler.skip_guard_timing(undo)
        compiler.autotune_unwatched(undo)
        yield


def why_not_used(fast: Runnable, own: Runnable, call: Sample, weights: dict[str, Any] | None = None) -> str | None:
    try:
        found = difference(fast, own, call, weights)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"it could not be checked at its first use ({first_cause(error)})"
    return found and f"at its first use it differed from the model's own code: {found}"
