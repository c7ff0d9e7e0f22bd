"""Ready-made sets of swaps. Each module here has `provide(registry, workload)`, which adds those that fit."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from runner.devices.base import Device
from runner.optimize.ops.swaps import Swap
from runner.optimize.ops.witness import Witness
from runner.undo import UndoLog
from runner.workloads.instance import Instance


@dataclass
class Workload:
    """What a provider sees of a workload, which is built afresh for each use."""

    name: str
    open: Callable[[str], AbstractContextManager[Instance]]
    """Builds it on a torch device, with the swaps so far."""
    add: Callable[[Callable[[Instance, UndoLog], None]], None]
    """Takes a change to make to every later build."""
    check_in_step: Callable[[list[Swap]], None]
    witness: Witness
    requested: list[Swap]
    """The user's own swaps. They come first."""
    fuse_from: int
    why_no_layers: str | None
    """Why not to look for layers to fuse, where that is known without a build."""
    splits_matrices: bool = False
    """Whether tensor parallelism is applied after the swaps."""
    graphs: bool = False
    """Whether its blocks may run as CUDA graphs."""


def is_interpreting() -> bool:
    """Triton's interpreter runs kernels on a CPU: slowly, but with real values."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def runs_triton(device: Device) -> bool:
    return device.is_accelerator or is_interpreting()
