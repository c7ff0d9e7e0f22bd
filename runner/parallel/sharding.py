"""Spreads an instance over the ranks of the default process group, which must be set up already."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from runner.errors import InputError
from runner.layout import Share
from runner.parallel.experts import split_experts
from runner.parallel.filling import fill
from runner.parallel.gradients import Gradients
from runner.parallel.meshes import Axes, Meshes
from runner.parallel.sequence import split_sequence
from runner.parallel.structure import Structure, structure_of
from runner.parallel.tensor import split_matrices
from runner.workloads.blocks import blocks_of
from runner.workloads.callables.holder import Holder
from runner.workloads.instance import GradientSync, Instance


def replicate(instance: Instance) -> None:
    """With DDP."""
    instance.call = wrapper = nn.parallel.DistributedDataParallel(_module_of(instance), gradient_as_bucket_view=True)
    instance.sync = GradientSync(accumulating=wrapper.no_sync)
    if torch.distributed.get_backend() == "fake":
        wrapper.register_comm_hook(None, _reduce_alone)


def _reduce_alone(_: object, bucket: torch.distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """The fake back end's future holds no tensor, and DDP's own hook needs one."""
    torch.distributed.all_reduce(bucket.buffer())
    done = torch.futures.Future[torch.Tensor]()
    done.set_result(bucket.buffer())
    return done


def shard(instance: Instance, meshes: Meshes) -> None:
    """Split the layers as the layout says, shard the rest with FSDP2, and fill what is still on meta."""
    model, layout = _module_of(instance), meshes.layout
    if isinstance(model, Holder) and (loose := [name for name, _ in model.named_parameters(recurse=False)]):
        raise InputError(f"FSDP2 shards the weights of modules, and {loose[0]} is in none. Move it into the model.")
    found = structure_of(instance, layout)
    part_numbers = split_layers(model, found, meshes)
    # FSDP2 averages over the ranks that divide the context, as it does over those of other batches.
    loss_weight = layout.context * split_sequence(instance, found.layers[0], instance.share) if found.layers else 1.0
    mesh_of = _shard_fully(instance, found, meshes)
    fill(model, instance.device, instance.seed, part_numbers)
    gradients = Gradients(meshes)
    for name, weight in model.named_parameters():
        gradients.factors[mesh_of[name].size() * layout.tensor / layout.ranks].append(weight)
        if mesh_of[name].size() < layout.ranks and name not in part_numbers:
            gradients.summed.append(weight)
    instance.sync = GradientSync(loss_weight, partial(_within_replica, model), gradients.finish, gradients.norm)
    instance.share = Share()
    instance.once_filled(instance)


def _module_of(instance: Instance) -> nn.Module:
    if not (isinstance(instance.module, nn.Module) and instance.parameters()):
        raise InputError("A distributed run needs a module with parameters.")
    if instance.runs_own_backward:
        raise InputError("distributed.strategy cannot wrap a function that runs its own backward. Return its loss.")
    return instance.module


def split_layers(model: nn.Module, found: Structure, meshes: Meshes | Axes) -> dict[str, int]:
    """By name, which part of each split weight this rank has."""
    layout, numbers = meshes.layout, dict[nn.Parameter, int]()
    if layout.tensor > 1:
        numbers |= dict.fromkeys(split_matrices(found, meshes.tensor), meshes.tensor.index)
    if layout.context > 1:
        from runner.parallel.context import split_context

        split_context(model, found, meshes.context, layout.tensor)
    for experts in found.experts if layout.expert > 1 else ():
        numbers |= dict.fromkeys(split_experts(experts, meshes.expert), meshes.expert.index)
    return {name: numbers[weight] for name, weight in model.named_parameters() if weight in numbers}


def _shard_fully(instance: Instance, found: Structure, meshes: Meshes) -> dict[str, DeviceMesh]:
    """Gives the mesh of each weight, by name."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, layout = _module_of(instance), meshes.layout
    units = [(each, meshes.experts) for each in found.experts if layout.tensor * layout.expert > 1]
    units += [(block, meshes.blocks) for block in blocks_of(model)]
    units += [(each, meshes.whole) for each in (*own_embedding(model), model)]
    is_mixed = instance.master_weights and instance.needs_gradients
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    paths = {module: path for path, module in model.named_modules()}
    mesh_of: dict[str, DeviceMesh] = {}
    unsharded: set[nn.Parameter] = set()
    for unit, mesh in units:
        # A checkpoint's wrapper overrides this method, and would give other names than the model does.
        own = {name: weight for name, weight in nn.Module.named_parameters(unit, paths[unit]) if name not in mesh_of}
        mesh_of |= dict.fromkeys(own, mesh)
        if mesh.size() == 1 < layout.ranks:
            unsharded |= set(own.values())
            continue
        for weight in own.values() if is_mixed else ():
            weight.data = weight.data.float() if weight.requires_grad else weight.data
        fully_shard(
            unit,
            mesh=mesh,
            mp_policy=policy if is_mixed else MixedPrecisionPolicy(),
            shard_placement_fn=partial(_without_padding, mesh.size(-1)),
            ignored_params=unsharded,
        )
    return mesh_of


def own_embedding(model: Any) -> list[nn.Module]:
    """A language model's table of tokens, which need not stay gathered for the whole step unless its head shares it."""
    if not (type(model).__name__.endswith("ForCausalLM") and hasattr(model, "get_input_embeddings")):
        return []
    table = model.get_input_embeddings()
    uses = sum(weight is getattr(table, "weight", None) for _, weight in model.named_parameters(remove_duplicate=False))
    return [table] if type(table) is nn.Embedding and uses == 1 else []


def _without_padding(shards: int, weight: nn.Parameter) -> Any:
    """Along the first dimension, 8 experts on 64 ranks would be padded to 64."""
    from torch.distributed.tensor import Shard

    return Shard(1) if weight.dim() == 3 and len(weight) % shards and weight.shape[1] % shards == 0 else None


@contextmanager
def _within_replica(model: Any) -> Iterator[None]:
    """Gradients are still scattered after each micro-batch: kept whole, they would take the memory of a model."""
    model.set_requires_all_reduce(False)
    try:
        yield
    finally:
        model.set_requires_all_reduce(True)
