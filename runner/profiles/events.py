"""What every recorder and reader gives: kernels, and the host's events that launched them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct

Phase = Literal["forward", "backward", "recompute", "optimizer"]
Category = Literal["operator", "range", "python", "runtime", "kernel"]
Dims = list[int]


@lru_cache(maxsize=1 << 14)
def is_telling(name: str) -> bool:
    """Of Python's frames and the runtime's calls, which far outnumber the rest: a module's call, or a wait."""
    return name.startswith("nn.Module: ") or name.endswith(("): forward", "Synchronize"))


class Transfer(Struct, array_like=True, frozen=True):
    """What one collective moves."""

    collective: str
    bytes: int | None = None
    """Of the whole buffer: for a gather or a scatter, of all ranks' parts together."""
    ranks: int | None = None


class Task(Struct, array_like=True):
    """What an Ascend profile tells of a kernel beyond its inputs. Shapes are those in memory, in these formats."""

    type: str
    input_formats: list[str]
    outputs: list[Dims]
    output_formats: list[str]
    uses_hf32: bool


class Label(Struct, array_like=True, eq=False):
    """What the events of one kind share. The lists have an entry for each argument, where the profiler kept them."""

    name: str
    category: Category
    dims: list[Any] | None = None
    types: list[str] | None = None
    strides: list[Any] | None = None
    values: list[str] | None = None
    """Of the arguments that are no tensors, as text."""
    transfer: Transfer | None = None
    kind: str | None = None
    """As in a kernel."""
    task: Task | None = None
    core: str | None = None
    """The kind of an Ascend chip's core that ran a kernel."""


class HostEvent(Struct, eq=False, gc=False):
    """An operator, a range or a Python call on one thread of the host. Times are as in a kernel."""

    label: Label
    start: float
    end: float
    thread: int
    sequence: int
    """The number that an operator shares with its node in the backward pass, or -1."""
    parent: "HostEvent | None"
    operator: "HostEvent | None"
    """The operator that its kernels are put down to. None for the operator itself, and outside any."""
    is_operator: bool
    phase: Phase
    is_compiled: bool


@dataclass(slots=True)
class Kernel:
    name: str
    start: float
    """Seconds, from any fixed point."""
    seconds: float
    operator: str | None = None
    """The torch operator that launched it, where the profiler tells."""
    call: float | None = None
    """The same for all kernels of one call of that operator."""
    kind: str | None = None
    """One of `kinds.KINDS`, where the vendor's name for the kernel tells."""
    transfer: Transfer | None = None
    launched: float = 0.0
    """When the host asked for it."""
    launcher: HostEvent | None = None
    """The innermost event around its launch. Its parents lead to the modules and source lines, where recorded."""
    label: Label | None = None
