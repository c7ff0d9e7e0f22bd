"""Runs Inductor's code for a block from tapes, one for each set of sizes.

That code makes a view for each operand, checks each op's results, and starts each kernel through an autotuner. A tape
leaves only the allocations and the launches, those inside our own ops included.
"""

import dis
from collections.abc import Callable
from functools import cached_property, partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from runner.optimize.kernels.raw_calls import RawCall
from runner.optimize.ops.tapes import Recorder, Shelf
from runner.torch_private import launches
from runner.undo import UndoLog

ALLOCATOR = "empty_strided_cuda"
UNDERSTOOD = {ALLOCATOR, "reinterpret_tensor", "extern_kernels", "get_raw_stream", "torch", "aten", "math"}
UNDERSTOOD |= {"assert_size_stride", "assert_alignment", "copy_if_misaligned", "device", "inf", "nan"}
"""What the code may use beside its Triton kernels. Anything else may do work that no tape would see."""
UNDERSTOOD_BUILTINS = {"max", "min", "int", "float", "abs"}
OTHER_STREAMS = {"Stream", "Event", "stream", "set_stream"}


def tape_generated_code(undo: UndoLog) -> None:
    if launches.can_tape():
        launches.wrap_generated_code(TapedCode, undo)


def is_understood(call: Any) -> bool:
    if not hasattr(call, "__code__") or OTHER_STREAMS.intersection(call.__code__.co_names):
        return False
    used = {each.argval for each in dis.get_instructions(call.__code__) if each.opname == "LOAD_GLOBAL"}
    others = used - UNDERSTOOD - UNDERSTOOD_BUILTINS
    return ALLOCATOR in used and all(launches.is_inductors_kernel(call.__globals__.get(name)) for name in others)


class TapedCode:
    def __init__(self, call: Any, device_type: str = "cuda") -> None:
        self._call, self._device_type, self._is_watched = call, device_type, launches.watchers()
        self._numbers: list[int] | None = None
        self._tapes = Shelf()
        self._device = torch.cuda.current_device if device_type == "cuda" else int

    def __call__(self, args: list[Any]) -> Any:
        if self._is_watched():
            return self._call(args)
        if self._numbers is None:
            self._numbers = [at for at, each in enumerate(args) if not isinstance(each, Tensor)]
        key = (self._device(), *[args[at] for at in self._numbers])
        if (tape := self._tapes.get(key)) and (result := tape(args)) is not None:
            return result
        if not self._tapes.wants(key):
            return self._call(args)
        if not (self._is_understood and self._takes(args)):
            self._tapes[key] = None
            return self._call(args)
        # The arguments stay alive, so that nothing new gets one's address.
        recorder, _held = Recorder(args), list(args)
        recorder.guard_layouts()
        return self._tapes.record(key, recorder, partial(self._seen_by(recorder), args))

    @cached_property
    def _is_understood(self) -> bool:
        """Asked after a call, since the kernels may be built in the background until then."""
        return is_understood(self._call)

    def _takes(self, args: list[Any]) -> bool:
        tensors = [each for each in args if type(each) not in (int, float, bool)]
        return bool(tensors) and all(
            type(each) in (Tensor, nn.Parameter)
            and each.device.type == self._device_type
            and max(each.get_device(), 0) == self._device()
            for each in tensors
        )

    def _seen_by(self, recorder: Recorder) -> Callable[[list[Any]], Any]:
        """A copy of the function whose allocations and kernels the recorder sees."""

        def run(kernel: Any, *args: Any, stream: int, **kwargs: Any) -> None:
            kernel.run(*args, stream=stream, **kwargs)
            launcher = None if kwargs else launches.launcher_of(kernel)
            current = RawCall(scope["get_raw_stream"], (self._device(),))
            recorder.note_launch(launcher is not None and RawCall(launcher, (*args, current)))

        def allocate(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self._device_type)

        scope = self._call.__globals__ | {ALLOCATOR: allocate}
        kernels = {name: each for name, each in scope.items() if launches.is_inductors_kernel(each)}
        scope |= {name: SimpleNamespace(run=partial(run, each)) for name, each in kernels.items()}
        function = FunctionType(self._call.__code__, scope)
        return MethodType(function, self._call.__self__) if isinstance(self._call, MethodType) else function
