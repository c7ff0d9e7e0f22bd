"""The device protocol. Shared logic reaches a chip only through it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from runner.results.presets import Preset
from runner.undo import UndoLog

Quantity = Literal["clock_hz", "power_watts", "energy_joules", "throttling", "other_processes"]


@dataclass(frozen=True)
class Budget:
    """How long to warm up and to sample, in seconds, where the user fixes no count."""

    warmup: float
    sampling: float
    sustain: float = 0.0
    """Neither ends sooner than this, so that the clocks have settled under load."""
    overtime: float = 0.0
    """More sampling, for a case whose interval is still over twice as wide as was asked for."""


class Device(ABC):
    """The modules that implement this import torch inside methods, so that the parent process can read ClassVars."""

    kind: ClassVar[str]
    is_accelerator: ClassVar[bool] = True
    compile_workers_may_fork: ClassVar[bool] = False
    """Whether kernels compile without the driver, so that a process that uses the device can fork the workers."""
    ever_forks: ClassVar[bool] = True
    """Whether a worker may be forked at all from a process that has loaded the vendor's package."""
    distributed_backend: ClassVar[str]
    operator_budget: ClassVar[Budget] = Budget(warmup=0.002, sampling=0.005, overtime=0.015)
    model_budget: ClassVar[Budget] = Budget(warmup=5.0, sampling=10.0, sustain=1.0)

    def __init__(self, index: int = 0) -> None:
        self.index = index

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """How many are here. Initialises none. Raises `InputError` where the vendor's package is broken."""

    @classmethod
    def why_unusable(cls) -> str | None:
        """Asked when `count` gives 0: whether the host has such a chip all the same, and what to mend."""
        return None

    @classmethod
    def can_fork(cls) -> bool:
        """Whether a worker forked from this process, as it is now, could still use the device."""
        return True

    @classmethod  # noqa: B027
    def stay_out(cls) -> None:
        """Keep the vendor's package from loading, since the run is on another device."""

    @property
    def torch_device(self) -> str:
        return f"{self.kind}:{self.index}"

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def identity(self) -> str:
        """Names the physical chip, however devices are numbered in this process. Safe in a file name."""

    @abstractmethod
    def properties(self) -> dict[str, Any]:
        """For `device` in result.json: memory, cores, driver and the like."""

    def match(self, presets: Iterable[Preset]) -> Preset | None:
        """The preset of this very chip."""
        return next((soc for soc in presets if soc.kind == self.kind and self.name in soc.device_names), None)

    def activate(self) -> None:  # noqa: B027
        """Make this the current device, with the vendor's imports done. What it changes counts as an import."""

    def load_compiler(self) -> None:  # noqa: B027
        """Import the vendor's Inductor back end. Call it under `run.importing`, before setting Inductor's options.

        Raises `NoCompilerError` where the installation cannot compile for this device.
        """

    def prepare_tracing(self, undo: UndoLog) -> None:  # noqa: B027
        """Keep out of Dynamo's graphs what the vendor's package cannot trace."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that this process can still take."""

    @abstractmethod
    def empty_cache(self) -> None:
        """Give cached memory back."""

    @abstractmethod
    def reset_peak_memory(self) -> None: ...

    @abstractmethod
    def peak_memory(self) -> int | None:
        """Bytes, since the last reset."""

    @property
    @abstractmethod
    def cache_bytes(self) -> int:
        """The size of the last-level cache, for flushing it."""

    @abstractmethod
    def capture_graph(self, work: Callable[[], object]) -> Callable[[], object]:
        """Capture warmed-up work and give what replays it. Raises `InputError` on a device without graphs."""

    @abstractmethod
    def profiler_range(self, message: str) -> AbstractContextManager[object]:
        """A range that the vendor's profiler shows."""

    def releasing_profiler(self) -> AbstractContextManager[object]:
        """A profile that ends inside this leaves nothing behind that would slow later steps."""
        return nullcontext()

    def telemetry(self) -> dict[Quantity, Any]:
        """What the vendor's library tells now."""
        return {}

    def watch_fallbacks(self) -> AbstractContextManager[list[str]]:
        """Gives a list that, once the block ends, names the operators that ran on the CPU instead."""
        return nullcontext([])
