"""A traced step: its calls in order, and the life of each buffer. It holds no tensor."""

from dataclasses import dataclass, field
from typing import Literal

from runner.predict.kernels import Collective, HostMode, Kernel

Phase = Literal["forward", "recompute", "backward", "optimizer"]
NEVER = 2**62
SUMS_GRADIENTS = "add_"
"""Autograd adds to a gradient in place if that is no view, but not while a dispatch mode watches."""


@dataclass(eq=False, slots=True)
class Buffer:
    """One allocation. It is alive during the calls from `born` to before `freed`."""

    bytes: int
    born: int = -1
    """Below 0 for what was there before the step."""
    freed: int = NEVER
    is_gradient: bool = False
    """Whether a weight ends the step with it."""
    is_output: bool = False
    """Whether the model returns it."""


Access = dict[Buffer, int]
"""How many bytes of each."""


@dataclass(eq=False, slots=True)
class Visit:
    """One call of a block, or of another module that FSDP2 gathers by itself."""

    unit: int
    twin: "Visit | None" = None
    """For a block that was not run, the visit that it would have repeated."""


@dataclass(eq=False, slots=True)
class Call:
    name: str
    phase: Phase
    visit: Visit | None = None
    kernels: list[Kernel | Collective] = field(default_factory=list)
    reads: Access = field(default_factory=dict)
    writes: Access = field(default_factory=dict)
    elements: int = 0
    """Of its largest operand."""
    is_fusible: bool = False
    is_random: bool = False
    is_opaque: bool = False
    """Whether it lies inside a custom operator, which a compiler leaves as it is."""
    waits: bool = False
    """Whether the host reads a value from the device."""
    workspace: int = 0
    """Bytes that it takes only while it runs."""
    host: HostMode | None = "eager"
    """How the host makes the call. None where a compiler has merged it into another."""

    @property
    def part(self) -> tuple[Visit | None, str]:
        """Equal for the calls of one segment."""
        return self.visit, "backward" if self.phase == "recompute" else self.phase
