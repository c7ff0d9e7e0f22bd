"""An instance as it is timed: every call finds the same inputs, and its values are finite."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from runner.accuracy.finite import require_finite
from runner.devices.base import Device
from runner.results.records import Timing
from runner.tensors import bytes_of, is_unread, tensors_in
from runner.timing.gauge import read_gauges
from runner.timing.memory import peak_memory
from runner.timing.sampling import Agree, Sampler
from runner.timing.telemetry import Monitor
from runner.timing.timer import Timer
from runner.workloads.instance import Instance
from runner.workloads.saved_inputs import SavedInputs

# Larger copies of the inputs go to the host, so that they take no room that the step needs.
MOST_SHARE_OF_FREE_MEMORY = 0.2
ALWAYS_FITS_BYTES = 2**26


class Timed:
    def __init__(self, instance: Instance, device: Device, peer: Instance | None = None) -> None:
        """Makes the first call, which shows what the step writes to.

        `peer` is another build with the same inputs, against which the caller checks this one's values.
        """
        self.instance, self._device, self._checks_values = instance, device, peer is None
        given = instance.inputs()
        size = bytes_of(given)
        on_host = size > ALWAYS_FITS_BYTES and size > MOST_SHARE_OF_FREE_MEMORY * device.free_memory()
        self.inputs = SavedInputs(given, peer.inputs() if peer else None, on_host=on_host)
        self._checked_step("")
        self.inputs.keep_written()
        self.inputs.restore()

    def step(self) -> None:
        self.inputs.restore()
        self.instance.step()

    def last_step(self, allocated_before: int | None) -> int | None:
        """Check the values once more. Given what the device held before the build, gives the step's peak memory."""
        instance, device = self.instance, self._device
        self.inputs.restore()
        if allocated_before is None:
            if self._checks_values:
                self._checked_step(" after timing")
            return None
        copies = bytes_of(copy for copy in self.inputs.copies() if copy.device.type == device.kind)
        if not instance.runs_own_backward:
            instance.drop_gradients()  # The CPU's profiler warns of each older tensor that is freed under it.
        others = allocated_before + copies - instance.preallocated_bytes
        return peak_memory(device, lambda: self._checked_step(" after timing"), instance, others)

    def energy(self, monitor: Monitor, agree: Agree) -> float | None:
        joules = monitor.energy(self.step, agree)
        return joules - (monitor.energy(self.inputs.restore, agree) or 0) if joules and self.inputs else joules

    def _checked_step(self, when: str) -> None:
        instance = self.instance
        if not self._checks_values:
            instance.step()
            return

        def check_outputs(outputs: Any) -> None:
            found = tensors_in(outputs) or tensors_in(getattr(outputs, "__dict__", None))
            # A function that returns nothing has written to its inputs.
            found = found or ([] if instance.needs_gradients else self.inputs.written())
            require_finite({f"output {at}": tensor for at, tensor in enumerate(found) if not is_unread(tensor)}, when)

        instance.step(check_outputs)
        named = instance.module.named_parameters() if isinstance(instance.module, torch.nn.Module) else ()
        names = {id(weight): f"the weight {name}" for name, weight in named}
        for leaf in instance.leaves if instance.needs_gradients else ():
            name = names.get(id(leaf), "an input")
            if instance.kind == "train":
                require_finite({name: leaf}, when)
            elif leaf.grad is not None:
                require_finite({f"the gradient of {name}": leaf.grad}, when)


def time_in_turn(timer: Timer, every: Sequence[Timed], sampler: Sampler) -> list[Timing]:
    instances = [timed.instance for timed in every]
    for instance in instances if timer.mode == "graph" else ():
        for group in instance.optimizer.param_groups if instance.adds_optimizer else ():
            group["capturable"] = True
    restores = [timed.inputs.restore for timed in every] if any(timed.inputs for timed in every) else []
    timings = timer.time(*(instance.step for instance in instances), sampler=sampler, restores=restores, calls_made=1)
    gauge = None if timer.device.is_accelerator else read_gauges()
    return [replace(timing, gauge=gauge) for timing in timings]
