"""The undo log: every change that a run makes to the process goes through it."""

import inspect
import logging
import os
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar

from runner.errors import RunError, describe

Value = TypeVar("Value")
ABSENT: Any = object()

log = logging.getLogger(__name__)


class UndoLog:
    """Changes, undone last first. As a context manager it unwinds on the way out, whatever happened."""

    def __init__(self, parent: "UndoLog | None" = None) -> None:
        self._entries: list[tuple[str, Callable[[], object]]] = []
        self._parent = parent
        self.failures: list[str] = parent.failures if parent else []
        """One line for each undo that raised, here or in a scope."""

    def defer(self, what: str, undo: Callable[[], object]) -> None:
        """Log how to undo a change. Call it before the change where the change can fail halfway."""
        self._entries.append((what, undo))

    def scope(self) -> "UndoLog":
        """A nested log that can close early. If it is still open when this one unwinds, it closes then."""
        child = UndoLog(self)
        self.defer("a nested scope", child.unwind)
        return child

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        own = vars(owner).get(name, ABSENT) if hasattr(owner, "__dict__") else ABSENT
        before = getattr(owner, name, ABSENT) if own is ABSENT else own

        def restore() -> None:
            # An inherited attribute is uncovered, not copied down.
            if before is ABSENT or (own is ABSENT and name in getattr(owner, "__dict__", ())):
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        setattr(owner, name, value)
        named = owner if inspect.ismodule(owner) or inspect.isclass(owner) else type(owner)
        self.defer(f"attribute {named.__name__}.{name}", restore)

    def set_item(self, mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
        before = mapping.get(key, ABSENT)
        self.defer(f"entry {key!r}", lambda: _put(mapping, key, before))
        _put(mapping, key, value)

    def set_environment(self, name: str, value: str | None) -> None:
        """None removes the variable."""
        self.set_item(os.environ, name, ABSENT if value is None else value)

    def add_log_handler(self, logger: logging.Logger, handler: logging.Handler) -> None:
        self.defer(f"a handler on logger {logger.name}", lambda: logger.removeHandler(handler))
        logger.addHandler(handler)

    def enter(self, context: AbstractContextManager[Value]) -> Value:
        """Keep a context manager open until the log unwinds, such as `torch._inductor.config.patch(...)`."""
        value = context.__enter__()
        self.defer(type(context).__name__, lambda: context.__exit__(None, None, None))
        return value

    def unwind(self) -> None:
        """Undo everything. A failing undo joins `failures`; an interrupt is raised again at the end."""
        interrupt: BaseException | None = None
        while self._entries:
            what, undo = self._entries.pop()
            try:
                undo()
            except BaseException as error:
                log.debug("Undoing %s failed", what, exc_info=True)
                self.failures.append(f"could not undo {what}: {describe(error)}")
                if not isinstance(error, Exception):
                    interrupt = error
        if interrupt:
            raise interrupt

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.unwind()
        # A scope's failures are its root's to report.
        if self.failures and self._parent is None and error_type is None:
            raise RunError("; ".join(self.failures))


def _put(mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
    if value is ABSENT:
        mapping.pop(key, None)
    else:
        mapping[key] = value
