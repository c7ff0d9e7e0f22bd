"""What a chip's model is fitted to: measured times, each with the work that took it."""

from collections import Counter
from dataclasses import dataclass, field

from runner.predict.kernels import Collective, Kernel


@dataclass
class Sample:
    kernels: Counter[Kernel]
    seconds: float
    weight: float = 1.0


@dataclass
class HostSample:
    """A step so small that the device waits for the host throughout."""

    calls: Counter[tuple[str, bool]]
    """By operator, and whether it launches a kernel."""
    seconds: float
    in_training: bool = False


@dataclass
class Samples:
    calls: list[Sample] = field(default_factory=list)
    """Single calls, at the clock of a short burst."""
    loops: list[Sample] = field(default_factory=list)
    """Work that was repeated until the clock had settled."""
    host: list[HostSample] = field(default_factory=list)
    collectives: list[tuple[Collective, float]] = field(default_factory=list)
