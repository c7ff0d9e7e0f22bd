"""Count a user's job as it runs, through the very kernels that it would run unwatched.

`count` is free to run a step in its own way. Here nothing may change: compiled code stays compiled, the backward pass
keeps its threads, and no dispatch mode is on. Each operator runs first, and is noted after.
"""

import re
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from runner.devices.precision import precision_switches, uses_tf32
from runner.flops.calls import STATE, ThreadState, evaluate, leave_whole_backward
from runner.flops.composites import intercept_layers
from runner.flops.counter import Observer, note_call, note_covered
from runner.flops.formulas.launches import LAUNCHERS
from runner.flops.hooks import IN_PLACE, hooks_installed
from runner.flops.location import Engine
from runner.flops.operators import Operator, describe, plain_tensors
from runner.flops.registry import REGISTERED, names_an_operator
from runner.flops.tally import Tally
from runner.results.records import Count
from runner.results.sums import summed
from runner.torch_private import autograd, dispatch, optional, process, taps
from runner.torch_private.intercept import Once
from runner.torch_private.operators import dispatch_key, open_library
from runner.undo import UndoLog

# Torch wraps the results of some of these in classes of the user's, which it cannot once Python has seen them.
PASSED_OVER = re.compile(
    r"(c10d|profiler)::.*|aten::(detach|alias|lift_fresh|empty\.memory_format|empty_strided|set_.*|resize_|view"
    r"|_unsafe_view|_reshape_alias|as_strided|t|transpose\.int|permute|expand|slice\.Tensor|select\.int|unsqueeze)"
)
# Between the graphs of a compiled function, only these are seen, and attention and recurrent layers.
BETWEEN_GRAPHS = ["mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution", "convolution_backward"]
BETWEEN_GRAPHS += ["_grouped_mm", "_scaled_mm", "_int_mm"]
CONVOLUTIONS = re.compile("conv|rnn|lstm|gru")
REPLAYS = {"torch.cuda.graphs": "CUDAGraph", "torch_npu.npu.graphs": "NPUGraph"}


class _Thread(threading.local):
    pauses = 0


class LiveCount:
    """The counted parts of one step. A fault is handed to `on_fault`, and the user's call goes on."""

    current: "LiveCount | None" = None

    def __init__(self, device_kind: str, on_fault: Callable[[Exception], None]) -> None:
        self.kind, self.on_fault = device_kind, on_fault
        self.parts: list[list[Tally]] = []
        self.own_nodes = 0
        """The autograd nodes that formulas have made."""
        self.observer = Observer()
        self.undo = UndoLog()
        self._first, self._tally = Tally(), None  # type: Tally, Tally | None
        self._first.guard = self._guarded
        self._owner, self._thread = threading.get_ident(), _Thread()
        self._operators: dict[int, Operator] = {}
        self._unhooked: list[str] = []

    def open(self) -> None:
        _spare_kernels().cover_new_operators()
        undo, LiveCount.current = self.undo, self
        undo.defer("the live count", self._end)
        undo.set_attribute(ThreadState, "tally", _Asking(lambda: self.tally))
        undo.set_attribute(ThreadState, "is_observed", _Asking(lambda: self.tally is not None))
        undo.set_attribute(IN_PLACE, "wrap", taps.unseen_by_dynamo)
        undo.enter(hooks_installed(on_every_thread=False, only=self._may_hook))
        intercept_layers(undo, taps.unseen_by_dynamo)
        if process.compile_counts().compiles:
            with optional("counting between the graphs of a compiled function"):
                self._see_between_graphs()
        for module, name in REPLAYS.items():
            if graph := getattr(sys.modules.get(module), name, None):
                undo.set_attribute(graph, "replay", self._listed(f"{name}.replay", graph.replay))

    def _end(self) -> None:
        self.stop()
        leave_whole_backward()
        LiveCount.current = None

    def start(self) -> int:
        """Begin a part, and give its place among the counts that `close` returns."""
        self._tally = self._first.sibling()
        self.parts.append([self._tally])
        for target in self._unhooked:
            self._tally.add_uncounted(target, [])
        self.set_key()
        return len(self.parts) - 1

    def stop(self) -> None:
        self._tally = None
        self.set_key()

    def close(self) -> list[Count]:
        self.undo.unwind()
        switches = precision_switches()
        is_tf32 = {False: uses_tf32(self.kind), True: switches.get((self.kind, "conv")) == "tf32"}
        for entry in (entry for part in self.parts for tally in part for entry in tally.counted):
            if entry.dtype == "fp32" and is_tf32[bool(CONVOLUTIONS.search(entry.name))]:
                entry.dtype = "tf32"
        return [summed([(tally.close([]), 1) for tally in part]) for part in self.parts]

    @property
    def tally(self) -> Tally | None:
        """None where what this thread does now is no part of the count."""
        is_ours = threading.get_ident() == self._owner or autograd.current_task() != -1
        return self._tally if is_ours and not self._thread.pauses else None

    def set_key(self) -> None:
        """Torch puts a thread's keys back at the end of some blocks, so this is called at each turn of a step."""
        taps.include_key(taps.spare_key(), self.tally is not None and not taps.REGION.is_compiled)

    def enter_backward(self, creates_graph: bool) -> None:
        self.undo.set_attribute(Engine, "creates_graph", creates_graph)
        self.set_key()

    def pause(self) -> None:
        self._thread.pauses += 1
        taps.include_key(taps.spare_key(), False)

    def resume(self) -> None:
        self._thread.pauses -= 1
        self.set_key()

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], kernel: Callable[..., Any]) -> Any:
        if (tally := self.tally) is None or STATE.in_formula:
            return self._paused(kernel, args, kwargs)
        operator = self._operators.get(id(op)) or self._describe(op)
        if operator is None or operator.is_view:
            return self._paused(kernel, args, kwargs)
        formula = REGISTERED.get(operator.name, operator.formula)
        if operator.is_composite and not formula and self._is_composite_here(op, args):
            return dispatch.call_composite(op, args, kwargs)
        inputs = plain_tensors((*args, *kwargs.values()) if kwargs else args)
        if any(hasattr(tensor, "__tensor_flatten__") and not _is_unreal(tensor) for tensor in inputs):
            return self._paused(kernel if operator.is_matrix_free else self._unwrapping(op, tally), args, kwargs)
        self.pause()
        try:
            result = kernel(*args, **kwargs)
            try:
                if not any(map(_is_unreal, inputs or plain_tensors((result,)))):
                    self._note(tally, operator, formula, args, kwargs, inputs, result)
            except Exception as error:
                self.on_fault(error)
            return result
        finally:
            self.resume()

    def _describe(self, op: Any) -> Operator | None:
        try:
            return self._operators.setdefault(id(op), describe(op))
        except Exception as error:
            self.on_fault(error)
            return None

    def _note(self, tally: Tally, operator: Operator, formula: Any, args: Any, kwargs: Any, *tensors: Any) -> None:
        inputs, result = tensors
        if STATE.is_covered:
            note_covered(tally, operator, args, kwargs, inputs, result)
        else:
            work = evaluate(operator.name, formula, args, kwargs) if formula else None
            note_call(tally, operator, args, kwargs, inputs, result, bool(formula), work)

    def _paused(self, kernel: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.pause()
        try:
            return kernel(*args, **kwargs)
        finally:
            self.resume()

    def _is_composite_here(self, op: Any, args: tuple[Any, ...]) -> bool:
        """Under `inference_mode` composites come this far. A device or a layout may have its own kernel for one."""
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        keys = {dispatch_key(tensor.device.type) for tensor in tensors}
        is_dense = len(plain_tensors(tensors)) == len(tensors) and not any(tensor.is_quantized for tensor in tensors)
        return is_dense and not any(dispatch.has_kernel_for_key(op.name(), key) for key in keys)

    def _unwrapping(self, op: Any, tally: Tally) -> Callable[..., Any]:
        """Before torch 2.13, what a subclass does is hidden from the key. For a subclass, a mode changes no path."""
        return self.observer.observed(op, tally)

    def _guarded(self, count_call: Callable[..., Any], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Of a function that a formula counts as a whole. It runs once, whatever else fails."""
        nodes = [autograd.next_node_number()]

        def call() -> Any:
            self.own_nodes += autograd.next_node_number() - nodes[0]
            try:
                return function(*args, **kwargs)
            finally:
                nodes[0] = autograd.next_node_number()

        once = Once(call)
        try:
            if not any(map(_is_unreal, plain_tensors(args))):
                count_call(lambda *_, **__: once(), args, kwargs)
                self.own_nodes += autograd.next_node_number() - nodes[0]
        except Exception as error:
            if error is not once.error:
                self.on_fault(error)
        return once()

    def _may_hook(self, target: str) -> bool:
        """Compiled code is guarded on the functions that it calls, so a hook on one could make it compile again."""
        is_loaded = target.partition(":")[0] in sys.modules
        is_safe = target in LAUNCHERS or not process.compile_counts().compiles
        if target in REGISTERED and not names_an_operator(target) and is_loaded and not is_safe:
            self._unhooked.append(target)
        return is_loaded and is_safe

    def _see_between_graphs(self) -> None:
        library = open_library("aten", "IMPL", self.undo)
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden, which is called all the same
            for key in {dispatch_key("cpu"), dispatch_key(self.kind)}:
                for op in (getattr(torch.ops.aten, name).default for name in BETWEEN_GRAPHS):
                    if original := taps.kernel_of(op, key):
                        kernel = taps.unseen_by_dynamo(partial(self._between_graphs, op, original))
                        library.impl(op, kernel, key, with_keyset=True)

    def _between_graphs(self, op: Any, original: Callable[..., Any], keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not taps.REGION.is_compiled and taps.is_key_included(taps.spare_key()):
            return original(keys, *args, **kwargs)
        with taps.functions_off():
            return self.run(op, args, kwargs, partial(original, keys))

    def _listed(self, name: str, replay: Callable[..., Any]) -> Callable[..., Any]:
        def listed(*args: Any, **kwargs: Any) -> Any:
            if tally := self.tally:
                tally.add_uncounted(name, [])
            return replay(*args, **kwargs)

        return taps.unseen_by_dynamo(listed)


class _Asking:
    """A class attribute that is worked out at each reading, unless the instance has its own."""

    def __init__(self, ask: Callable[[], Any]) -> None:
        self.ask = ask

    def __get__(self, instance: object, owner: type) -> Any:
        return self.ask()


def _is_unreal(tensor: torch.Tensor) -> bool:
    """Libraries try operators out for their shapes."""
    return tensor.is_meta or isinstance(tensor, dispatch.FakeTensor)


def _kernel(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A function mode or a subclass has seen this call already, on its way down.
    with taps.functions_off():
        if live := LiveCount.current:
            return live.run(op, args, kwargs, dispatch.unwrapped_call(op))
        taps.include_key(taps.spare_key(), False)  # Torch has put back the keys of a count that is over.
        return op(*args, **kwargs)


@cache
def _spare_kernels() -> taps.SpareKernels:
    """They stay for good. No thread reaches them but one that is being counted."""
    return taps.SpareKernels(_kernel, lambda name: bool(PASSED_OVER.fullmatch(name)))
