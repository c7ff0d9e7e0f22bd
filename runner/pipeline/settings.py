"""The settings of a run that belong to no one stage."""

from dataclasses import dataclass, field

from runner.dtypes import DType
from runner.errors import ImpossibleError, InputError, require_choice, require_range
from runner.results.presets import Preset


@dataclass
class Distributed:
    strategy: str = "none"
    """none, ddp or fsdp2."""
    ranks: int = 1
    """Processes to start on this host, one a device. Under torchrun its world size counts instead."""

    def __post_init__(self) -> None:
        require_choice("distributed.strategy", self.strategy, ("none", "ddp", "fsdp2"))
        require_range("distributed.ranks", self.ranks, 1, 1024)
        if self.ranks > 1 and self.strategy == "none":
            raise InputError("distributed.ranks needs distributed.strategy=ddp or distributed.strategy=fsdp2.")


@dataclass
class Settings:
    device: str = "auto"
    dtype: DType = field(default_factory=DType)
    soc: Preset | None = None
    """The preset asked for. None is `soc=auto`: the chip that is present."""
    presets: list[Preset] = field(default_factory=list)
    """Every preset that the chip present may match, the user's first."""
    seed: int = 0
    distributed: Distributed = field(default_factory=Distributed)

    def require_dtype_on(self, preset: Preset | None) -> None:
        if preset and preset.dtypes and self.dtype.math not in preset.dtypes:
            raise ImpossibleError(
                f"The {preset.name} has no {self.dtype.math}. It computes in {', '.join(preset.dtypes)}."
            )
