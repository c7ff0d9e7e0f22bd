"""Presets: sourced figures about a chip, whether or not it is here. The key `soc=` chooses one."""

import math
from dataclasses import dataclass, field

from runner.dtypes import short_name
from runner.errors import InputError, require_choice

KINDS = ("cpu", "cuda", "npu")
FORMATS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp6", "fp4", "int32", "int16", "int8", "int4")


@dataclass
class Figure:
    value: float
    source: str

    def __post_init__(self) -> None:
        if not 0 < self.value < math.inf:
            raise InputError(f"A preset's figure must be above 0, not {self.value}. Leave an unknown one out.")
        if not self.source.strip():
            raise InputError(f"A preset's figure needs a source, and {self.value:g} has none.")


@dataclass
class Preset:
    """A file of `conf/soc/`. A figure that nobody has published is None."""

    name: str
    kind: str
    """The device that runs on it: cpu, cuda or npu."""
    device_names: list[str] = field(default_factory=list)
    """What the chip calls itself. Detection matches these exactly."""
    dtypes: list[str] = field(default_factory=list)
    """The formats that the chip can compute in, known peak or not."""
    peak: dict[str, Figure] = field(default_factory=dict)
    """Dense matrix FLOP/s by format."""
    memory: Figure | None = None
    """Bytes."""
    bandwidth: Figure | None = None
    """Bytes a second, to and from memory."""
    l2_cache: Figure | None = None
    """Bytes."""
    soc_version: int | None = None
    """The number that the vendor's runtime gives the chip, where it gives one."""
    cores: dict[str, Figure] = field(default_factory=dict)
    """By kind of core."""
    clock: Figure | None = None
    """Hertz, of the matrix units."""
    buffers: dict[str, Figure] = field(default_factory=dict)
    """Bytes of each on-chip buffer of one core."""
    nominal_peak: dict[str, Figure] = field(default_factory=dict)
    """The advertised FLOP/s, where it is more than the matrix units alone can do. MFU never uses it."""

    def __post_init__(self) -> None:
        self.kind = self.kind.strip().lower()
        require_choice("soc.kind", self.kind, KINDS)
        self.dtypes = [_format(name) for name in self.dtypes]
        self.peak = {_format(name): figure for name, figure in self.peak.items()}
        self.nominal_peak = {_format(name): figure for name, figure in self.nominal_peak.items()}
        if self.dtypes and (unlisted := sorted(self.peak.keys() - set(self.dtypes))):
            raise InputError(f"The preset {self.name} has a peak for {unlisted[0]}. Add it to its dtypes.")


def _format(name: str) -> str:
    require_choice("format in a preset", short_name(name), FORMATS)
    return short_name(name)


def spelling(name: object) -> str:
    """The form in which preset names are compared. YAML and Hydra read 910_9391 as 9109391, so `_` is dropped."""
    return str(name).strip().lower().removeprefix("ascend").replace("_", "")
