"""Measures the chip at hand: the host's cost of a call, single kernels, and the rate that the chip can sustain."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch

from runner.devices.base import Device
from runner.devices.precision import precision_restored, set_matmul_precision
from runner.dtypes import TORCH_NAMES, DType
from runner.flops.operators import describe, plain_tensors
from runner.predict.kernels import Kernel
from runner.predict.operators import kernels_of
from runner.predict.probes import Probe, Probes
from runner.predict.samples import HostSample, Sample, Samples
from runner.timing.modes import KernelTimers, Step, keep_busy, operator_timer
from runner.torch_private import MissingNameError, dispatch
from runner.undo import UndoLog
from runner.workloads.hf.recipe import HfRecipe
from runner.workloads.hf.settings import HfModel
from runner.workloads.recipe import BuildOptions

log = logging.getLogger(__name__)

LONGEST_CALL_SECONDS = {True: 1.5e-3, False: 2e-2}
"""By whether the device is an accelerator."""
MOST_ELEMENTS = {True: 2**27, False: 2**21}
MOST_HELD_BYTES = {True: 2**34, False: 2**27}
REPEATS, HOST_REPEATS = 3, 41
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2}
HOST_STEPS = (("llama", "train"), ("llama", "forward"), ("bert", "train"), ("bert", "forward"))
COPIES_FOR_EACH_MATMUL = (0, 2, 6)


@dataclass
class Call:
    name: str
    kernels: list[Kernel]
    again: Step
    held_bytes: int


@contextmanager
def recorded_calls(*, keep: bool = True) -> Iterator[list[Call]]:
    """With `keep`, each call holds on to its arguments, so that it can be made again."""
    calls: list[Call] = []

    class Recorder(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            out, name = op(*args, **(kwargs := kwargs or {})), describe(op).name.partition("::")[2]
            again = partial(op, *args, **kwargs) if keep else bool
            held = sum(each.nbytes for each in plain_tensors((out,)))
            calls.append(Call(name, kernels_of(op, args, kwargs, out), again, held))
            return out

    with Recorder():
        yield calls


@dataclass
class Calibration:
    device: Device
    dtype: str
    rates: dict[str, float]
    """FLOP/s of a large matmul, by format. They set how large the probes are."""

    def measure(self, rounds: int, loop_seconds: float, on_round: Callable[[], object] = bool) -> Samples:
        # The host comes first: once a profiler has been on, each launch is slower.
        with self.small_steps() as steps:
            samples = self.time_host(steps)
        samples.calls = self.calls(rounds, on_round)
        samples.loops += self.loops(loop_seconds) if self.device.is_accelerator else []
        return samples

    @contextmanager
    def small_steps(self) -> Iterator[list[tuple[Step, list[Call]]]]:
        options = BuildOptions(DType(self.dtype, TORCH_NAMES[self.dtype], self.dtype))
        steps: list[tuple[Step, list[Call]]] = []
        with UndoLog() as undo, ExitStack() as instances:
            for model_type, kind in HOST_STEPS:
                config = SMALL | {"vocab_size": 128} | ({"num_key_value_heads": 2} if model_type == "llama" else {})
                settings = HfModel(step=kind, model_type=model_type, config=config, seq=8)
                instance = HfRecipe(settings, options).build(self.device.torch_device, undo)
                instances.callback(instance.release)
                instance.step()
                with recorded_calls(keep=False) as calls:
                    instance.step()
                steps.append((instance.step, calls))
            yield steps

    def time_host(self, steps: list[tuple[Step, list[Call]]]) -> Samples:
        samples = Samples()
        for step, calls in steps:
            seconds = median(operator_timer(self.device, [step])(HOST_REPEATS)[0])
            counted = Counter((call.name, bool(call.kernels)) for call in calls)
            samples.host.append(HostSample(counted, seconds, any("backward" in call.name for call in calls)))
            # A CPU runs the Python code between its kernels, where an accelerator has it beside them.
            samples.loops += [] if self.device.is_accelerator else [Sample(_kernels_in(calls), seconds)]
        return samples

    def calls(self, rounds: int, on_round: Callable[[], object] = bool, *, timed: bool = True) -> list[Sample]:
        """Each operator is timed by itself, on a cold cache. Untimed, the libraries only choose kernels."""
        device, samples = self.device, []
        most_elements = min(MOST_ELEMENTS[device.is_accelerator], device.free_memory() // 96)
        flops = {name: rate * LONGEST_CALL_SECONDS[device.is_accelerator] for name, rate in self.rates.items()}
        others = {name: most for name, most in flops.items() if name not in (self.dtype, "tf32")}
        dtype = getattr(torch, TORCH_NAMES[self.dtype])
        probes = Probes(device.torch_device, dtype, flops[self.dtype], most_elements, others)
        timers = KernelTimers(device)

        def every_probe() -> Iterator[Probe]:
            for number in range(rounds):
                yield from probes.round(number)
                on_round()

        most_bytes = min(device.free_memory() // 4, MOST_HELD_BYTES[device.is_accelerator])
        for calls in _in_batches(map(_calls_of, every_probe()), most_bytes):
            with torch.no_grad(), precision_restored():
                set_matmul_precision("highest")
                series = timers([call.again for call in calls])(REPEATS) if timed else []
            for call, times in zip(calls, series, strict=timed):
                samples += [Sample(Counter(call.kernels), median(times))] * (min(times) > 0)
        return samples

    def loops(self, seconds: float) -> list[Sample]:
        """Large matmuls with more and more copies between them, which leave the chip more of its power budget."""
        side = 2 ** round(math.log2(self.rates[self.dtype] * LONGEST_CALL_SECONDS[True] / 2) / 3)
        dtype = getattr(torch, TORCH_NAMES[self.dtype])
        left, right, out = (torch.randn(side, side, device=self.device.torch_device, dtype=dtype) for _ in "abc")

        def mix(copies: int) -> None:
            torch.mm(left, right.t(), out=out)
            for _ in range(copies):
                torch.add(left, right, out=out)

        samples = []
        for copies in COPIES_FOR_EACH_MATMUL:
            with recorded_calls(keep=False) as calls:
                mix(copies)
            step = partial(mix, copies)

            def in_step(step: Step = step) -> None:
                for _ in range(4):
                    step()
                self.device.synchronize()

            keep_busy(self.device, in_step, seconds / 2)
            started = perf_counter()
            count = 4 * keep_busy(self.device, in_step, seconds / 2)
            samples.append(Sample(_kernels_in(calls), (perf_counter() - started) / count))
        return samples


def _kernels_in(calls: list[Call]) -> Counter[Kernel]:
    return Counter(kernel for call in calls for kernel in call.kernels)


def _calls_of(probe: Probe) -> list[Call]:
    """One call for each distinct piece of work. None where the device lacks an operator or a format."""
    try:
        with recorded_calls() as calls, precision_restored():
            set_matmul_precision("highest")
            probe()
    except (RuntimeError, MissingNameError):
        log.debug("A probe does not run on this device", exc_info=True)
        return []
    return list({tuple(call.kernels): call for call in calls if call.kernels and "rand" not in call.name}.values())


def _in_batches(groups: Iterator[list[Call]], most_bytes: int) -> Iterator[list[Call]]:
    """Starting a profiler takes longer than most calls do, and memory limits how many can share one."""
    batch: list[Call] = []
    for group in groups:
        batch += group
        if sum(call.held_bytes for call in batch) > most_bytes:
            yield batch
            batch.clear()
    if batch:
        yield batch
