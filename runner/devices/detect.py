"""Which device a run gets."""

from importlib import import_module

from runner.devices.base import Device
from runner.errors import InputError
from runner.versions import require_supported

# In the order that `device=auto` tries them.
CLASS_NAMES = {"npu": "Npu", "cuda": "Cuda", "cpu": "Cpu"}


def device_class(kind: str) -> type[Device]:
    found: type[Device] = getattr(import_module(f"runner.devices.{kind}"), CLASS_NAMES[kind])
    return found


def find_kind(requested: str) -> type[Device]:
    """Imports torch, but initialises no device."""
    require_supported("torch", "Upgrade it, and torch_npu with it.")
    candidates = list(CLASS_NAMES) if requested == "auto" else [requested]
    for kind in CLASS_NAMES.keys() - candidates:
        device_class(kind).stay_out()
    classes = list(map(device_class, candidates))
    found = next((each for each in classes if each.count()), None)
    # The CPU must not stand in for a chip that is here.
    if not (found and found.is_accelerator):
        for reason in filter(None, (each.why_unusable() for each in classes)):
            raise InputError(reason)
    if found:
        return found
    raise InputError(
        f"device={requested}, but torch finds no such device here. "
        "`python -m runner doctor` shows what it finds; device=cpu measures the CPU."
    )
