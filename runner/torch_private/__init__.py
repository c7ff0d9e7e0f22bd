"""Every private name of torch that we use. Where one is missing, only the feature that needs it goes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import wraps
from pkgutil import resolve_name
from typing import Any, ParamSpec, TypeVar

from runner.errors import RunError

UNAVAILABLE: dict[str, str] = {}
"""The features that were left out, and why. A run's result lists them."""
SIGNS_OF_CHANGE = (AttributeError, LookupError, TypeError)
"""What a private function or object raises once torch has changed its signature or its fields."""

Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")


class MissingNameError(RunError):
    """The installed torch lacks a private name, or has changed it."""


def find(path: str) -> Any:
    """The object at `module:attr.path`."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise MissingNameError(f"this torch has no {path.replace(':', '.').rstrip('.')}") from error


def find_either(path: str, earlier_path: str) -> Any:
    """For a name that torch has moved."""
    with suppress(MissingNameError):
        return find(path)
    with suppress(MissingNameError):
        return find(earlier_path)
    return find(path)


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
def needed_for(feature: str) -> Iterator[None]:
    """For what the user asked for by name, and must not go without: the error goes on."""
    try:
        yield
    except MissingNameError as error:
        UNAVAILABLE[feature] = str(error)
        raise


@contextmanager
def may_change() -> Iterator[None]:
    """For a block or function that uses torch's private objects. One that has changed counts as missing."""
    try:
        yield
    except AttributeError as error:
        raise MissingNameError(f"this torch has no {type(error.obj).__name__}.{error.name}") from error
    except SIGNS_OF_CHANGE as error:
        raise MissingNameError(f"this torch has changed a private name: {error}") from error


def serves(feature: str, otherwise: Any = None) -> Callable[[Callable[Parameters, Value]], Callable[Parameters, Value]]:
    """For such a function that its callers can do without. It then gives `otherwise`."""

    def decorate(function: Callable[Parameters, Value]) -> Callable[Parameters, Value]:
        @wraps(function)
        def or_else(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
            with optional(feature), may_change():
                return function(*args, **kwargs)
            return otherwise

        return or_else

    return decorate


def is_private_module(name: str) -> bool:
    return name.startswith("torch._")
