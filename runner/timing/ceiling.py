"""The ceiling: the rate of a large matmul on this device."""

import json
import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import torch

from runner.devices.base import Device
from runner.devices.precision import precision_restored, set_matmul_precision
from runner.dtypes import TORCH_NAMES
from runner.errors import LIKELY_CAUSES, RunError
from runner.results.records import Ceiling
from runner.results.store import write_json
from runner.timing.modes import Step, operator_timer
from runner.torch_private import optional, tensors

log = logging.getLogger(__name__)

SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)
LONG_ENOUGH_SECONDS = 0.005
TIMES_THE_WAIT = 8
BURST_SAMPLES = 4
MOST_TIMES_THE_CEILING = 2
OPERANDS = TORCH_NAMES | {"tf32": "float32", "fp8": "float8_e4m3fn"}


@dataclass
class Ceilings:
    """Measures each once. Processes that name the same folder share them."""

    device: Device
    folder: Path | None = None
    alone: Callable[[], AbstractContextManager[object]] = nullcontext
    _known: dict[str, Ceiling | None] = field(default_factory=dict)

    def get(self, dtype: str) -> Ceiling | None:
        if dtype not in self._known:
            with self.alone():
                self._known[dtype] = self._load_or_measure(dtype)
            self.device.empty_cache()
        return self._known[dtype]

    def _load_or_measure(self, dtype: str) -> Ceiling | None:
        device = self.device
        if self.folder is None:
            return measure_ceiling(device, dtype)
        threads = "" if device.is_accelerator else f"-{torch.get_num_threads()}"
        shared = self.folder / "ceilings" / f"{device.identity}{threads}-{dtype}.json"
        # On a cluster, the CPUs of two hosts have one identity.
        stored = json.loads(shared.read_text()) if shared.exists() else {}
        if device.name not in stored:
            stored[device.name] = (ceiling := measure_ceiling(device, dtype)) and asdict(ceiling)
            shared.parent.mkdir(parents=True, exist_ok=True)
            write_json(shared, stored)
        return Ceiling(**stored[device.name]) if stored[device.name] else None


def require_plausible(device: Device, by_dtype: dict[str, int], seconds: float, ceiling: Ceiling) -> None:
    """Call it alone on the device. The ceiling is measured again first, since a busy host lowers it."""
    flops = sum(by_dtype.values())
    if flops / seconds <= MOST_TIMES_THE_CEILING * (ceiling.flops or math.inf):
        return
    least_seconds = sum(share / _highest_rate(device, dtype) for dtype, share in by_dtype.items())
    if least_seconds > MOST_TIMES_THE_CEILING * seconds:
        raise RunError(
            f"{flops:,} FLOPs in {seconds:.3g} s is {least_seconds / seconds:.1f} times the rate of a large matmul "
            f"on this device. {LIKELY_CAUSES}"
        )


def _highest_rate(device: Device, dtype: str) -> float:
    """Infinite for a format that cannot be measured."""
    rate = (measure_ceiling(device, dtype) or Ceiling()).flops or math.inf
    if device.is_accelerator or rate == math.inf:
        return rate
    # Threads that wait for a busy core slow a large matmul far more than a small step. And where a CPU emulates a
    # short format, other kernels widen it and outrun its matmul.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        alone = [measure_ceiling(device, name) for name in {dtype, "fp32"}]
    finally:
        torch.set_num_threads(threads)
    return max([rate, *(threads * each.flops for each in alone if each and each.flops)])


def measure_ceiling(device: Device, dtype: str) -> Ceiling | None:
    """The best of a burst, or None where the device has no matmul in that format.

    A sustained rate would be no ceiling: matmuls alone hit the power cap sooner than a model's do.
    """
    if dtype not in OPERANDS:
        return None
    try:
        with optional(f"the {dtype} ceiling"), precision_restored():
            set_matmul_precision("high" if dtype == "tf32" else "highest")
            # A CPU may emulate the format a thousand times slower than a GPU runs it, so the size grows to suit.
            wait = 0.0
            for size in SIZES:
                seconds, matmul = _fastest_layout(device, getattr(torch, OPERANDS[dtype]), size)
                # On an accelerator the smallest is only a wait, which other processes can stretch to milliseconds.
                wait = seconds if size == SIZES[0] and device.is_accelerator else wait
                if seconds >= max(LONG_ENOUGH_SECONDS, TIMES_THE_WAIT * wait):
                    break
            seconds = min(seconds, *operator_timer(device, [matmul])(BURST_SAMPLES)[0])
            return Ceiling(2 * size**3 / seconds, dtype, size)
    except RuntimeError:
        log.debug("No ceiling for %s", dtype, exc_info=True)
    return None


def _fastest_layout(device: Device, dtype: torch.dtype, size: int) -> tuple[float, Step]:
    # Random values: zeros draw less power, so the chip would clock higher than it does on real work.
    generator = torch.Generator(device.torch_device).manual_seed(0)
    left, right = (torch.randn(size, size, device=device.torch_device, generator=generator).to(dtype) for _ in "ab")
    matmuls: list[Step]
    if dtype.itemsize == 1:
        scale = torch.ones((), device=device.torch_device)
        matmuls = [partial(tensors.scaled_mm, left, right.t(), scale, scale, out_dtype=torch.bfloat16)]
    else:
        matmuls = [partial(torch.mm, left, right.t()), partial(torch.mm, left, right)]
    best = [min(samples) for samples in operator_timer(device, matmuls)(2)]
    return min(best), matmuls[best.index(min(best))]
