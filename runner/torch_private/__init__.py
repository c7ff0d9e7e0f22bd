"""Every private name of torch that we use. Where one is missing, only the feature that needs it goes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

from runner.errors import RunError

UNAVAILABLE: dict[str, str] = {}
"""The features that were left out, and why. A run's result lists them."""


class MissingNameError(RunError):
    """The installed torch lacks a private name, or has changed it."""


def find(path: str) -> Any:
    """The object at `module:attr.path`."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise MissingNameError(f"this torch has no {path.replace(':', '.').rstrip('.')}") from error


def on_first_use(namespace: dict[str, Any], paths: Mapping[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`. Read each name as `module.name` where it is used, so that one fails alone."""

    def get(name: str) -> Any:
        if name not in paths:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        namespace[name] = find(paths[name])
        return namespace[name]

    return get


@contextmanager
def optional(feature: str) -> Iterator[None]:
    """Leave the rest of the block out if it needs a missing name."""
    try:
        yield
    except MissingNameError as error:
        UNAVAILABLE[feature] = str(error)


@contextmanager
def attributes_required() -> Iterator[None]:
    """For a block or function that reads private attributes of torch's objects."""
    try:
        yield
    except AttributeError as error:
        raise MissingNameError(f"this torch has no {type(error.obj).__name__}.{error.name}") from error
