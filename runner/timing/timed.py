"""An instance as it is timed: every call finds the same inputs, and its values are finite."""

from typing import Any, Self

import torch

from runner.accuracy.finite import require_finite
from runner.devices.base import Device
from runner.tensors import bytes_of, tensors_in
from runner.timing.timers import Step
from runner.workloads.instance import Instance
from runner.workloads.saved_inputs import SavedInputs

# Larger copies of the inputs go to the host, so that they take no room that the step needs.
MOST_SHARE_OF_FREE_MEMORY = 0.2
ALWAYS_FITS_BYTES = 2**26


class Timed:
    def __init__(self, instance: Instance, device: Device) -> None:
        self.instance, self._device = instance, device
        given = instance.inputs()
        size = bytes_of(given)
        on_host = size > ALWAYS_FITS_BYTES and size > MOST_SHARE_OF_FREE_MEMORY * device.free_memory()
        self.inputs = SavedInputs(given, on_host=on_host)
        """After the first step, only those that the step writes to."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.inputs = SavedInputs([])

    @property
    def spare_bytes(self) -> int:
        """What our copies take on the device."""
        return bytes_of(copy for copy in self.inputs.copies() if copy.device.type == self._device.kind)

    def first_step(self, *, is_verified: bool) -> None:
        """A verified instance has run already, and its values were checked then."""
        if is_verified:
            self.inputs.keep_written()
            self.step()
        else:
            self._checked_step("")
            self.inputs.keep_written()
        # The baseline may share an input that was made at import.
        self.inputs.restore()

    def step(self, check_when: str | None = None) -> None:
        self.inputs.restore()
        if check_when is None:
            self.instance.step()
        else:
            self._checked_step(check_when)

    def capture(self) -> Step:
        self.inputs.restore()
        return self._device.capture_graph(self.instance.step)

    def _checked_step(self, when: str) -> None:
        instance = self.instance

        def check_outputs(outputs: Any) -> None:
            found = tensors_in(outputs) or tensors_in(getattr(outputs, "__dict__", None))
            # A function that returns nothing has written to its inputs.
            found = found or ([] if instance.needs_gradients else self.inputs.written())
            require_finite({f"output {position}": tensor for position, tensor in enumerate(found)}, when)

        instance.step(check_outputs)
        module = instance.module
        names = (
            {id(each): name for name, each in module.named_parameters()} if isinstance(module, torch.nn.Module) else {}
        )
        for leaf in instance.leaves if instance.needs_gradients else ():
            name = f"the weight {names[id(leaf)]}" if id(leaf) in names else "an input"
            if instance.kind == "train":
                require_finite({name: leaf}, when)
            elif leaf.grad is not None:
                require_finite({f"the gradient of {name}": leaf.grad}, when)
