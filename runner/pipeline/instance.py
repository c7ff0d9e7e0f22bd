"""An open case: the tensors, and the step that is counted and timed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves

from runner.errors import RunError


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def sum_of_floating_outputs(outputs: object) -> torch.Tensor:
    sums = [output.sum() for output in tensors_in(outputs) if output.is_floating_point()]
    if not sums:
        raise RunError("The workload returns no floating-point tensor, so it has no loss. Use workload.step=forward.")
    return sum(sums[1:], sums[0])


def _nothing(*_: object) -> None:
    return None


@dataclass
class Instance:
    module: Callable[..., Any]
    """The module or function as built. It owns the parameters."""
    call: Callable[..., Any]
    """What the step calls: `module`, until a transform wraps it."""
    device: str
    kind: str = "forward"
    """forward, backward, train or decode."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    loss: Callable[[Any], torch.Tensor] = sum_of_floating_outputs
    autocast: torch.dtype | None = None
    rewind: Callable[[], None] = _nothing
    """Puts the inputs back before each call, such as a KV cache that the last one advanced."""
    around_step: list[Callable[[], AbstractContextManager[object]]] = field(default_factory=list)
    """Process-wide changes that hold only while this instance runs, since another form may be open beside it."""
    seed: int = 0
    on_outputs: Callable[[Any], None] = _nothing
    """Sees the outputs of every forward pass."""

    @property
    def needs_gradients(self) -> bool:
        return self.kind in ("backward", "train")

    def parameters(self) -> list[torch.nn.Parameter]:
        return list(self.module.parameters()) if isinstance(self.module, torch.nn.Module) else []

    @cached_property
    def leaves(self) -> list[torch.Tensor]:
        """The parameters and inputs that get a gradient. Read it only once the transforms are done."""
        tensors = [*self.parameters(), *tensors_in((self.args, self.kwargs))]
        return list({id(tensor): tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf}.values())

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        # A small rate and a wide epsilon keep half-precision weights finite; NaNs would change the timing.
        return torch.optim.AdamW(trained or self.leaves, lr=1e-5, eps=1e-6, fused=self.device != "meta")

    def step(self) -> Any:
        """One step. Returns the loss where there is a backward pass, else the outputs."""
        result = self.evaluate()
        if self.kind == "train":
            self.optimizer.step()
        return result

    def evaluate(self, inspect: Callable[[Any], None] = _nothing) -> Any:
        """The step without the optimizer. `inspect` sees the outputs; gradients stay on `leaves`."""
        self.rewind()
        with ExitStack() as contexts:
            for context in self.around_step:
                contexts.enter_context(context())
            if not self.needs_gradients:
                with torch.no_grad():
                    return self._forward(inspect)
            self._drop_gradients()
            # The outputs are not kept through the backward pass: logits can take gigabytes.
            loss = self.loss(self._forward(inspect))
            loss.backward()
            return loss.detach()

    def _forward(self, inspect: Callable[[Any], None]) -> Any:
        if self.autocast is None or self.device == "meta":  # torch has no autocast on meta
            outputs = self.call(*self.args, **self.kwargs)
        else:
            with torch.autocast(torch.device(self.device).type, self.autocast):
                outputs = self.call(*self.args, **self.kwargs)
        self.on_outputs(outputs)
        inspect(outputs)
        return outputs

    def _drop_gradients(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    def reset(self) -> None:
        """Drop gradients and optimizer state, and seed the random numbers again. Trained weights stay trained."""
        self._drop_gradients()
        vars(self).pop("optimizer", None)
        torch.manual_seed(self.seed)

    def twin(self) -> Self:
        """An instance on the same tensors that transforms can change without changing this one."""
        return replace(self, kwargs=dict(self.kwargs), around_step=list(self.around_step))

    def release(self) -> None:
        """Let go of every tensor, even while a `with ... as instance` name lives on."""
        vars(self).clear()
