"""NVIDIA GPUs."""

import ctypes
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from runner.devices.accelerator import Accelerator
from runner.devices.base import Quantity
from runner.errors import NoCompilerError, RunError
from runner.undo import UndoLog

# NVML's nvmlClocksEventReason bits, less those that say the card is idle or set by hand.
THROTTLE_BITS = {0x04: "power cap", 0x08: "hardware slowdown", 0x20: "thermal", 0x40: "overheated", 0x80: "power brake"}
CALLS_TO_DETACH, SECONDS_BETWEEN_CALLS = 10, 0.01


class Cuda(Accelerator):
    kind = "cuda"
    compile_workers_may_fork = True
    distributed_backend = "nccl"

    @classmethod
    def count(cls) -> int:
        import torch

        # Unlike `is_available`, this asks NVML, which leaves the driver fit to fork.
        return torch.cuda.device_count()

    @classmethod
    def can_fork(cls) -> bool:
        import torch

        if not torch.backends.cuda.is_built():
            return True
        return not torch.cuda.is_initialized() and not _driver_is_initialised()

    @cached_property
    def identity(self) -> str:
        return f"GPU-{self.api.get_device_properties(self.index).uuid}"

    def properties(self) -> dict[str, Any]:
        import torch

        card = self.api.get_device_properties(self.index)
        return {
            "memory": card.total_memory,
            "cores": card.multi_processor_count,
            "l2_cache": card.L2_cache_size,
            "capability": f"{card.major}.{card.minor}",
            "runtime": torch.version.cuda,
            "driver": self._ask(lambda nvml, _: nvml.nvmlSystemGetDriverVersion()),
            "power_limit_watts": self._ask(lambda nvml, card: nvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1e3),
        }

    def load_compiler(self) -> None:
        if not find_spec("triton"):
            raise NoCompilerError("Inductor on a GPU needs Triton. Install the version that your torch asks for.")

    def capture_graph(self, work: Callable[[], object]) -> Callable[[], object]:
        # A capture that fails halfway leaves the stream and the random generator unusable, so try the work first.
        before = self.api.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(action="ignore"):
                self.api.set_sync_debug_mode("error")
            work()
        except RuntimeError as error:
            raise RunError(f"This work cannot be captured as a graph: {error}. Use another benchmark.mode.") from error
        finally:
            self.api.set_sync_debug_mode(before)
        return self._capture_into(self.api.CUDAGraph(), work)

    def profiler_range(self, message: str) -> AbstractContextManager[object]:
        # As an argument, since torch treats the first as a format string.
        found: AbstractContextManager[object] = self.api.nvtx.range("{}", message)
        return found

    @contextmanager
    def releasing_profiler(self) -> Iterator[None]:
        """While CUPTI is attached, each launch is slower. Kineto detaches it on a thread, at the next call of CUDA."""
        with UndoLog() as undo:
            undo.set_environment("TEARDOWN_CUPTI", os.environ.get("TEARDOWN_CUPTI", "1"))
            yield
            for _ in range(CALLS_TO_DETACH):
                time.sleep(SECONDS_BETWEEN_CALLS)
                self.synchronize()

    def telemetry(self) -> dict[Quantity, Any]:
        questions: dict[Quantity, Callable[[Any, Any], Any]] = {
            "energy_joules": lambda nvml, card: nvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1e3,
            "clock_hz": lambda nvml, card: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM) * 1e6,
            "power_watts": lambda nvml, card: nvml.nvmlDeviceGetPowerUsage(card) / 1e3,
            "throttling": lambda nvml, card: _throttling(nvml.nvmlDeviceGetCurrentClocksEventReasons(card)),
            "other_processes": lambda nvml, card: _others(nvml.nvmlDeviceGetComputeRunningProcesses(card)),
        }
        return {key: answer for key, question in questions.items() if (answer := self._ask(question)) is not None}

    @cached_property
    def _nvml(self) -> tuple[Any, Any] | None:
        """NVML and this card's handle, with the `cuda` extra installed."""
        try:
            import pynvml
        except ImportError:
            return None
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return pynvml, pynvml.nvmlDeviceGetHandleByUUID(self.identity)
        return None

    def _ask(self, question: Callable[[Any, Any], Any]) -> Any:
        """None where the card or the container does not tell, or this release of the bindings lacks the call."""
        if self._nvml:
            nvml, card = self._nvml
            with suppress(nvml.NVMLError, AttributeError):
                return question(nvml, card)
        return None


def _throttling(bits: int) -> list[str]:
    return [reason for bit, reason in THROTTLE_BITS.items() if bits & bit]


def _others(processes: list[Any]) -> int | None:
    # A container sees the host's process ids, so ours cannot be picked out; one that sees none is told nothing.
    return len(processes) - 1 if processes else None


def _driver_is_initialised() -> bool:
    """Any library may have called cuInit unknown to torch, and a forked child then cannot use the card."""
    not_initialised = 3
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != not_initialised)
