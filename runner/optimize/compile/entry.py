"""The function at which Dynamo enters a workload."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any

from torch import nn

_numbers = itertools.count()


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def new_entry(region: str) -> FunctionType:
    """A copy of `_call`. Dynamo keeps its cache on the code object, and its notes on shapes under the name."""
    name = f"{region.replace('.', '_') or 'root'}_{next(_numbers)}"
    return FunctionType(_call.__code__.replace(co_name=name, co_qualname=name), globals())


def call_through(entry: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return entry(function, args, kwargs)


def code_behind(code: CodeType, local_names: Mapping[str, Any]) -> CodeType:
    """The code to name in a report: an entry stands for the function that it calls."""
    if code.co_filename != __file__:
        return code
    function = local_names.get("function")
    function = function.forward if isinstance(function, nn.Module) else function
    found: CodeType = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", code)
    return found
