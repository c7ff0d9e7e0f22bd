"""What spares the host time around a kernel's launch."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from runner.torch_private import MissingNameError, dispatch, find, process, serves, taps
from runner.torch_private.intercept import Arguments, Proceed, intercept
from runner.undo import UndoLog

QUICK_LAUNCHES = "quick launches of our kernels"


@serves(QUICK_LAUNCHES, otherwise=False)
def can_tape() -> bool:
    for name in ("TorchDispatchMode", "push_mode", "pop_mode"):
        find(dispatch.PATHS[name])
    return all(each() for each in (reinterpreter, check_layout, watchers))


@cache
def reinterpreter() -> Any:
    """Of a tensor, a shape, strides and a further offset. Its result is no view to autograd."""
    return find("torch._C:_dynamo.guards._reinterpret_tensor")


@cache
def check_layout() -> Any:
    """Of a tensor, a shape and strides. It raises an AssertionError."""
    return find("torch._C:_dynamo.guards.assert_size_stride")


@cache
def watchers() -> Callable[[], object]:
    """Gives what tells whether autograd, autocast, a mode, the profiler or the count of a job must see a call."""
    modes, function_modes, profiler = process.dispatch_modes, process.function_modes, torch.autograd.profiler
    has_autocast, has_grad = dispatch.is_any_autocast_enabled, torch.is_grad_enabled
    is_counted = taps.spare_key_watcher()
    bool(profiler._is_profiler_enabled)
    return lambda: (
        has_grad() or modes() or function_modes() or has_autocast() or profiler._is_profiler_enabled or is_counted()
    )


def wrap_generated_code(wrap: Callable[[Any], Any], undo: UndoLog) -> None:
    """Of each graph that Inductor compiles or loads meanwhile. Its function empties its list of arguments."""

    def before_aligning(arguments: Arguments, proceed: Proceed) -> Any:
        graph = arguments["compiled_graph"]
        graph.current_callable = wrap(graph.current_callable)
        return proceed()

    intercept(QUICK_LAUNCHES, {"inductor_ready": before_aligning}, undo)


def is_inductors_kernel(value: object) -> bool:
    return type(value).__name__ == "CachingAutotuner" and hasattr(value, "launchers")


def launcher_of(kernel: Any) -> Any:
    """Of its arguments and a stream, once it has run. None where its `run` does more than call that."""
    return kernel.launchers[0] if len(kernel.launchers) == 1 and not getattr(kernel, "triton_interpret", True) else None


def mode_calling(handle: Callable[..., Any]) -> object:
    """A dispatch mode. `handle` gets each operator, its arguments and its keywords."""
    mode = _mode_class()()
    mode.handle = handle
    return mode


@cache
def _mode_class() -> Any:
    class Calling(dispatch.TorchDispatchMode):
        handle: Callable[..., Any]

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.handle(op, args, kwargs or {})

    return Calling


def allocator_like(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """On the current GPU it is Inductor's own, which passes the dispatcher by."""
    layout = (tuple(tensor.shape), tensor.stride())
    if tensor.is_cuda and tensor.get_device() == torch.cuda.current_device():
        with suppress(MissingNameError):
            return partial(_empty_on_cuda(), *layout, tensor.dtype)
    return partial(torch.empty_strided, *layout, dtype=tensor.dtype, device=tensor.device)


@cache
def _empty_on_cuda() -> Any:
    return find("torch._C:_dynamo.guards._empty_strided_cuda")


@serves(QUICK_LAUNCHES)
def take_shortcut(overload: Any, shortcut: Callable[[tuple[Any, ...]], Any], undo: UndoLog) -> None:
    """A call that nothing watches tries `shortcut` before the dispatcher. It gives None for what it cannot take."""
    dispatched, is_watched = overload._op, watchers()

    class Shortcut:
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if kwargs or is_watched():
                return dispatched(*args, **kwargs)
            result = shortcut(args)
            return dispatched(*args) if result is None else result

        def __hash__(self) -> int:
            """The operator's hash is this one's."""
            return hash(dispatched)

    # Dynamo must not trace it, and `torch.compiler.disable` would cost microseconds in each call.
    skip = find("torch._dynamo.types:FrameAction").SKIP
    never = find("torch._dynamo.types:FrameExecStrategy")(skip, skip)
    find("torch._C:_dynamo.eval_frame.set_code_exec_strategy")(Shortcut.__call__.__code__, never)
    undo.set_attribute(overload, "_op", Shortcut())
