"""Profile a callable on any device. The module named as the device's kind is its recorder."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from time import perf_counter

from runner.devices.base import Device
from runner.profiles.attribution import Attribution
from runner.profiles.breakdown import break_down
from runner.profiles.events import Kernel
from runner.profiles.sources import Recorded
from runner.results.records import Collective, OperatorCount, Profile
from runner.torch_private import optional


@contextmanager
def recording(device: Device, trace: Path | None = None, *, with_memory: bool = False) -> Iterator[Recorded]:
    """Filled once the block ends. With `trace`, write a Perfetto file and name the operators on an accelerator too."""
    recorded = Recorded(attribution=Attribution(device.kind) if trace else None, wants_memory=with_memory)
    device.synchronize()
    with optional("the profile"), import_module(f"runner.profiles.{device.kind}").record(recorded, trace):
        yield recorded


def record_kernels(device: Device, work: Callable[[], object], trace: Path | None = None) -> list[Kernel]:
    with recording(device, trace) as recorded:
        work()
    return recorded.kernels


def profile_step(
    device: Device,
    step: Callable[[], object],
    trace: Path | None = None,
    counted: Mapping[str, OperatorCount] | None = None,
    usual_seconds: float | None = None,
    collectives_of: Callable[[list[Kernel]], list[Collective]] | None = None,
    explain: Callable[[Attribution, Profile], None] | None = None,
) -> Profile | None:
    """Of one call, or None where it runs no kernel. `counted` is a FLOP count's `by_operator`.

    The profiler slows the host. With the step's `usual_seconds`, that does not show as idle time. A caller
    that has seen the collectives' calls can say more of them than their kernels do, in `collectives_of`.
    """
    with recording(device, trace) as recorded:
        started = perf_counter()
        step()
        device.synchronize()
        seconds = perf_counter() - started
    if not recorded.kernels:
        return None
    profile = break_down(recorded.kernels, min(seconds, usual_seconds or seconds), counted or {})
    profile.trace, profile.clock_hz = trace.name if trace else None, recorded.clock_hz
    profile.collectives = (collectives_of and collectives_of(recorded.kernels)) or profile.collectives
    if explain and recorded.attribution:
        explain(recorded.attribution, profile)
    return profile
