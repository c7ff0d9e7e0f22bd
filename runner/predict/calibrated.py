"""A preset for the chip at hand, with a model that is fitted to its own measurements."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import torch

from runner.devices.base import Device
from runner.dtypes import TORCH_NAMES
from runner.errors import RunError
from runner.predict.calibration import Calibration, recorded_calls
from runner.predict.chip import SPREADS, Chip, hardware_of, nearest_fit
from runner.predict.fitting import refit
from runner.predict.kernels import Attention
from runner.predict.samples import Samples
from runner.results.presets import Figure, Fit, Preset
from runner.timing.ceiling import measure_ceiling
from runner.timing.modes import operator_timer

FORMATS = {True: ("bf16", "fp16", "tf32", "fp32", "fp8"), False: ("fp32", "bf16", "fp16")}
"""By whether the device is an accelerator. The probes use the first that works."""
MOST_COPY_BYTES = 2**29


@dataclass
class Calibrated:
    preset: Preset
    calls: int
    error: float
    """The median error on a fifth of the calls, of a fit that had not seen them."""


def calibrate(
    device: Device, known: Preset | None, name: str, rounds: int, on_round: Callable[[], object] = bool
) -> Calibrated:
    """`known` is the chip's preset, where it has one. Its published figures stay, and MFU goes on using them."""
    preset = replace(known or _reported(device), name=name, fit=None)
    wanted = [dtype for dtype in FORMATS[device.is_accelerator] if not preset.dtypes or dtype in preset.dtypes]
    rates = {dtype: _rounded(each.flops) for dtype in wanted if (each := measure_ceiling(device, dtype)) and each.flops}
    if not rates:
        raise RunError(f"{device.name} ran no matmul in {', '.join(wanted)}. `python -m runner doctor` checks it.")
    dtype, bandwidth = next(iter(rates)), preset.bandwidth.value if preset.bandwidth else _bandwidth(device)
    peak = preset.peak[dtype].value if dtype in preset.peak else rates[dtype]
    samples = Calibration(device, dtype, rates).measure(rounds, min(4.0, rounds / 4), on_round)

    measured = {"peak": {dtype: Figure(peak, "measured")}, "bandwidth": Figure(bandwidth, "measured")}
    relative = nearest_fit(replace(known or preset, fit=None, dtypes=[], **measured))  # type: ignore[arg-type]
    source = f"{len(samples.calls):,} kernels that `calibrate` timed on {device.name} with torch {torch.__version__}"
    unpublished = {key: rate for key, rate in rates.items() if key not in preset.peak}
    fit = Fit(name, device.kind, source, peak, bandwidth, rates=unpublished)
    fit.attention = _default_attention(device, dtype)
    fit.coefficients = relative.coefficients if relative else {}
    # A range that was checked against whole steps holds only for the chip that ran them.
    fit.spreads = relative.spreads if relative and known and relative.is_of(known.name) else {}
    prior = Chip(preset, hardware_of(replace(preset, fit=fit), fit), fit, source)

    unseen = samples.calls[::5]
    trial = refit(prior, Samples([each for number, each in enumerate(samples.calls) if number % 5]))
    error = median(abs(trial.busy_seconds(each.kernels) / each.seconds - 1) for each in unseen)
    # Noisy kernels, as on a busy machine, widen it.
    least = _rounded(1.5 * math.log1p(error))
    fit.spreads = {cause: max(spread, least) for cause, spread in (SPREADS | fit.spreads).items()}
    return Calibrated(replace(preset, fit=refit(prior, samples).fit), len(samples.calls), error)


def _reported(device: Device) -> Preset:
    told, source = device.properties(), f"Reported by {device.name}"
    kinds = {"cores": "multiprocessors", "cube_cores": "cube", "threads": "threads"}
    return Preset(
        device.name,
        device.kind,
        [device.name],
        memory=Figure(told["memory"], source),
        l2_cache=Figure(device.cache_bytes, source),
        soc_version=told.get("soc_version"),
        cores={kind: Figure(told[key], source) for key, kind in kinds.items() if told.get(key)},
    )


def _bandwidth(device: Device) -> float:
    source = torch.ones(min(MOST_COPY_BYTES, device.free_memory() // 8) // 4, device=device.torch_device)
    copy = partial(torch.empty_like(source).copy_, source)
    return _rounded(2 * source.nbytes / min(operator_timer(device, [copy])(5)[0]))


def _rounded(rate: float) -> float:
    return float(f"{rate:.4g}")


def _default_attention(device: Device, dtype: str) -> list[str]:
    query = torch.ones(2, 8, 256, 64, device=device.torch_device, dtype=getattr(torch, TORCH_NAMES[dtype]))
    chosen = []
    for mask in (None, torch.ones(256, 256, device=device.torch_device, dtype=torch.bool)):
        with recorded_calls(keep=False) as calls:
            torch.nn.functional.scaled_dot_product_attention(query, query, query, mask)
        fused = (kernel.kernel for call in calls for kernel in call.kernels if isinstance(kernel, Attention))
        chosen.append(next(fused, "default"))
    return chosen
