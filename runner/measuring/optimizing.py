"""`custom_ops=fused` for a user's job: each model that it trains is optimized as it is first called."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from runner.optimize.ops.witness import Witness
from runner.torch_private import taps
from runner.undo import UndoLog


@dataclass
class Optimizing:
    fuse_from: int
    graphs: bool
    undo: UndoLog
    witness: Witness = field(default_factory=Witness)
    """Of all the models."""
    _seen: weakref.WeakSet[torch.nn.Module] = field(default_factory=weakref.WeakSet)

    def before_call(self, called: torch.nn.Module) -> None:
        if called in self._seen or not torch.is_grad_enabled():
            return
        from runner.optimize.call.model import Optimization, optimization_of, tell

        self._seen.add(called)
        model = taps.unwrapped(called)
        if taps.is_compiled(called):
            self.witness.pass_over(type(model).__name__, "fused", "the job compiles it itself")
        elif any(weight.requires_grad for weight in model.parameters()) and not optimization_of(model):
            made = Optimization(model, "inductor", self.fuse_from, tell, self.graphs)
            made.witness.swaps, made.witness.not_swapped = self.witness.swaps, self.witness.not_swapped
            self.undo.defer("the optimization of a model", _undoing(weakref.WeakMethod(made.undo)))


def _undoing(held: Callable[[], Callable[[], None] | None]) -> Callable[[], None]:
    """A model that the job has dropped must be freed."""
    return lambda: undo() if (undo := held()) else None
