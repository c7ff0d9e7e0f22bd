"""The options of Inductor, Dynamo and functorch, each named as in `inductor.triton.cudagraphs`."""

from collections.abc import Callable, Mapping
from typing import Any

from runner.torch_private import find, may_change, optional, serves
from runner.undo import UndoLog

TABLES = "reading torch's table of compiler options"


def module_of(section: str) -> Any:
    return find(f"torch._{section}.config:")


def read(key: str) -> Any:
    section, _, name = key.partition(".")
    return find(f"torch._{section}.config:{name}")


def write(key: str, value: object, undo: UndoLog) -> None:
    section, _, name = key.partition(".")
    read(key)
    _stop_forcing(key, undo)
    before, module = read(key), module_of(section)
    undo.defer(f"option {key}", lambda: setattr(module, name, before))
    setattr(module, name, value)


def write_where_present(changes: Mapping[str, object], undo: UndoLog) -> None:
    for key, value in changes.items():
        with optional(f"the compiler option {key}"):
            write(key, value, undo)


class Scoped:
    """Options that hold for one call at a time. It takes microseconds, where `write` takes tens of them."""

    def __init__(self, changes: Mapping[str, object]) -> None:
        sections: dict[str, dict[str, object]] = {}
        for key, value in changes.items():
            with optional(f"the compiler option {key}"):
                read(key)
                section, _, name = key.partition(".")
                find(f"torch._{section}.config:_make_closure_patcher")
                sections.setdefault(section, {})[name] = value
        self._patchers = [module_of(section)._make_closure_patcher(**values) for section, values in sections.items()]

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        reverts = [patch() for patch in self._patchers]
        try:
            return function(*args)
        finally:
            for revert in reverts:
                revert()


@serves(TABLES, otherwise=())
def names_in(section: str) -> list[str]:
    return list(find(f"torch._{section}.config:_config"))


@may_change()
def values_in(section: str) -> dict[str, Any]:
    return dict(find(f"torch._{section}.config:get_config_copy")())


@serves(TABLES, otherwise=(Any, None))
def type_and_default(key: str) -> tuple[Any, Any]:
    entry = _entry(key)
    return entry.value_type, entry.default


@serves("setting a compiler option against its variable")
def _stop_forcing(key: str, undo: UndoLog) -> None:
    """A few variables outrank any assignment."""
    unset = find("torch.utils._config_module:_UNSET_SENTINEL")
    if _entry(key).env_value_force is not unset:
        undo.set_attribute(_entry(key), "env_value_force", unset)


def _entry(key: str) -> Any:
    section, _, name = key.partition(".")
    return find(f"torch._{section}.config:_config")[name]
