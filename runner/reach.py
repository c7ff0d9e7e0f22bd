"""What a function can reach without being called: its closure, its globals, and what those hold."""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from logging import Logger
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch

from runner.contents import parts_of
from runner.results.provenance import is_installed

PLAIN = (bool, int, float, complex, str, bytes, type(None))
CACHED_FUNCTION = type(cache(len))
# Hooks and bookkeeping lead away from the model. Its weights and children are followed under their own names.
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))

Named = tuple[str, Any]


def reachable(root: object, package: str = "", closed: tuple[type, ...] = ()) -> Iterator[Named]:
    """Each object once, the nearest first, with the name that it was reached by. `closed` types are not entered.

    Globals and methods are followed only in the user's code: that which is not installed, and that of `package`.
    """
    walker = _Walker(package)
    # It keeps each object alive, so that no id is used twice.
    seen, pending = {id(root): root}, deque([("", root)])
    while pending:
        name, item = pending.popleft()
        yield name, item
        for part_name, part in () if isinstance(item, closed) else walker.parts(name, item):
            if not isinstance(part, PLAIN) and id(part) not in seen:
                seen[id(part)] = part
                pending.append((part_name, part))


def tensors_reached(root: object) -> list[torch.Tensor]:
    return [item for _, item in reachable(root) if isinstance(item, torch.Tensor)]


class _Walker:
    def __init__(self, package: str) -> None:
        self._package = package if package != "torch" else None

    def parts(self, name: str, item: Any) -> Iterable[Named]:
        if isinstance(item, torch.Tensor | ModuleType | Logger) or _is_machinery(item):
            return ()
        if isinstance(item, FunctionType):
            return self._of_function(item)
        if isinstance(item, MethodType):
            return parts_of(item)
        if isinstance(item, staticmethod | classmethod):
            return [(name, item.__func__)]
        if isinstance(item, property):
            return [(name, item.fget)]
        if isinstance(item, type):
            return [named for base in item.__mro__ if self._is_users(base) for named in vars(base).items()]
        if isinstance(item, CACHED_FUNCTION):
            return [(name, held) for held in gc.get_referents(item)]
        return [*_items(name, item), *_attributes(item), (name, type(item))]

    def _of_function(self, function: FunctionType) -> Iterator[Named]:
        held = [*vars(function).items(), *parts_of(function)]
        yield from held
        if not self._is_users(function):
            return
        names = _names_in(function.__code__)
        namespaces = [function.__globals__, *(vars(each) for _, each in held if self._is_users_module(each))]
        for namespace in namespaces:
            for name in filter(namespace.__contains__, names):
                yield name, (value := namespace[name])
                if self._is_users_module(value) and not any(vars(value) is known for known in namespaces):
                    namespaces.append(vars(value))

    def _is_users_module(self, item: object) -> bool:
        return isinstance(item, ModuleType) and self._is_users_name(item.__name__)

    def _is_users(self, item: FunctionType | type) -> bool:
        return self._is_users_name(_module_of(item))

    def _is_users_name(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package == "runner" or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
        return package == self._package or not is_installed(file or "")


def _module_of(item: object) -> str:
    # A decorator's wrapper takes the `__module__` of what it wraps, and keeps its own globals.
    kind = item if isinstance(item, type) else type(item)
    return str(item.__globals__.get("__name__") if isinstance(item, FunctionType) else kind.__module__)


def _is_machinery(item: object) -> bool:
    """Our transforms leave hooks on a model, which lead to every other case."""
    module = _module_of(item)
    is_ours = module.startswith("runner.") and not module.startswith("runner.workloads.")
    return is_ours and not isinstance(item, torch.nn.Module)


def _names_in(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return [*code.co_names, *inner]


def _items(name: str, item: object) -> list[Named]:
    if isinstance(item, dict):
        return [(key if isinstance(key, str) else name, value) for key, value in dict.items(item)]
    if isinstance(item, list | tuple | deque | set | frozenset):
        return [(f"{name}_{index}", value) for index, value in enumerate(item) if not isinstance(value, PLAIN)]
    return []


def _attributes(item: object) -> Iterator[Named]:
    if isinstance(item, torch.nn.Module):
        module = torch.nn.Module
        yield from module.named_children(item)
        yield from (*module.named_parameters(item, recurse=False), *module.named_buffers(item, recurse=False))
        yield from ((name, value) for name, value in vars(item).items() if name not in MODULE_INTERNALS)
        return
    yield from parts_of(item)
    yield from vars(item).items() if isinstance(item, partial) else ()
    for base in type(item).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType) and hasattr(item, name):
                yield name, getattr(item, name)
