"""Starting a Triton kernel within the limits of every device."""

from typing import Any

import torch
import triton
import triton.language as tl

# triton-ascend's limit on a grid. Every kernel strides over its work, so any number of programs gives the same result.
MOST_PROGRAMS = 65535
TMA_ALIGNMENT = 16


def holds_data(tensor: torch.Tensor) -> bool:
    """False on `meta` and while tracing, where the code around a launch doubles as the op's fake kernel."""
    return tensor.untyped_storage().device.type != "meta"


def launch(kernel: Any, programs: int, first: torch.Tensor, *arguments: object, **options: object) -> None:
    if holds_data(first) and programs:
        kernel[(min(programs, MOST_PROGRAMS),)](first, *arguments, **options)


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
