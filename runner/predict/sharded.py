"""What FSDP2 or DDP makes of a unit's weights: what a rank keeps, gathers and reduces."""

from collections import Counter
from dataclasses import dataclass, field
from math import ceil

from runner.predict.job import Job
from runner.predict.kernels import Collective, MemoryBound
from runner.predict.segments import ALIGNMENT, allocated
from runner.predict.traced import Traced, Unit

FP32 = 4
# AdamW reads a weight, its gradient and two moments, and writes all but the gradient.
ADAMW_PASSES = 7


@dataclass(eq=False)
class Sharded:
    """In bytes, of one rank."""

    weights: int = 0
    optimizer: int = 0
    gradients: int = 0
    """As they stay until the update."""
    gathered: int = 0
    """The weights that FSDP2 gathers, whole."""
    made: int = 0
    """Their gradients as the backward pass makes them."""
    reduced: int = 0
    """The same as they are sent."""
    unmanaged: int = 0
    """The gradients that FSDP2 leaves alone."""
    gathers: list[Collective] = field(default_factory=list)
    scatters: list[Collective] = field(default_factory=list)
    all_reduces: list[Collective] = field(default_factory=list)
    trained: int = 0
    """How many weights the optimizer updates."""
    updated: Counter[int] = field(default_factory=Counter)
    """Their elements, by the bytes that one has in the optimizer."""
    copied: list[int] = field(default_factory=list)
    """The elements of each weight that has a master copy."""


def shard_unit(unit: Unit, traced: Traced, job: Job) -> Sharded:
    layout, found = job.layout, Sharded()
    gathered, reduced = Counter[int](), Counter[int]()
    for weight in unit.weights:
        stride = getattr(layout, weight.spread) if weight.spread else 1
        is_managed = not (job.ddp or job.served) and layout.state_shards * layout.replicas > stride
        shards = layout.state_shards // stride if is_managed else 1
        is_narrow = weight.is_trained and weight.bytes == 2 * weight.elements
        stored = FP32 * weight.elements if is_managed and is_narrow and traced.master_weights else weight.bytes
        found.weights += (own := allocated(stored / shards))
        if is_managed:
            gathered[stride] += weight.bytes
        if not weight.is_trained:
            continue
        found.gradients += own
        if is_managed or job.ddp:
            reduced[stride] += stored
        found.made += allocated(weight.bytes) * is_managed
        found.unmanaged += own * (not is_managed)
        if traced.adds_optimizer:
            elements = ceil(weight.elements / shards)
            is_copied = is_narrow and stored == weight.bytes and (traced.master_weights or traced.scales_loss)
            item = FP32 if is_copied else stored // max(1, weight.elements)
            found.optimizer += (2 + is_copied) * allocated(item * elements) + ALIGNMENT
            found.trained += 1
            found.updated[item] += elements
            found.copied += [elements] * is_copied
    found.gathered, found.reduced = gathered.total(), reduced.total()
    for stride, size in gathered.items():
        found.gathers.append(Collective("all_gather", size, layout.state_shards // stride, stride))
    for stride, size in reduced.items():
        shards = max(1, layout.state_shards // stride)
        found.scatters += [Collective("reduce_scatter", size, shards, stride)] * (shards > 1)
        across = Collective("all_reduce", size / shards, layout.replicas, layout.state_shards)
        found.all_reduces += [across] * (layout.replicas > 1)
    return found


def update_kernels(units: Counter[Sharded], traced: Traced) -> Counter[MemoryBound]:
    """Those of `Trainer`, for so many of each unit."""
    kernels, updated = Counter[MemoryBound](), Counter[int]()
    copied = 0
    for unit, count in units.items():
        updated.update({item: count * elements for item, elements in unit.updated.items()})
        for elements in unit.copied:
            kernels[MemoryBound("cast", (2 + FP32) * elements, elements, "_to_copy", "fp32")] += count
            copied += count * elements
    needs_norm = traced.clips or traced.scales_loss
    passes = {"_fused_adamw": ADAMW_PASSES, "_foreach_norm": needs_norm}
    passes["_foreach_mul"] = 2 * (traced.clips + traced.scales_loss)
    for item, elements in updated.items():
        for name in filter(passes.__getitem__, passes):
            dtype = "fp32" if item >= FP32 else "bf16"
            kernels[MemoryBound("optimizer", passes[name] * item * elements, elements, name, dtype)] += 1
    if copied:
        kernels[MemoryBound("optimizer", (2 + FP32) * copied, copied, "_foreach_copy", "bf16")] += 1
    return kernels
