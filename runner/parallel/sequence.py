"""Gives each rank its part of every sequence, from the first layer to the loss.

The embedding sees the whole sequence, so that the model makes its masks and positions as on one device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.layout import Share
from runner.parallel.exchange import own_part
from runner.workloads.instance import Instance

IGNORED_LABEL = -100


def split_sequence(instance: Instance, first_layer: nn.Module, share: Share) -> float:
    """Gives the weight of this rank's loss. Over the ranks that share the batch, the weighted losses sum to its."""
    on_input(first_layer, partial(own_part, dim=1, parts=share.parts, index=share.index))
    if (labels := instance.kwargs.get("labels")) is None:
        return 1.0
    shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
    instance.kwargs["shift_labels"] = own = own_part(shifted, 1, share.parts, share.index).contiguous()
    return float((own.shape[1] - (share.index == share.parts - 1)) / (labels.shape[1] - 1))


def on_input(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    module.register_forward_pre_hook(partial(_change_input, change), with_kwargs=True)


def _change_input(change: Callable[[Tensor], Tensor], _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": change(kwargs["hidden_states"])}
