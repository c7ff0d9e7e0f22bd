"""Runs one block of each kind, and lets its twins repeat it. A 70B model then traces as fast as a small one."""

import re
from collections import Counter
from typing import Any

from torch import Tensor, nn

from runner.predict.calls import Visit
from runner.predict.recorder import Recorder
from runner.torch_private import dispatch
from runner.undo import UndoLog

NUMBERS_A_BLOCK = re.compile(r"idx|index|(layer|block)_?(id|num|number)$")
FIRST_INPUT = "hidden_states"


class CannotThin(Exception):
    """The blocks that were left out would not have done what their twins did."""


class Watched:
    """Tells the recorder when a unit runs, and remembers the last call for the unit's twins."""

    def __init__(self, unit: int) -> None:
        self.unit = unit
        self.visit: Visit | None = None
        self.input_bytes = 0
        self._is_open = False
        self._given: list[object] = []
        self._returned: tuple[list[int | None], Any] | None = None

    def watch(self, module: nn.Module, recorder: Recorder, undo: UndoLog) -> None:
        def before(_: object, args: Any, kwargs: Any) -> None:
            if visit := recorder.enter(self.unit):
                inputs = _inputs(args, kwargs)
                self.visit, self._is_open, self._given = visit, True, _shapes(inputs)
                self.input_bytes = inputs[0].nbytes if inputs else 0

        def after(_: object, args: Any, kwargs: Any, output: Any) -> None:
            if self._is_open:
                self._is_open, self._returned = False, _as_inputs(output, _inputs(args, kwargs))
                recorder.leave()

        self.visit = None
        undo.enter(module.register_forward_pre_hook(before, with_kwargs=True))
        undo.enter(module.register_forward_hook(after, with_kwargs=True))

    def repeat(self, args: Any, kwargs: Any) -> tuple[Visit, Any]:
        inputs = _inputs(args, kwargs)
        if not (self.visit and self._returned and _shapes(inputs) == self._given):
            raise CannotThin
        positions, tree = self._returned
        return self.visit, dispatch.tree_unflatten([None if at is None else inputs[at] for at in positions], tree)


class Skipped(nn.Module):
    """Stands in a block's place, and hands its input on."""

    def __init__(self, block: nn.Module, unit: int, twin: Watched) -> None:
        super().__init__()
        self.unit, self.twin, self.was_called = unit, twin, False
        self.recorder: Recorder | None = None
        vars(self)["block"] = block

    def __getattr__(self, name: str) -> Any:
        """A loop may read a block's settings. Its weights are not to be found."""
        found = getattr(vars(self)["block"], name)
        if isinstance(found, nn.Module | Tensor) or callable(found):
            raise AttributeError(name)
        return found

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        assert self.recorder
        visit, output = self.twin.repeat(args, kwargs)
        self.recorder.skip(self.unit, visit)
        self.was_called = True
        return output


def thin(model: nn.Module, units: list[nn.Module], watched: list[Watched], undo: UndoLog) -> list[Skipped]:
    """The first and the last block of a list stay, since the code around them shares their buffers."""
    number, skipped = {unit: at for at, unit in enumerate(units)}, []
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    config: Any = getattr(model, "config", None)
    layer_types = getattr(config.get_text_config() if hasattr(config, "get_text_config") else None, "layer_types", None)
    for parent in [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]:
        twins: dict[object, nn.Module] = {}
        named = list(parent.named_children())
        types = layer_types if layer_types and len(layer_types) == len(parent) else [None] * len(parent)
        for (name, block), layer_type in list(zip(named, types, strict=False))[1:-1]:
            if block not in number or len(named) != len(parent) or any(uses[each] > 1 for each in block.parameters()):
                continue
            if (twin := twins.setdefault((layer_type, _kind(block)), block)) is not block:
                skipped.append(Skipped(block, number[block], watched[number[twin]]))
                undo.set_attribute(parent, name, skipped[-1])
    return skipped


def _kind(block: nn.Module) -> tuple[object, ...]:
    """Equal for blocks of the same classes, weight shapes and settings. A rate counts only as on or off."""
    found: list[object] = [(each.shape, each.dtype, each.requires_grad) for each in block.parameters()]
    for module in block.modules():
        found.append(type(module))
        for name, value in vars(module).items():
            if type(value) is float:
                found.append(value > 0)
            elif type(value) in (bool, str, type(None)) or (type(value) is int and not NUMBERS_A_BLOCK.search(name)):
                found.append(value)
            elif type(value) is tuple:
                found += [each for each in value if type(each) is int]
    return tuple(found)


def _inputs(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    leaves = dispatch.tree_leaves((kwargs.get(FIRST_INPUT), args, kwargs))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _shapes(tensors: list[Tensor]) -> list[object]:
    return [(each.shape, each.dtype) for each in tensors]


def _as_inputs(output: Any, inputs: list[Tensor]) -> tuple[list[int | None], Any] | None:
    """For each result, the input that can stand for it: the first for the first, and else the very same tensor.

    Any other, such as the weights of an attention, becomes None. A model that needs it fails, and is traced whole.
    """
    leaves, tree = dispatch.tree_flatten(output)
    if not (leaves and inputs and isinstance(leaves[0], Tensor) and _shapes(leaves[:1]) == _shapes(inputs[:1])):
        return None
    known = {id(each): at for at, each in enumerate(inputs)}
    return [0, *(known.get(id(leaf)) for leaf in leaves[1:])], tree
