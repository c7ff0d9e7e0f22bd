"""Starting a Triton kernel within the limits of every device."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from runner.undo import UndoLog

# triton-ascend's limit on a grid. Every kernel strides over its work, so any number of programs gives the same result.
MOST_PROGRAMS = 65535
TMA_ALIGNMENT = 16


def holds_data(tensor: torch.Tensor) -> bool:
    """False on `meta` and while tracing, where the code around a launch doubles as the op's fake kernel."""
    return tensor.untyped_storage().device.type != "meta"


def launch(kernel: Any, programs: int, first: torch.Tensor, *arguments: object, **options: object) -> None:
    if holds_data(first) and programs:
        kernel[(min(programs, MOST_PROGRAMS),)](first, *arguments, **options)


@dataclass
class RawCall:
    """A call of a function in C. A tensor in its arguments stands for its address, and a RawCall for its result."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


def watch_launches(note: Callable[[RawCall | bool | None], None], undo: UndoLog) -> None:
    """`note` gets what each launch came down to: None if it was skipped, and False if this Triton does it otherwise."""
    run = triton.JITFunction.run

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

    undo.set_attribute(triton.JITFunction, "run", watched)


def _raw_call(built: Any, grid: Sequence[int], arguments: list[Any]) -> RawCall:
    """Runs Triton's launcher again, with its C functions replaced. Their arguments differ from version to version."""
    driver, launcher, calls = triton.runtime.driver.active, copy.copy(built.run), list[RawCall]()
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


def block_for(size: int) -> int:
    """The power of two that holds `size`. Tracing may pass a symbol, and launches nothing."""
    return 1 << (size - 1).bit_length() if isinstance(size, int) else 1


def blocks_in(size: int, block: int) -> int:
    return (size + block - 1) // block


def for_tma(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy whose rows are aligned."""
    step = TMA_ALIGNMENT // tensor.element_size()
    *outer, inner = tensor.stride()
    if inner == 1 and tensor.data_ptr() % TMA_ALIGNMENT == 0 and all(each and each % step == 0 for each in outer):
        return tensor
    width = tensor.shape[-1]
    return tensor.new_empty((*tensor.shape[:-1], blocks_in(width, step) * step))[..., :width].copy_(tensor)


@triton.jit
def update_amax(amax: tl.tensor, values: tl.tensor) -> None:
    """Keep the amax of what is written, where a float8 cast follows and would otherwise read it all again."""
    if amax is not None:
        tl.atomic_max(amax, tl.max(tl.abs(values)), sem="relaxed")


@triton.jit
def tile_at(
    tile: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Row and column numbers of a tile of a matrix, in 64 bits, and which of them lie inside it."""
    across = tl.cdiv(width, COLUMNS)
    row = (tile // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tile % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)
