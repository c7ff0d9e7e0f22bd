"""What an object holds: for finding a workload's tensors and for keying saved code on its state."""

from collections.abc import Iterator, Mapping
from functools import partial
from logging import Logger
from types import FunctionType, MethodType, ModuleType

import torch


def walk(value: object, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, object]]:
    """Everything reached through items, attributes and closures, with its path. A container is entered once."""
    seen = set() if seen is None else seen
    yield path, value
    if id(value) not in seen:
        seen.add(id(value))
        for name, part in _parts(value):
            yield from walk(part, f"{path}.{name}".removeprefix("."), seen)


def tensors_by_path(value: object, path: str = "") -> dict[str, torch.Tensor]:
    return {where: item for where, item in walk(value, path) if isinstance(item, torch.Tensor)}


def _parts(value: object) -> list[tuple[object, object]]:
    if isinstance(value, torch.Tensor | type | ModuleType | Logger):
        return []
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else list(parts_of(value))


def parts_of(value: object) -> list[tuple[str, object]]:
    """What a callable has bound, or else an object's attributes."""
    if isinstance(value, partial):
        return [("function", value.func), ("argument", value.args), *value.keywords.items()]
    if isinstance(value, MethodType):
        return [("self", value.__self__), ("function", value.__func__)]
    if isinstance(value, FunctionType):
        names = value.__code__.co_varnames[: value.__code__.co_argcount]
        defaults = zip(reversed(names), reversed(value.__defaults__ or ()), strict=False)
        return [*(value.__kwdefaults__ or {}).items(), *defaults, *closure_of(value).items()]
    # From Python 3.12 a TypeVar has room for attributes, and no `__dict__`.
    return list(getattr(value, "__dict__", {}).items()) if type(value).__dictoffset__ else []


def closure_of(function: FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # a variable that was never set
            continue
    return found
