"""The model of a chip: the seconds that a kernel, a collective or the host's call takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from runner.errors import InputError
from runner.predict import costs, host, links
from runner.predict.costs import Array, Coefficients, Hardware
from runner.predict.kernels import Attention, Collective, HostMode, Kernel, Matmul, MemoryBound
from runner.results.presets import Fit, Preset

FITS = Path(__file__).with_name("fits")
STEP_SHAPES = {
    "power knee": 0.6,  # The load above which the clock falls.
    "power slope": 1e-3,  # How much longer arithmetic then takes, for each unit of load.
    "power of traffic": 0.3,  # The load of the full bandwidth. That of the matrix units at their peak is 1.
    "gap": 2e-6,  # Seconds between two kernels.
    "power drag": 0.3,  # The share of the clock's fall that slows memory traffic too.
}
SPREADS = {"eager": 0.15, "compiled": 0.18, "host": 0.25, "links": 0.2}
"""Half the width of the range, as a logarithm, where the fit gives none."""
BORROWED_SPREAD = 0.15
GUESSED_BANDWIDTH_SPREAD = 0.4
UNMEASURED_SPREAD = 0.8
FEW_ROWS = 4
USUAL_CORES, USUAL_CACHE_BYTES = 32, 2**25


@dataclass(frozen=True)
class Chip:
    preset: Preset
    hardware: Hardware
    fit: Fit
    basis: str
    """A sentence for the user: which measurements the model rests on."""
    borrowed_from: str | None = None
    """The chip that was measured, if not this one."""
    slowdown: float = 1.0
    """The clock of a short burst over the one that it holds now."""
    in_training: bool = False
    """Whether the host also keeps autograd's records."""
    stack: str = ""
    """`fused` or `decoder`, where our own kernels stand in for some of those that were traced."""
    _parts: dict[Kernel, Array] = field(default_factory=dict, compare=False, repr=False)

    def seconds(self, kernel: Kernel) -> float:
        """The device's time, with the gap to the next kernel."""
        return float(self._seconds(self._parts_of([kernel]), self.slowdown)[0])

    def total_seconds(self, kernels: Mapping[Kernel, float]) -> float:
        return float(self._seconds(self._parts_of(list(kernels)), self.slowdown) @ list(kernels.values()))

    def running(self, stack: str, *, in_training: bool) -> "Chip":
        return replace(self, stack=stack, in_training=in_training, _parts=self._parts if stack == self.stack else {})

    def busy_seconds(self, kernels: Mapping[Kernel, float]) -> float:
        """As a profiler sums them, without the gaps."""
        return self.total_seconds(kernels) - self._gap * sum(kernels.values())

    def sustained(self, kernels: Mapping[Kernel, float], idle_seconds: float = 0.0) -> "Chip":
        """The chip at the clock that it holds while it repeats a step with these counts of kernels."""
        if not kernels:
            return self
        hardware, counts = self.hardware, np.array(list(kernels.values()))
        seconds = counts @ self._seconds(self._parts_of(list(kernels)), 1.0) + idle_seconds
        at_peak = counts @ [_at_peak(each, hardware) for each in kernels]
        traffic = counts @ [each.bytes for each in kernels] / hardware.bandwidth
        load = (at_peak + self._shape("power of traffic") * traffic) / seconds
        # A smooth knee, since the load swings within a step.
        excess = float(np.logaddexp(0, 20 * (load - self._shape("power knee")))) / 20
        return replace(self, slowdown=1 + self._shape("power slope") * excess)

    def collective_seconds(self, collective: Collective) -> float:
        """With nothing else on the links but the same collective of the other groups."""
        return links.collective_seconds(collective, self.preset, self.fit.coefficients)

    def host_seconds(self, operator: str, mode: HostMode = "eager", *, launches: bool = True) -> float:
        """The host's time for one call of an aten operator, such as `mm`. A view launches nothing.

        Some names are no operators. `region` is the entry to a compiled graph or the replay of a captured one, and
        `synchronize` the wait for a value once the device has it. `triton` is a launch from Python, `custom_op` the
        dispatch of an operator written in Python, and `fsdp` one unit's hooks in one pass.
        """
        autograd = (
            self.fit.coefficients.get("host autograd", host.AUTOGRAD) if self.in_training and mode == "eager" else 1
        )
        ours = self.fit.coefficients.get(f"{self.stack}: host", 1) if mode == "compiled" else 1
        return autograd * ours * host.host_seconds(operator, mode, launches, self.fit.coefficients)

    @property
    def start_seconds(self) -> float:
        """The host's time before a step's first kernel."""
        return self.fit.coefficients.get("host", 1) * host.START_OF_TRAINING * self.in_training

    def interval(
        self, seconds: float, *, compiled: bool = False, host_share: float = 0.0, link_share: float = 0.0
    ) -> tuple[float, float]:
        """Meant to hold a step's true time nine times in ten. The shares are its waits for the host and links."""
        spreads = SPREADS | self.fit.spreads
        # A step that waits for the host at all is bound by it for longer than it waits.
        parts = [spreads["compiled" if compiled else "eager"], spreads["host"] * math.sqrt(max(0, host_share))]
        parts += [spreads["links"] * math.sqrt(max(0, link_share)), BORROWED_SPREAD * bool(self.borrowed_from)]
        is_guessed = not (self.preset.bandwidth or self.preset.fit)
        factor = math.exp(math.hypot(*parts, GUESSED_BANDWIDTH_SPREAD * is_guessed))
        return seconds / factor, seconds * factor

    @property
    def _gap(self) -> float:
        return self._shape("gap") * self.fit.coefficients.get(f"{self.stack}: gap", 1)

    def _shape(self, name: str) -> float:
        return self.fit.coefficients.get(name, STEP_SHAPES[name])

    def _seconds(self, parts: Array, slowdown: float) -> Array:
        scales = (1, slowdown, 1 + self._shape("power drag") * (slowdown - 1))
        return costs.joined(parts * scales, self.fit.coefficients) + self._gap

    def _parts_of(self, kernels: Sequence[Kernel]) -> Array:
        if new := [kernel for kernel in kernels if kernel not in self._parts]:
            coefficients = self.fit.coefficients
            terms = [costs.terms_of(self.as_run(kernel), self.hardware) for kernel in new]
            for kernel, each in zip(new, terms, strict=True):
                for traits, more in zip(each.traits, _stack_traits(kernel, self.stack), strict=True):
                    traits += more
            factors = [[_factor(traits, coefficients) for traits in each.traits] for each in terms]
            parts = costs.plain_parts(terms, self.hardware, coefficients) * factors
            # Factors that no measurement had together must not add up to more than the peak.
            parts[:, 1] = np.maximum(parts[:, 1], [_at_peak(kernel, self.hardware) for kernel in new])
            self._parts.update(zip(new, parts, strict=True))
        return np.array([self._parts[kernel] for kernel in kernels])

    def as_run(self, kernel: Kernel) -> Kernel:
        if isinstance(kernel, Attention) and kernel.kernel == "default":
            return replace(kernel, kernel=self.fit.attention[kernel.masked])
        return kernel


def _stack_traits(kernel: Kernel, stack: str) -> tuple[list[str], list[str], list[str]]:
    """The trace shows only part of what the graph rewrites and the decoder do. The rest is fitted to whole steps."""
    if isinstance(kernel, MemoryBound):
        return [f"{stack}: floor"], [], [f"{stack}: traffic"] * (kernel.kind == "fused")
    streaming = [f"{stack}: streaming"]
    if isinstance(kernel, Matmul) and kernel.weight_dtype:
        # For more rows, the decoder converts the integers for a matmul, which takes longer than reading them.
        streaming.append(f"{stack}: {kernel.weight_dtype} weights, {'few' if kernel.m <= FEW_ROWS else 'many'} rows")
    elif isinstance(kernel, Matmul) and kernel.dtype == "int8":
        streaming.append(f"{stack}: int8 activations")
    return [f"{stack}: floor"], [], streaming


def _factor(traits: list[str], coefficients: Coefficients) -> float:
    return math.prod(coefficients.get(trait, 1) for trait in traits)


def _at_peak(kernel: Kernel, hardware: Hardware) -> float:
    if isinstance(kernel, MemoryBound):
        return 0
    # Attention in fp32 runs on the matrix units too.
    return kernel.flops / hardware.peak(
        "tf32"
        if isinstance(kernel, Attention) and kernel.dtype == "fp32" and "tf32" in hardware.peaks
        else kernel.dtype
    )


@cache
def shipped_fits() -> list[Fit]:
    return [msgspec.json.decode(path.read_bytes(), type=Fit) for path in sorted(FITS.glob("*.json"))]


def nearest_fit(preset: Preset) -> Fit | None:
    """Its own, or else that of the chip of its kind whose peak and bandwidth are the most like its own."""

    def distance(fit: Fit) -> tuple[bool, float]:
        bandwidth = preset.bandwidth.value if preset.bandwidth else fit.bandwidth
        apart = math.hypot(math.log(_matrix_peak(preset) / fit.peak), math.log(bandwidth / fit.bandwidth) / 2)
        return not fit.is_of(preset.name), apart

    return preset.fit or min((fit for fit in shipped_fits() if fit.kind == preset.kind), key=distance, default=None)


def _matrix_peak(preset: Preset) -> float:
    return (preset.peak.get("bf16") or preset.peak.get("fp16") or next(iter(preset.peak.values()))).value


def hardware_of(preset: Preset, fit: Fit) -> Hardware:
    """A chip whose bandwidth nobody has published gets as many bytes for each FLOP as the fitted one."""
    cores = preset.cores.get("multiprocessors") or preset.cores.get("cube") or next(iter(preset.cores.values()), None)
    peaks = {dtype: figure.value for dtype, figure in preset.peak.items()}
    guessed = fit.bandwidth * (1 if preset.fit else _matrix_peak(preset) / fit.peak)
    return Hardware(
        preset.name,
        fit.rates | peaks,
        preset.bandwidth.value if preset.bandwidth else guessed,
        cores.value if cores else USUAL_CORES,
        preset.l2_cache.value if preset.l2_cache else USUAL_CACHE_BYTES,
    )


def chip_model(preset: Preset) -> Chip:
    if not (preset.peak or preset.fit):
        raise InputError(
            f"The preset {preset.name} has no peak, so its time cannot be predicted. "
            "Choose the exact part with soc=, or run `python -m runner calibrate` on the chip."
        )
    if not (fit := nearest_fit(preset)):
        advice = f"No chip like {preset.name} was measured. Run `python -m runner calibrate` on it."
        if not preset.bandwidth:
            raise InputError(advice)
        fit = Fit(preset.name, preset.kind, "nothing", _matrix_peak(preset), preset.bandwidth.value)
        fit.spreads = dict.fromkeys(SPREADS, UNMEASURED_SPREAD)
        return Chip(preset, hardware_of(preset, fit), fit, f"This is based only on the preset's figures. {advice}")
    if preset.fit or fit.is_of(preset.name):
        return Chip(preset, hardware_of(preset, fit), fit, f"Fitted to {fit.source}.")
    basis = f"{preset.name} was not measured. It borrows the model of the {fit.chip}, with a wider range."
    basis += "" if preset.bandwidth else " Its bandwidth is unknown, and is guessed from its peak."
    return Chip(preset, hardware_of(preset, fit), fit, basis, fit.chip)
