"""What is done to a model block by block: checkpointing and sharding."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointWrapper,
    apply_activation_checkpointing,
)

from runner.errors import InputError
from runner.pipeline import Run
from runner.undo import UndoLog
from runner.workloads.holder import Holder
from runner.workloads.instance import Instance


def blocks_of(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The members, with weights, of the outermost lists of layers."""
    is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
    for child in module.children():
        if is_list and not isinstance(child, torch.nn.ModuleList) and next(child.parameters(), None) is not None:
            yield child
        else:
            yield from blocks_of(child)


def checkpoint_blocks(module: object) -> None:
    blocks = set(blocks_of(module)) if isinstance(module, torch.nn.Module) else set()
    if not blocks:
        raise InputError("workload.checkpointing needs a module whose layers are in a ModuleList or Sequential.")
    # A model that was made at import comes back from every build.
    unwrapped = {block for block in blocks if not isinstance(block, CheckpointWrapper)}
    apply_activation_checkpointing(module, check_fn=unwrapped.__contains__)


def shard_cases(run: Run) -> None:
    shard = _replicate if run.settings.distributed.strategy == "ddp" else _shard_fully
    for case in run.cases:
        case.add_transform("shard", partial(_shard, shard))


def _shard(how: Callable[[Instance, torch.nn.Module], None], instance: Instance, undo: UndoLog) -> None:
    if not (isinstance(instance.module, torch.nn.Module) and instance.parameters()):
        raise InputError("A distributed run needs a module with parameters.")
    if instance.runs_own_backward:
        raise InputError("distributed.strategy cannot wrap a function that runs its own backward. Return its loss.")
    how(instance, instance.module)


def _replicate(instance: Instance, module: torch.nn.Module) -> None:
    instance.call = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)


def _shard_fully(instance: Instance, module: torch.nn.Module) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if isinstance(module, Holder) and (loose := [name for name, _ in module.named_parameters(recurse=False)]):
        raise InputError(f"FSDP2 shards the weights of modules, and {loose[0]} is in none. Move it into the model.")
    mesh = init_device_mesh(torch.device(instance.device).type, (torch.distributed.get_world_size(),))
    for block in (*blocks_of(module), module):
        fully_shard(block, mesh=mesh)
