"""The most memory that a step's tensors take at once."""

import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate

import torch

from runner.devices.base import Device
from runner.reach import tensors_reached
from runner.tensors import storages_of
from runner.timing.modes import Step
from runner.torch_private import optional, profiler


def allocated(device: Device) -> int:
    device.reset_peak_memory()
    return device.peak_memory() or 0


def peak_memory(device: Device, step: Step, holder: object = None, others: int | None = None) -> int | None:
    """Call `step` once. What it holds already counts too, and is found through `holder`, or else through itself.

    An accelerator's allocator also counts what cannot be found. To keep that, give the bytes that are `others`'.
    """
    holder = step if holder is None else holder
    if not device.is_accelerator:
        with optional("peak memory on a CPU"):
            return _on_host(step, holder) or None
        return None
    device.empty_cache()
    now = allocated(device)
    others = now - sum(each.nbytes() for each in _held(holder, device.kind)) if others is None else others
    step()
    device.synchronize()
    return max(0, (device.peak_memory() or 0) - others) or None


def _held(holder: object, kind: str) -> list[torch.UntypedStorage]:
    tensors = tensors_reached(holder)
    return storages_held([*tensors, *gradients_of(tensors)], kind)


def gradients_of(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor in tensors:
        with suppress(RuntimeError, ValueError):  # A lazy weight has none to read.
            if tensor.is_leaf and tensor.grad is not None:
                yield tensor.grad


def storages_held(tensors: Iterable[torch.Tensor], kind: str) -> list[torch.UntypedStorage]:
    storages: set[torch.UntypedStorage] = set()
    for tensor in tensors:
        with suppress(RuntimeError, ValueError):  # One that a module kept from inside `torch.func` has no storage.
            storages |= storages_of([tensor])
    return [storage for storage in storages if storage.device.type == kind]


def _on_host(step: Step, holder: object) -> int:
    """The CPU's allocator keeps no count, but tells the profiler. That misses the freeing of older memory."""
    changes: list[tuple[int, int]] = []

    def watch(storage: torch.UntypedStorage) -> object:
        size = storage.nbytes()
        changes.append((0, size))
        return weakref.ref(storage, lambda _: changes.append((time.time_ns(), -size)))

    watching = list(map(watch, _held(holder, "cpu")))
    results = profiler.record(step, profile_memory=True)
    watching.clear()
    live: dict[int, int] = {}
    for at, address, size, _ in sorted(profiler.allocations(results, "cpu")):
        # By address, since the size of a freed block may be stale, and other threads free blocks unseen.
        changes.append((at, max(0, size) - live.get(address, 0)))
        live[address] = max(0, size)
    return max(accumulate(size for _, size in sorted(changes)), default=0)
