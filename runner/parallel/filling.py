"""Brings a sharded model to its device, and gives values to the shards that were left on meta."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from runner.tensors import local_part

USUAL_STD = 0.02


@torch.no_grad()
def fill(model: nn.Module, device: str, seed: int, part_numbers: Mapping[str, int]) -> None:
    """`part_numbers` says which part of a split weight this rank has. Ranks that hold the same values draw the same."""
    target = torch.empty(0, device=device).device
    if all(tensor.device == target for tensor in _state(model).values()):
        return
    known = {name: part.detach() for name, each in _state(model).items() if not (part := local_part(each)).is_meta}
    model.to_empty(device=device)
    generator, std = torch.Generator(device), getattr(getattr(model, "config", None), "initializer_range", None)
    for name, tensor in _state(model).items():
        if name in known:
            local_part(tensor).copy_(known.pop(name))
            continue
        mesh = getattr(tensor, "device_mesh", None)
        shard = 0 if mesh is None else mesh.get_local_rank("shards")
        generator.manual_seed(zlib.crc32(f"{seed} {name} {part_numbers.get(name)} {shard}".encode()))
        local_part(tensor).normal_(std=std or USUAL_STD, generator=generator)


def _state(model: nn.Module) -> dict[str, Tensor]:
    # Moving a model unties buffers that its modules share.
    return dict((*model.named_parameters(), *model.named_buffers(remove_duplicate=False)))
