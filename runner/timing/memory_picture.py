"""What fills the peak of a step's memory, from the allocations that the profiler saw in one more step."""

import time
import weakref
from collections.abc import Iterable, Mapping, Sequence

import torch

from runner.devices.base import Device
from runner.profiles.events import Phase
from runner.profiles.marks import marking
from runner.profiles.memory import Blocks, Held
from runner.profiles.owners import MODULE_RANGE, OUTSIDE, text_in
from runner.profiles.timeline import OPTIMIZER_STEP
from runner.profiles.walk import BACKWARD_NODE
from runner.reach import reachable, tensors_reached
from runner.results.records import MemoryPicture
from runner.timing.memory import gradients_of, storages_held
from runner.timing.modes import Step
from runner.torch_private import optional, profiler

PHASES: dict[str, Phase] = {BACKWARD_NODE: "backward", OPTIMIZER_STEP: "optimizer"}


def memory_picture(
    device: Device, step: Step, holder: object, paths: dict[torch.nn.Module, str], peak: int | None = None
) -> MemoryPicture | None:
    """Call `step` once. Its state is found through `holder`. What is missing from a measured `peak` is `other`.

    None where the device's allocator tells the profiler nothing.
    """

    def storages() -> dict[torch.UntypedStorage, str]:
        return storages_by_part([item for _, item in reachable(holder)], paths, device.kind)

    with optional("the memory picture"):
        blocks, frees = Blocks(), list[profiler.Allocation]()
        blocks.hold(held_in(storages()))
        # The CPU's allocator does not tell the profiler when older memory is freed.
        watches = [] if device.is_accelerator else [_watch(storage, frees) for storage in storages()]
        with marking(paths):
            results = profiler.record(lambda: (step(), device.synchronize()), profile_memory=True)
        watches.clear()
        for change in sorted([*profiler.allocations(results, device.kind, (MODULE_RANGE, *PHASES)), *frees]):
            blocks.change(change.address, change.size, *_phase_and_module(change.ranges))
        return blocks.picture(held_in(storages()), peak)
    return None


def is_cache(item: object) -> bool:
    return type(item).__name__.endswith("Cache") and not isinstance(item, type)


def storages_by_part(
    found: Sequence[object], modules: Iterable[torch.nn.Module], kind: str
) -> dict[torch.UntypedStorage, str]:
    """What each block that outlives a step is. `found` holds the tensors, optimizers and caches."""
    weights = [each for module in modules for each in (*module.parameters(False), *module.buffers(False))]
    weights += [item for item in found if isinstance(item, torch.nn.Parameter)]
    optimizers = [item for item in found if isinstance(item, torch.optim.Optimizer)]
    tensors = [item for item in found if isinstance(item, torch.Tensor)]
    parts = {
        "inputs": tensors,
        "cache": tensors_reached(list(filter(is_cache, found))),
        "optimizer": tensors_reached([(each.state, each.param_groups) for each in optimizers]),
        "gradients": list(gradients_of(tensors)),
        "weights": weights,
    }
    # The later part wins, since an optimizer also holds the weights.
    return {storage: part for part, held in parts.items() for storage in storages_held(held, kind)}


def held_in(storages: Mapping[torch.UntypedStorage, str]) -> dict[int, Held]:
    """By address."""
    return {storage.data_ptr(): Held(part, storage.nbytes()) for storage, part in storages.items()}


def _watch(storage: torch.UntypedStorage, frees: list[profiler.Allocation]) -> object:
    address, size = storage.data_ptr(), storage.nbytes()
    return weakref.ref(storage, lambda _: frees.append(profiler.Allocation(time.time_ns(), address, -size, ())))


def _phase_and_module(ranges: tuple[str, ...]) -> tuple[Phase, str]:
    phase = next((phase for name in ranges for start, phase in PHASES.items() if name.startswith(start)), None)
    if ranges and ranges[-1].startswith(MODULE_RANGE):
        return "recompute" if phase else "forward", text_in(MODULE_RANGE, ranges[-1])
    return phase or "forward", OUTSIDE
