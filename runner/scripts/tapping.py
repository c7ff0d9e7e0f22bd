"""Our code round a function of the job's, unseen by Dynamo."""

import sys
from collections.abc import Callable
from functools import wraps
from inspect import getattr_static, isfunction
from typing import Any

from torch.compiler import is_compiling

from runner.torch_private import taps
from runner.undo import UndoLog

After = Callable[[bool], None]
"""It is told whether the call returned."""
Before = Callable[..., After | None]


def tapped(function: Callable[..., Any], before: Before) -> Callable[..., Any]:
    """`before` gets the call's arguments, and gives what is to be called after it."""

    @taps.never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (after := before(*args, **kwargs)) is None:
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException:
            after(False)
            raise
        after(True)
        return result

    return call


def tap_at(path: str, before: Before, undo: UndoLog) -> None:
    """`path` is `module:attr.path`."""
    owner, name = taps.owner_of(path)
    function = getattr(owner, name)
    tap: Any = wraps(function)(tapped(function, before))
    undo.set_attribute(owner, name, staticmethod(tap) if isinstance(getattr_static(owner, name), staticmethod) else tap)


def path_of_function(name: str) -> str | None:
    """Of `name` in the script, or of `pkg.mod:Class.name`. None while it is not defined."""
    module, _, path = name.rpartition(":")
    found: Any = sys.modules.get(module or "__main__")
    for part in path.split("."):
        found = getattr_static(found, part, None)
    return f"{module or '__main__'}:{path}" if isfunction(found) or isinstance(found, staticmethod) else None
