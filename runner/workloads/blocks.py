"""What is done to a model block by block: checkpointing."""

from collections.abc import Iterator

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointWrapper,
    apply_activation_checkpointing,
)

from runner.errors import InputError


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
