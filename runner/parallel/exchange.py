"""torch's differentiable collectives, along any dimension of a plain tensor.

The backward pass of each is its exact adjoint. So each rank gets the gradient of the sum of all ranks' losses, with
respect to its own copy of a weight.
"""

import torch
from torch import Tensor, nn

from runner.parallel.meshes import Axis
from runner.torch_private import collectives


def gather(x: Tensor, dim: int, axis: Axis) -> Tensor:
    parts: Tensor = collectives.wait(collectives.all_gather(x.contiguous(), axis.size, axis.group))
    return _joined(parts.unflatten(0, (axis.size, -1)), dim)


def sum_and_scatter(x: Tensor, dim: int, axis: Axis) -> Tensor:
    parts = _stacked(x, dim, axis).flatten(0, 1)
    part: Tensor = collectives.wait(collectives.reduce_scatter(parts, "sum", axis.size, axis.group))
    return part


def repartition(x: Tensor, split: int, join: int, axis: Axis) -> Tensor:
    """From a part of the dimension `join` and all of `split`, to the reverse."""
    return _joined(send_rows(_stacked(x, split, axis), [1] * axis.size, [1] * axis.size, axis), join)


def send_rows(x: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
    """The lists say how many rows go to each rank, and how many come from it."""
    rows: Tensor = collectives.wait(collectives.all_to_all(x, received, sent, axis.group))
    return rows


def own_part(x: Tensor, dim: int, parts: int, index: int) -> Tensor:
    """A copy, so that the whole can be freed."""
    size = x.shape[dim] // parts
    return x.narrow(dim, index * size, size).clone()


def keep_own_part(module: nn.Module, name: str, dim: int, axis: Axis) -> nn.Parameter:
    whole = module.get_parameter(name)
    part = nn.Parameter(own_part(whole.detach(), dim, axis.size, axis.index), whole.requires_grad)
    module.register_parameter(name, part)
    return part


def _stacked(x: Tensor, dim: int, axis: Axis) -> Tensor:
    dim %= x.dim()
    return torch.unflatten(x, dim, (axis.size, -1)).movedim(dim, 0).contiguous()


def _joined(parts: Tensor, dim: int) -> Tensor:
    dim %= parts.dim() - 1
    return parts.movedim(0, dim).flatten(dim, dim + 1)
