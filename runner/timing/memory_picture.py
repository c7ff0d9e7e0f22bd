"""What fills the peak of a step's memory, from the allocations that the profiler saw in one more step."""

import time
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

import torch

from runner.devices.base import Device
from runner.profiles.marks import marking
from runner.profiles.owners import MODULE_RANGE, OUTSIDE
from runner.profiles.timeline import OPTIMIZER_STEP
from runner.profiles.walk import BACKWARD_NODE
from runner.reach import reachable, tensors_reached
from runner.results.records import MemoryPicture
from runner.timing.memory import gradients_of, storages_held
from runner.timing.modes import Step
from runner.torch_private import optional, profiler

MOST_MODULES = 100
PHASES = {BACKWARD_NODE: "backward", OPTIMIZER_STEP: "optimizer"}


class Block(NamedTuple):
    part: str
    size: int
    watcher: object


def memory_picture(
    device: Device, step: Step, holder: object, paths: dict[torch.nn.Module, str], peak: int | None = None
) -> MemoryPicture | None:
    """Call `step` once. Its state is found through `holder`. What is missing from a measured `peak` is `other`.

    None where the device's allocator tells the profiler nothing.
    """
    with optional("the memory picture"):
        frees: list[profiler.Allocation] = []
        # The CPU's allocator does not tell the profiler when older memory is freed.
        before = _state(holder, paths, device.kind, None if device.is_accelerator else frees)
        with marking(paths):
            results = profiler.record(lambda: (step(), device.synchronize()), profile_memory=True)
        if changes := profiler.allocations(results, device.kind, (MODULE_RANGE, *PHASES)):
            return _at_the_peak(before, sorted([*changes, *frees]), _state(holder, paths, device.kind), peak)
    return None


def _state(
    holder: object, modules: Iterable[torch.nn.Module], kind: str, frees: list[profiler.Allocation] | None = None
) -> dict[int, Block]:
    """By address, what each block that outlives a step is, and its size."""
    found = [item for _, item in reachable(holder)]
    weights = [each for module in modules for each in (*module.parameters(False), *module.buffers(False))]
    weights += [item for item in found if isinstance(item, torch.nn.Parameter)]
    optimizers = [item for item in found if isinstance(item, torch.optim.Optimizer)]
    caches = [item for item in found if type(item).__name__.endswith("Cache") and not isinstance(item, type)]
    tensors = [item for item in found if isinstance(item, torch.Tensor)]
    parts = {
        "inputs": tensors,
        "cache": tensors_reached(caches),
        "optimizer": tensors_reached([(each.state, each.param_groups) for each in optimizers]),
        "gradients": list(gradients_of(tensors)),
        "weights": weights,
    }
    # The later part wins, since an optimizer also holds the weights.
    return {
        storage.data_ptr(): Block(part, storage.nbytes(), frees is not None and _watch(storage, frees))
        for part, held in parts.items()
        for storage in storages_held(held, kind)
    }


def _watch(storage: torch.UntypedStorage, frees: list[profiler.Allocation]) -> object:
    address, size = storage.data_ptr(), storage.nbytes()
    return weakref.ref(storage, lambda _: frees.append(profiler.Allocation(time.time_ns(), address, -size, ())))


def _at_the_peak(
    before: Mapping[int, Block],
    changes: list[profiler.Allocation],
    after: Mapping[int, Block],
    peak: int | None,
) -> MemoryPicture:
    sizes, growth = {address: block.size for address, block in before.items()}, []
    for change in changes:
        growth.append(max(0, change.size) - sizes.get(change.address, 0))
        sizes[change.address] = max(0, change.size)
    levels = list(accumulate(growth))
    moment = levels.index(max(levels))
    latest = {change.address: change for change in changes[: moment + 1]}
    last = {change.address: change for change in changes}
    parts, activations = Counter[str](), Counter[str]()
    for address, (part, size, _) in before.items():
        parts[part] += size * (address not in latest)
    for address, block in latest.items():
        if block.size <= 0:
            continue
        if last[address] is block and address in after and after[address].part != "inputs":
            parts[after[address].part] += block.size
        elif _phase_of(block) == "forward" or block.ranges[-1].startswith(MODULE_RANGE):
            parts["activations"] += block.size
            activations[block.ranges[-1].removeprefix(MODULE_RANGE) if block.ranges else OUTSIDE] += block.size
        else:
            parts["temporary"] += block.size
    parts["other"] = (peak or 0) - parts.total()
    return MemoryPicture(
        dict((+parts).most_common()), dict(activations.most_common(MOST_MODULES)), _phase_of(changes[moment])
    )


def _phase_of(block: profiler.Allocation) -> str:
    return next(
        (phase for name in block.ranges for start, phase in PHASES.items() if name.startswith(start)), "forward"
    )
