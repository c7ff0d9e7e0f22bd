"""Presets: sourced figures about a chip, whether or not it is here. The key `soc=` chooses one."""

import math
from dataclasses import dataclass, field

from runner.dtypes import short_name
from runner.errors import InputError, require_choice

KINDS = ("cpu", "cuda", "npu")
FORMATS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp6", "fp4", "int32", "int16", "int8", "int4")
SCOPES = ("package", "host", "pod", "network")
TOPOLOGIES = ("switch", "mesh")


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
class Link:
    """How a chip reaches the others of one scope. The figures are the wire's, which no collective quite reaches."""

    name: str
    """Such as HCCS or NVLink."""
    bandwidth: Figure
    """Bytes a second in one direction: what one chip can send to all the others together, while it receives as much."""
    chips: Figure | None = None
    """How many devices it joins, as torch counts them. The network has no such limit."""
    latency: Figure | None = None
    """Seconds for one hop."""
    topology: str = "switch"
    """Through a `switch`, one peer can take the whole bandwidth. In a `mesh`, each gets bandwidth / (chips - 1)."""

    def __post_init__(self) -> None:
        require_choice("topology of a link", self.topology, TOPOLOGIES)
        if self.chips and (self.chips.value < 2 or self.chips.value % 1):
            raise InputError(
                f"The link {self.name} must join a whole number of chips from 2, not {self.chips.value:g}."
            )


@dataclass
class Fit:
    """The coefficients of a chip's model, which predictions use. `python -m runner calibrate` writes them."""

    chip: str
    kind: str
    source: str
    """What was measured."""
    peak: float
    """FLOP/s of the measured chip. With its bandwidth, it tells how alike another chip is."""
    bandwidth: float
    also: list[str] = field(default_factory=list)
    """Other chips of the family whose measurements are in it."""
    rates: dict[str, float] = field(default_factory=dict)
    """Measured FLOP/s by format, for a chip with no published peak. MFU never uses them."""
    attention: list[str] = field(default_factory=lambda: ["default", "default"])
    """The kernel that torch's attention picks without a mask, and with one."""
    spreads: dict[str, float] = field(default_factory=dict)
    """Half the width of a prediction's range, as a logarithm, by the cause of the doubt."""
    coefficients: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        figures = {"peak": self.peak, "bandwidth": self.bandwidth} | self.rates | self.spreads | self.coefficients
        for name, value in figures.items():
            if not 0 < value < math.inf:
                raise InputError(f"In the fit of {self.chip}, '{name}' must be above 0, not {value}. Calibrate again.")
        if len(self.attention) != 2:
            raise InputError(f"The fit of {self.chip} must name two attention kernels. Calibrate again.")

    def is_of(self, name: str) -> bool:
        return spelling(name) in map(spelling, (self.chip, *self.also))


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
    reported_memory: Figure | None = None
    """Bytes, as the runtime reports them, where that is not the published figure."""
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
    framework_peaks: dict[str, Figure] = field(default_factory=dict)
    """The FLOP/s by which a training framework divides its own MFU on this chip, whatever the dtype."""
    links: dict[str, Link] = field(default_factory=dict)
    """By scope, the smallest first: package, host, pod, network. `links["host"].chips` is the chips of a host."""
    fit: Fit | None = None
    """Without it, a prediction takes the fit that we ship for this chip or for its nearest relative."""

    def __post_init__(self) -> None:
        self.kind = self.kind.strip().lower()
        require_choice("soc.kind", self.kind, KINDS)
        self.dtypes = [_format(name) for name in self.dtypes]
        self.peak = {_format(name): figure for name, figure in self.peak.items()}
        self.nominal_peak = {_format(name): figure for name, figure in self.nominal_peak.items()}
        if self.dtypes and (unlisted := sorted(self.peak.keys() - set(self.dtypes))):
            raise InputError(f"The preset {self.name} has a peak for {unlisted[0]}. Add it to its dtypes.")
        for scope, link in self.links.items():
            require_choice("scope of a link", scope, SCOPES)
            if not link.chips and (scope != "network" or link.topology == "mesh"):
                raise InputError(f"The {scope} link of the preset {self.name} needs chips: how many it joins.")
        self.links = {scope: self.links[scope] for scope in SCOPES if scope in self.links}

    @property
    def room(self) -> int | None:
        """The bytes of memory that a job has."""
        figure = self.reported_memory or self.memory
        return round(figure.value) if figure else None


def _format(name: str) -> str:
    require_choice("format in a preset", short_name(name), FORMATS)
    return short_name(name)


def spelling(name: object) -> str:
    """The form in which preset names are compared. YAML and Hydra read 910_9391 as 9109391, so `_` is dropped."""
    return str(name).strip().lower().removeprefix("ascend").replace("_", "")
