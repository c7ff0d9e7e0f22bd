"""Other names for a hooked function, such as `from module import function` or `attention = Attention.apply` leave."""

import inspect
import sys
from collections.abc import Iterable
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

from runner.torch_private import is_private_module
from runner.undo import UndoLog


def hook_aliases(hooks: list[tuple[Any, Any]], undo: UndoLog) -> None:
    """Of each function and its hook. A module that is imported meanwhile gets the function back too."""
    before = set(sys.modules)

    def put_back() -> None:
        modules = _modules()
        classes = [
            value
            for name, module in modules.items()
            if name not in before
            for value in list(vars(module).values())
            if inspect.isclass(value) and vars(value).get("__module__") == name
        ]
        _replace([*modules.values(), *classes], [(hook, function) for function, hook in hooks])

    undo.defer("aliases of hooked functions", put_back)
    _replace(_modules().values(), hooks)


def _modules() -> dict[str, ModuleType]:
    # Torch's private modules hold its tables of its own functions, which must keep the real ones.
    named = list(sys.modules.items())
    return {name: each for name, each in named if issubclass(type(each), ModuleType) and not is_private_module(name)}


def _is_bound(function: Any) -> bool:
    """`Function.apply` is a class method in Python or in C, depending on the torch."""
    return type(function) is MethodType or (type(function) is BuiltinMethodType and inspect.isclass(function.__self__))


def _replace(owners: Iterable[Any], pairs: list[tuple[Any, Any]]) -> None:
    by_id = {id(old): new for old, new in pairs}
    # Each look-up of a method makes a new object, equal to the last.
    methods = [(old, new) for old, new in pairs if _is_bound(old)]
    for owner in owners:
        names = vars(owner)
        if not methods and by_id.keys().isdisjoint(map(id, list(names.values()))):
            continue
        for name, value in list(names.items()):
            equal = (new for old, new in methods if type(value) is type(old) and old == value)
            if (new := by_id.get(id(value)) or next(equal, None)) is not None:
                setattr(owner, name, new)
