"""The places in torch at which a job's events are taken. None of them changes what runs, or what Dynamo compiles."""

import threading
from collections.abc import Callable
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import get_worker_info

from runner.imports import when_imported
from runner.scripts.calls import CompiledGraph, Models
from runner.scripts.tapping import After, Before, path_of_function, tap_at, tapped
from runner.scripts.watcher import CHECKPOINT, Watcher
from runner.torch_private import optional, taps
from runner.torch_private.intercept import Arguments, Proceed, intercept
from runner.undo import UndoLog

OTHER_SAVES = (
    "safetensors.torch:serialize_file",
    "torch.distributed.checkpoint.default_planner:DefaultSavePlanner.create_local_plan",
)
CAPTURES = ("torch.cuda.graphs:CUDAGraph.capture_begin", "torch_npu.npu.graphs:NPUGraph.capture_begin")
OTHER_THREADS = "the other devices of DataParallel"


class Hooks:
    current: "Hooks | None" = None

    def __init__(self, watcher: Watcher, undo: UndoLog, before_call: Callable[[Any], None] | None = None) -> None:
        """`before_call` gets each model that the job calls, and may change it."""
        self.watcher, self.undo, self.models, self._before_call = watcher, undo, Models(), before_call
        watcher.profiling.called_modules = self.models.modules
        self.safely = lambda function: taps.unseen_by_dynamo(watcher.guarded(function))
        self.unfound = {watcher.script.input: self._before_fetch}
        """The user's functions that are not there yet. A script defines them long after it has imported torch."""
        if watcher.ender == "function":
            self.unfound[watcher.script.step] = self._before_function
        self._is_fetching = self._in_backward = self._is_compiling = False
        self.before_graph = self.safely(self._before_graph)
        self._end_optimizer = self.safely(self._after_optimizer)
        self._end_call, self._end_fetch, self._end_function, self._end_backward = map(
            self.safely,
            (self._after_call, self._after_fetch, self._after_function, self._after_backward),
        )

    def install(self) -> None:
        watcher, undo = self.watcher, self.undo
        undo.set_attribute(Hooks, "current", self)
        call_module = tapped(taps.never_compiled(_call), self.safely(self._before_module))
        taps.tap_module_calls(watcher, call_module, undo)
        self._tap(taps.BACKWARD, self._before_backward)
        self._tap("torch.optim:Optimizer.add_param_group", self._before_optimizer_is_made)
        after_step = self.safely(self._after_eager_optimizer)
        hook = taps.never_compiled(lambda optimizer, *_: None if is_compiling() else after_step(optimizer))
        undo.defer("the optimizers' hook", register_optimizer_step_post_hook(hook).remove)
        for feature, paths, before in (
            ("the wait for input", (taps.NEXT_BATCH, "torch.utils.data:DataLoader.__iter__"), self._before_fetch),
            ("telling checkpoints apart", (taps.SAVE, *OTHER_SAVES), self._before_save),
            ("yielding to the job's profiler", taps.PROFILER_STARTS, self._before_profiler),
            ("yielding to the capture of a graph", CAPTURES, self._before_capture),
        ):
            for path in paths:
                self._on_import(path.partition(":")[0], partial(self._tap_if_there, feature, path, before))
        self._on_import(taps.DYNAMO, self._tap_dynamo)

    def _on_import(self, module: str, act: Callable[[], None]) -> None:
        self.undo.defer(f"the wait for {module}", when_imported(module, self.watcher.guarded(act)))

    def _tap(self, path: str, before: Before) -> None:
        tap_at(path, self.safely(before), self.undo)

    def _tap_if_there(self, feature: str, path: str, before: Before) -> None:
        with optional(feature):
            self._tap(path, before)

    def _find_users_functions(self) -> None:
        for name in list(self.unfound):
            if path := path_of_function(name):
                self._tap(path, self.unfound.pop(name))

    def _is_ours(self) -> bool:
        """Whether this is the job's own thread. Until the first step, any but a data loader's may turn out to be."""
        watcher = self.watcher
        if watcher.is_shut or self._is_fetching or self._is_compiling:
            return False
        if self.unfound and (watcher.number <= 2 or watcher.script.step in self.unfound):
            self._find_users_functions()
        if watcher.number == 1 and not watcher.has_work and get_worker_info() is None:
            watcher.thread = threading.get_ident()
        return threading.get_ident() == watcher.thread and (watcher.number > 1 or get_worker_info() is None)

    def _before_module(self, module: torch.nn.Module, _: Any, /, *args: Any, **kwargs: Any) -> After | None:
        if not self._is_ours() or (model := self.models.of(module)) is None:
            return None
        if self._before_call:
            self._before_call(module)
        names = chain(model.names, repeat(""))
        self.watcher.call(model, module.training, chain(zip(names, args, strict=False), kwargs.items()))
        if self.watcher.profiling.is_on:
            self.watcher.profiling.see(chain(args, kwargs.values()))
        live = self.watcher.counting.live
        if live and live.tally and isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1:
            live.tally.add_uncounted(OTHER_THREADS, [])
        self.watcher.is_shut = True
        return self._end_call

    def _after_call(self, has_returned: bool) -> None:
        self.watcher.is_shut = False
        if has_returned:
            self.watcher.after_call()

    def _before_backward(self, outputs: Any, _: Any, __: Any, creates_graph: bool, *___: Any, **options: Any) -> Any:
        watcher = self.watcher
        was_shut, is_own_thread = watcher.is_shut, threading.get_ident() == watcher.thread
        # A model's call may hold a whole backward pass, as Lightning's does under DDP with manual optimization.
        if self._in_backward or self._is_compiling or not (is_own_thread if was_shut else self._is_ours()):
            return None
        watcher.see(getattr(outputs[0], "device", None) if outputs else None)
        watcher.before_backward(accumulates := options.get("accumulate_grad", True))
        if watcher.counting.live:
            watcher.counting.live.enter_backward(creates_graph)
        self._in_backward = watcher.is_shut = True
        return partial(self._end_backward, was_shut, accumulates)

    def _after_backward(self, was_shut: bool, accumulates: bool, has_returned: bool) -> None:
        self._in_backward, self.watcher.is_shut = False, was_shut
        if has_returned:
            self.watcher.after_backward(accumulates)

    def _before_optimizer_is_made(self, *_: Any, **__: Any) -> None:
        self.watcher.end_steps_at("optimizer")

    def _after_eager_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if (profiling := self.watcher.profiling).is_wanted:
            profiling.optimizers[id(optimizer)] = optimizer
        self._after_optimizer(id(optimizer), has_returned=True)

    def _after_optimizer(self, optimizer: int, has_returned: bool) -> None:
        is_ours = self._in_backward or (threading.get_ident() == self.watcher.thread and not self._is_compiling)
        if is_ours and has_returned:
            self.watcher.after_optimizer(optimizer, self._in_backward)

    def _before_function(self, *_: Any, **__: Any) -> Any:
        if self.watcher.in_function or not self._is_ours():
            return None
        self.watcher.before_function()
        return self._end_function

    def _after_function(self, has_returned: bool) -> None:
        self.watcher.in_function = False
        if has_returned:
            self.watcher.end_step()

    def _before_fetch(self, *_: Any, **__: Any) -> Any:
        watcher = self.watcher
        if watcher.is_shut or self._is_fetching or threading.get_ident() != watcher.thread:
            return None
        self._is_fetching = True
        if live := watcher.counting.live:
            live.pause()
        return partial(self._end_fetch, watcher.before_fetch(), live)

    def _after_fetch(self, start: Any, live: Any, _: bool) -> None:
        self._is_fetching = False
        if live:
            live.resume()
        self.watcher.after_fetch(start)

    def _before_save(self, *_: Any, **__: Any) -> None:
        watcher = self.watcher
        is_ours = threading.get_ident() == watcher.thread and not (watcher.is_shut or self._is_compiling)
        if is_ours and watcher.number > 1:
            watcher.pause(CHECKPOINT)

    def _before_profiler(self, *_: Any, **__: Any) -> None:
        """A process can have only one, and the job's own comes first."""
        profiling = self.watcher.profiling
        if not profiling.is_starting:
            profiling.is_wanted = False
            if profiling.is_on:
                self.watcher.spoil()

    def _before_capture(self, *_: Any, **__: Any) -> None:
        """A profile must end before it, since that waits for the device."""
        self.watcher.profiling.has_graphs = True
        self.watcher.spoil()

    def _tap_dynamo(self) -> None:
        intercept("leaving compilation out of a job's steps", {"frame": self._compile}, self.undo)
        taps.tap_compiled_regions(self._wants_key, self.undo)
        taps.tap_graphs(self._wrapper_for, self.undo)

    def _compile(self, _: Arguments, proceed: Proceed) -> Any:
        if self._is_compiling or not (self._in_backward or threading.get_ident() == self.watcher.thread):
            return proceed()
        self.watcher.guarded(self.watcher.spoil)()
        self._is_compiling = self.watcher.stretch.has_compiled = True
        try:
            return proceed()
        finally:
            self._is_compiling = False

    def _wants_key(self) -> bool:
        return bool((live := self.watcher.counting.live) and live.tally)

    def _wrapper_for(self, module: torch.fx.GraphModule, optimizer: object) -> Callable[[Any], Any]:
        graph = self.watcher.guarded(CompiledGraph)(module, optimizer)
        return partial(_watched, graph) if graph else lambda compiled: compiled

    def _before_graph(self, graph: CompiledGraph, *args: Any) -> Any:
        """A graph is a model call where no module's call is seen round it, as in a compiled step function."""
        if graph.optimizer is not None:
            return partial(self._end_optimizer, graph.optimizer)
        if not graph.model or not self._is_ours():
            return None
        self.watcher.call(graph.model, True, ((name, args[place]) for place, name in graph.data))
        self.watcher.is_shut = True
        return self._end_call


def _watched(graph: CompiledGraph, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled code outlives a block that is measured, so it asks each time who is watching."""

    def run(*args: Any) -> Any:
        shadows = Hooks.current and Hooks.current.watcher.counting.shadows
        return shadows.call(graph.counted, compiled, args) if shadows else compiled(*args)

    def before(*args: Any) -> Any:
        hooks = Hooks.current
        return hooks.before_graph(graph, *args) if hooks and (graph.optimizer or not hooks.watcher.is_shut) else None

    return tapped(run, before)


def _call(_: torch.nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs)
