"""Makes a module of a function, so that the weights that it reaches are sized, trained and compiled as any model's."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from runner.reach import reachable
from runner.torch_private.tensors import add_weight

# Their tensors are neither weights nor inputs.
TRAINING_STATE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


@dataclass
class Held:
    """What a step reaches, by the names that it reaches them."""

    models: list[tuple[str, nn.Module]]
    """The outermost modules."""
    weights: list[tuple[str, torch.Tensor]]
    """Those that belong to no module."""
    tensors: list[tuple[str, torch.Tensor]]
    """Inputs and constants, outside any module."""
    optimizers: list[torch.optim.Optimizer]
    scalers: list[torch.amp.GradScaler]

    def all_weights(self) -> list[torch.Tensor]:
        owned = (weight for _, model in self.models for weight in model.parameters())
        return list(dict.fromkeys((*owned, *(weight for _, weight in self.weights))))


def find_held(function: object, inputs: object, package: str = "") -> Held:
    root = {"model": function, "input": inputs}
    found = list(reachable(root, package, TRAINING_STATE))
    modules = [(name, item) for name, item in found if isinstance(item, nn.Module)]
    children = {child for _, module in modules for child in module.children()}
    owned = {id(weight) for _, module in modules for weight in module.parameters(recurse=False)}
    given = {id(item) for _, item in reachable(inputs, package) if not isinstance(item, nn.Parameter)}
    known = owned | given
    weights = {id(item): (name, item) for name, item in found if _is_weight(item) and id(item) not in known}
    outside = reachable(root, package, (nn.Module, *TRAINING_STATE))
    taken = owned | weights.keys()
    return Held(
        models=[(name, module) for name, module in modules if module not in children],
        weights=list(weights.values()),
        tensors=[(name, item) for name, item in outside if isinstance(item, torch.Tensor) and id(item) not in taken],
        optimizers=[item for _, item in found if isinstance(item, torch.optim.Optimizer)],
        scalers=[item for _, item in found if isinstance(item, torch.amp.GradScaler) and item.is_enabled()],
    )


def _is_weight(item: object) -> bool:
    return isinstance(item, nn.Parameter) or (isinstance(item, torch.Tensor) and item.requires_grad and item.is_leaf)


class Holder(nn.Module):
    """It calls the function, and has the function's models and weights for its own."""

    def __init__(self, function: Callable[..., Any], held: Held) -> None:
        super().__init__()
        vars(self)["function"] = function
        for name, model in held.models:
            self.add_module(self._free_name(name), model)
        for name, weight in held.weights:
            add_weight(self, self._free_name(name), weight)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)  # type: ignore[operator]

    def _free_name(self, wanted: str) -> str:
        name = re.sub(r"\W", "_", wanted) or "model"
        while hasattr(self, name):
            name += "_"
        return name
