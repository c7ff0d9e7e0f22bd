"""Spreads an instance over the ranks of the default process group, which must be set up already."""

import torch

from runner.errors import InputError
from runner.workloads.blocks import blocks_of
from runner.workloads.callables.holder import Holder
from runner.workloads.instance import Instance


def shard(instance: Instance, strategy: str) -> None:
    """`strategy` is ddp or fsdp2."""
    module = instance.module
    if not (isinstance(module, torch.nn.Module) and instance.parameters()):
        raise InputError("A distributed run needs a module with parameters.")
    if instance.runs_own_backward:
        raise InputError("distributed.strategy cannot wrap a function that runs its own backward. Return its loss.")
    if strategy == "ddp":
        instance.call = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    else:
        _shard_fully(module, instance.device)


def _shard_fully(module: torch.nn.Module, device: str) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if isinstance(module, Holder) and (loose := [name for name, _ in module.named_parameters(recurse=False)]):
        raise InputError(f"FSDP2 shards the weights of modules, and {loose[0]} is in none. Move it into the model.")
    mesh = init_device_mesh(torch.device(device).type, (torch.distributed.get_world_size(),))
    for block in (*blocks_of(module), module):
        fully_shard(block, mesh=mesh)
