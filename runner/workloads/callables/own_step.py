"""A function that runs its own backward pass, and perhaps its own optimizer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from runner.torch_private.tensors import redirect_calls
from runner.workloads.instance import Instance

# A GradScaler starts so high that its first steps overflow, which would leave a check nothing to compare.
SAFE_LOSS_SCALE = 64.0


@dataclass
class OwnStep(Instance):
    """The function stays eager, as in a training script. `call` stands for each of its calls of a model."""

    runs_own_backward = True

    function: Callable[..., Any] | None = None
    """None where `call` is the function itself."""
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    scalers: list[torch.amp.GradScaler] = field(default_factory=list)

    def _differentiate(self, inspect: Callable[[Any], None], loss_scale: float | None) -> Any:
        if self.kind == "backward":
            self.drop_gradients()
        return self._forward(inspect)

    def _call(self) -> Any:
        if self.function is None or not isinstance(self.module, nn.Module):
            return super()._call()
        with _Detour(self.module.children(), self.call):
            return self.function(*self.args, **self.kwargs)

    def reset(self) -> None:
        super().reset()
        for optimizer in self.optimizers:
            optimizer.state.clear()
        for scaler in self.scalers:
            scaler.load_state_dict(scaler.state_dict() | {"scale": SAFE_LOSS_SCALE})


def call_model(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


class _Detour:
    """While it is entered, each call of one of the models is made as `call(model, ...)`."""

    def __init__(self, models: Iterable[nn.Module], call: Callable[..., Any]) -> None:
        self._models, self._call = list(models), call

    def __enter__(self) -> None:
        self._before = [redirect_calls(model, partial(self._through, model)) for model in self._models]

    def __exit__(self, *_: object) -> None:
        for model, before in zip(self._models, self._before, strict=True):
            redirect_calls(model, before)

    def _through(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.__exit__()
        try:
            return self._call(model, *args, **kwargs)
        finally:
            self.__enter__()
