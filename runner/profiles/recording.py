"""Profile a callable on any device. The module named as the device's kind is its recorder."""

from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from time import perf_counter

from runner.devices.base import Device
from runner.profiles.breakdown import break_down
from runner.profiles.events import Kernel
from runner.results.records import OperatorCount, Profile
from runner.torch_private import optional


def record_kernels(device: Device, work: Callable[[], object], trace: Path | None = None) -> list[Kernel]:
    """In order of start. With `trace`, write a Perfetto file and name the operators on an accelerator too."""
    device.synchronize()
    with optional("the profile"):
        kernels: list[Kernel] = import_module(f"runner.profiles.{device.kind}").record(work, trace)
        return sorted(kernels, key=lambda kernel: kernel.start)
    return []


def profile_step(
    device: Device,
    step: Callable[[], object],
    trace: Path | None = None,
    counted: Mapping[str, OperatorCount] | None = None,
    usual_seconds: float | None = None,
) -> Profile | None:
    """Of one call, or None where it runs no kernel. `counted` is a FLOP count's `by_operator`.

    The profiler slows the host. With the step's `usual_seconds`, that does not show as idle time.
    """
    seconds = [usual_seconds] if usual_seconds else []

    def timed_step() -> None:
        started = perf_counter()
        step()
        device.synchronize()
        seconds.append(perf_counter() - started)

    if not (kernels := record_kernels(device, timed_step, trace)):
        return None
    profile = break_down(kernels, min(seconds), counted or {})
    profile.trace = trace.name if trace else None
    return profile
