"""What must be done to a model's traced graphs. Whoever compiles the model later finds it here."""

from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch import nn
from torch.fx import GraphModule

from runner.optimize.ops.witness import Witness
from runner.undo import UndoLog


class GraphPass(Protocol):
    """Changes one of Dynamo's graphs in place, before the caches are asked about it."""

    can_draft: bool

    def __call__(self, module: GraphModule) -> object:
        """Gives what it did."""

    def draft(self, module: GraphModule) -> object:
        """The same without its checks, whose kernels it starts to build. Equal results mean equal graphs."""


_PASSES: WeakKeyDictionary[Any, tuple[GraphPass, ...]] = WeakKeyDictionary()
_EAGER: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
_REPLAYED: WeakKeyDictionary[Any, Witness] = WeakKeyDictionary()


def add_pass(model: nn.Module, graph_pass: GraphPass, undo: UndoLog) -> None:
    undo.set_item(_PASSES, model, (*passes_of(model), graph_pass))


def passes_of(model: object) -> tuple[GraphPass, ...]:
    return _PASSES.get(model, ()) if isinstance(model, nn.Module) else ()


def keep_eager(module: nn.Module, undo: UndoLog) -> None:
    """Its fast path works only outside a graph, so regional compiling leaves out each region that holds it."""
    undo.set_item(_EAGER, module, True)


def stays_eager(region: nn.Module) -> bool:
    return any(module in _EAGER for module in region.modules())


def allow_replays(model: nn.Module, witness: Witness, undo: UndoLog) -> None:
    """Its repeated blocks may run as CUDA graphs. The witness learns which do."""
    undo.set_item(_REPLAYED, model, witness)


def witness_of_replays(model: nn.Module) -> Witness | None:
    return _REPLAYED.get(model)
