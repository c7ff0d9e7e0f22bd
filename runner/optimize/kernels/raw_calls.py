"""What a launch of a Triton kernel comes down to, once Triton has chosen the build and packed the arguments."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

from runner.undo import UndoLog


@dataclass
class RawCall:
    """A call of a function in C. A tensor in its arguments stands for its address, and a RawCall for its result."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


def watch_launches(note: Callable[[RawCall | bool | None], None], undo: UndoLog) -> None:
    """`note` gets what each launch came down to: None if it was skipped, and False if this Triton does it otherwise."""
    jit = import_module("triton").JITFunction
    run = jit.run

    def watched(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        built = run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if not warmup:
            rest = [kwargs.get(each.name, each.default) for each in kernel.params[len(args) :]]
            try:
                raw = built and _raw_call(built, grid, [*args, *rest])
            except (AttributeError, LookupError, TypeError, ValueError):
                raw = False
            note(raw)
        return built

    undo.set_attribute(jit, "run", watched)


def _raw_call(built: Any, grid: Sequence[int], arguments: list[Any]) -> RawCall:
    """Runs Triton's launcher again, with its C functions replaced. Their arguments differ from version to version."""
    driver, launcher, calls = import_module("triton").runtime.driver.active, copy.copy(built.run), list[RawCall]()
    tensors = {each.base.data_ptr(): each.base for each in arguments if hasattr(each, "block_shape")}

    def noting(function: Callable[..., Any]) -> Callable[..., None]:
        return lambda *args: calls.append(RawCall(function, args))

    def filling(fill: Callable[..., Any]) -> Callable[..., RawCall]:
        return lambda address, *rest: RawCall(fill, (tensors[address], *rest))

    if tensors:
        # A wrapper fills the TMA descriptors. Other threads may be using it, so the replacements go into copies.
        inner = launcher.launch
        fills = {name: filling(each) for name, each in vars(driver.utils).items() if name.startswith("fill_tma")}
        triton_copy: Any = SimpleNamespace(utils=SimpleNamespace(**fills))
        for name in ("active", "driver", "runtime"):
            triton_copy = SimpleNamespace(**{name: triton_copy})
        scope = inner.__globals__ | {"triton": triton_copy}
        scope["make_tensordesc_arg"] = FunctionType(scope["make_tensordesc_arg"].__code__, scope)
        cells = dict(zip(inner.__code__.co_freevars, inner.__closure__, strict=True))
        cells["launcher"] = CellType(noting(cells["launcher"].cell_contents))
        launcher.launch = FunctionType(inner.__code__, scope, closure=tuple(cells.values()))
    else:
        launcher.launch = noting(launcher.launch)
    stream = RawCall(driver.get_current_stream, (driver.get_current_device(),))
    # The three Nones are the hooks of Triton's own profiler, and what they are told.
    launcher(*(*grid, 1, 1)[:3], stream, built.function, built.packed_metadata, None, None, None, *arguments)
    [call] = calls
    return call
