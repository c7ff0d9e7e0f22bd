"""The ceiling: the rate of a large matrix product on this device."""

import json
import logging
import math
from functools import partial

import torch

from runner.devices.base import Device
from runner.devices.precision import precision_restored, set_matmul_precision
from runner.errors import LIKELY_CAUSES, RunError
from runner.pipeline import Facts, Run
from runner.results.store import write_json
from runner.timing.timers import Step, operator_timer

log = logging.getLogger(__name__)

SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)
LONG_ENOUGH_SECONDS = 0.005
BURST_SAMPLES = 4
MOST_TIMES_THE_CEILING = 2
OPERANDS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
}


class Ceilings:
    """Measures each once, and shares it with the other points of a sweep."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._known: dict[str, Facts | None] = {}

    def get(self, dtype: str) -> Facts | None:
        if dtype not in self._known:
            with self._run.alone_on_device():
                self._known[dtype] = self._load_or_measure(dtype)
            self._run.device.empty_cache()
        return self._known[dtype]

    def require_plausible(self, by_dtype: dict[str, int], seconds: float, ceiling: float) -> None:
        """Call it alone on the device. The ceiling is measured again first, since a busy host lowers it."""
        flops = sum(by_dtype.values())
        if flops / seconds <= MOST_TIMES_THE_CEILING * ceiling:
            return
        least_seconds = sum(share / _highest_rate(self._run.device, dtype) for dtype, share in by_dtype.items())
        if least_seconds > MOST_TIMES_THE_CEILING * seconds:
            raise RunError(
                f"{flops:,} FLOPs in {seconds:.3g} s is {least_seconds / seconds:.1f} times the rate of a large matmul "
                f"on this device. {LIKELY_CAUSES}"
            )

    def _load_or_measure(self, dtype: str) -> Facts | None:
        device, sweep = self._run.device, self._run.sweep_folder
        if sweep is None:
            return measure_ceiling(device, dtype)
        threads = "" if device.is_accelerator else f"-{torch.get_num_threads()}"
        shared = sweep / "ceilings" / f"{device.identity}{threads}-{dtype}.json"
        # On a cluster, the CPUs of two hosts have one identity.
        stored: dict[str, Facts | None] = json.loads(shared.read_text()) if shared.exists() else {}
        if device.name not in stored:
            stored[device.name] = measure_ceiling(device, dtype)
            shared.parent.mkdir(parents=True, exist_ok=True)
            write_json(shared, stored)
        return stored[device.name]


def _highest_rate(device: Device, dtype: str) -> float:
    """Infinite for a format that cannot be measured."""
    if (ceiling := measure_ceiling(device, dtype)) is None:
        return math.inf
    if device.is_accelerator:
        return float(ceiling["flops"])
    # Threads that wait for a busy core slow a large matmul far more than a small step. And where a CPU emulates a
    # short format, other kernels widen it and outrun its matmul.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        alone = [measure_ceiling(device, name) for name in {dtype, "fp32"}]
    finally:
        torch.set_num_threads(threads)
    return float(max(ceiling["flops"], *(threads * each["flops"] for each in alone if each)))


def measure_ceiling(device: Device, dtype: str) -> Facts | None:
    """The best of a burst, or None where the device has no product in that format.

    A sustained rate would be no ceiling: products alone hit the power cap sooner than a model's do.
    """
    if dtype not in OPERANDS:
        return None
    try:
        with precision_restored():
            set_matmul_precision("high" if dtype == "tf32" else "highest")
            # A CPU may emulate the format a thousand times slower than a GPU runs it, so the size grows to suit.
            for size in SIZES:
                seconds, product = _fastest_layout(device, OPERANDS[dtype], size)
                if seconds >= LONG_ENOUGH_SECONDS:
                    break
            seconds = min(seconds, *operator_timer(device, [product])(BURST_SAMPLES)[0])
    except RuntimeError:
        log.debug("No ceiling for %s", dtype, exc_info=True)
        return None
    return {"flops": 2 * size**3 / seconds, "dtype": dtype, "size": size}


def _fastest_layout(device: Device, dtype: torch.dtype, size: int) -> tuple[float, Step]:
    # Random values: zeros draw less power, so the chip would clock higher than it does on real work.
    generator = torch.Generator(device.torch_device).manual_seed(0)
    left, right = (torch.randn(size, size, device=device.torch_device, generator=generator).to(dtype) for _ in "ab")
    products: list[Step]
    if dtype.itemsize == 1:
        scale = torch.ones((), device=device.torch_device)
        products = [partial(torch._scaled_mm, left, right.t(), scale, scale, out_dtype=torch.bfloat16)]
    else:
        products = [partial(torch.mm, left, right.t()), partial(torch.mm, left, right)]
    best = [min(samples) for samples in operator_timer(device, products)(2)]
    return min(best), products[best.index(min(best))]
