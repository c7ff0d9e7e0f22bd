"""Ready-made sets of swaps. Each module here has `provide(session) -> Provider`."""

import os
from typing import Protocol

from runner.devices.base import Device
from runner.optimize.swaps import Swap
from runner.pipeline import Case
from runner.stages.custom_ops.witness import Witness


class Provider(Protocol):
    def prepare(self, case: Case, witness: Witness, requested: list[Swap]) -> bool:
        """Add a swap transform to the case, and say whether one was added. The user's `requested` swaps come first."""


def is_interpreting() -> bool:
    """Triton's interpreter runs kernels on a CPU: slowly, but with real values."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def runs_triton(device: Device) -> bool:
    return device.is_accelerator or is_interpreting()
