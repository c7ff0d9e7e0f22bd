"""The model of a chip: the seconds that a kernel, a collective or the host's call takes."""

from collections.abc import Mapping
from dataclasses import dataclass

from runner.errors import InputError
from runner.predict.kernels import Collective, HostMode, Kernel, MemoryBound
from runner.results.presets import Preset

HOST_SECONDS = {"eager": 8e-6, "compiled": 6e-6, "graph": 0.0}


@dataclass(frozen=True)
class Chip:
    preset: Preset
    basis: str
    """A sentence for the user: which measurements the model rests on."""
    borrowed_from: str | None = None
    """The chip that was measured, if not this one."""

    def seconds(self, kernel: Kernel) -> float:
        """The device's time, with the gap to the next kernel."""
        assert self.preset.bandwidth
        moving = kernel.bytes / (0.85 * self.preset.bandwidth.value)
        if isinstance(kernel, MemoryBound):
            return 2e-6 + moving
        if kernel.dtype not in self.preset.peak:
            raise InputError(f"The preset {self.preset.name} has no peak for {kernel.dtype}.")
        return 2e-6 + max(moving, kernel.flops / (0.68 * self.preset.peak[kernel.dtype].value))

    def sustained(self, kernels: Mapping[Kernel, float], idle_seconds: float = 0.0) -> "Chip":
        """The chip at the clock that it holds while it repeats a step with these counts of kernels."""
        return self

    def collective_seconds(self, collective: Collective) -> float:
        """With nothing else on the links but the same collective of the other groups."""
        if collective.ranks == 1:
            return 0.0
        span = collective.ranks * collective.stride
        links = [link for link in self.preset.links.values() if not link.chips or link.chips.value >= span]
        if not links:
            raise InputError(f"The preset {self.preset.name} has no link that joins {span} chips.")
        passes = 2 if collective.kind == "all_reduce" else 1
        return 20e-6 + passes * collective.bytes * (1 - 1 / collective.ranks) / (0.75 * links[0].bandwidth.value)

    def host_seconds(self, operator: str, mode: HostMode = "eager", *, launches: bool = True) -> float:
        """The host's time for one call of an aten operator, such as `mm`. A view launches nothing.

        Two names are no operators: `region` is the entry to a compiled graph or the replay of a captured one, and
        `synchronize` is the wait for a value from the device, after the device has finished.
        """
        if operator == "region":
            return 0.0 if mode == "eager" else 60e-6
        return HOST_SECONDS[mode] * (1 if launches else 0.3)

    def interval(
        self, seconds: float, *, compiled: bool = False, host_share: float = 0.0, link_share: float = 0.0
    ) -> tuple[float, float]:
        """Holds a step's true time nine times in ten. The shares are of the step: waiting for the host, and links."""
        spread = 1.3 + 0.3 * host_share + 0.2 * link_share
        return seconds / spread, seconds * spread


def chip_model(preset: Preset) -> Chip:
    if not (preset.peak and preset.bandwidth):
        raise InputError(f"The preset {preset.name} has no peak or no bandwidth, so its time cannot be predicted.")
    return Chip(preset, "A roofline from the preset's figures.")
