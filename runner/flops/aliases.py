"""Other names for a hooked function."""

import gc
import inspect
import sys
from types import CellType, MethodType, ModuleType
from typing import Any

Swap = tuple[Any, Any]
"""A function and its hook."""


def replace_aliases(swaps: list[Swap]) -> None:
    """Those that `from module import function` or `attention = Attention.apply` left in any module."""
    hooks = {id(function): hook for function, hook in swaps}
    # Each look-up of a method makes a new object, equal to the last.
    methods = {function: hook for function, hook in swaps if type(function) is MethodType}
    for module_name, module in list(sys.modules.items()):
        # Torch's private modules hold its tables of its own functions, which must keep the real ones.
        if module_name.startswith("torch._") or not issubclass(type(module), ModuleType):
            continue
        names = vars(module)
        if methods or not hooks.keys().isdisjoint(map(id, names.values())):
            for name, value in list(names.items()):
                if id(value) in hooks:
                    names[name] = hooks[id(value)]
                elif type(value) is MethodType:
                    names[name] = next((hook for method, hook in methods.items() if method == value), value)


def restore_aliases(swaps: list[Swap]) -> None:
    """Wherever a hook has got to meanwhile: modules, classes, objects, dictionaries, lists and closures."""
    originals = {id(hook): function for function, hook in swaps}
    gc.unfreeze()  # A frozen object is hidden from the search.
    for holder in gc.get_referrers(*[hook for _, hook in swaps]):
        _put_back(holder, originals)


def _put_back(holder: Any, originals: dict[int, Any]) -> None:
    if isinstance(holder, dict):
        found = {name: originals[id(value)] for name, value in holder.items() if id(value) in originals}
        # A class caches its attributes, so it must be told of the change.
        owners = list(filter(inspect.isclass, gc.get_referrers(holder))) if found and "__module__" in holder else []
        for name, function in found.items():
            if owners:
                setattr(owners[0], name, function)
            else:
                holder[name] = function
    elif isinstance(holder, list):
        holder[:] = [originals.get(id(value), value) for value in holder]
    elif isinstance(holder, CellType):
        holder.cell_contents = originals[id(holder.cell_contents)]
    elif hasattr(holder, "__dict__") and not inspect.isroutine(holder):
        _put_back(vars(holder), originals)
