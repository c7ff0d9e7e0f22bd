"""One setting: what was asked for, by whom, and what came of it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from runner.errors import RunError

DEFAULT, PRESET, SOC_RULE, ENVIRONMENT, USER = WEAKEST_FIRST = ("default", "preset", "SoC rule", "environment", "user")


@dataclass
class Change:
    key: str
    """As it is typed after `inductor.`."""
    new: Any
    why: str
    note: str | None = None
    old: Any = None
    took_effect: bool = False

    def pass_over(self, reason: str) -> None:
        self.note = f"{self.note}; {reason}" if self.note else reason

    def confirm(self, found: object, wanted: object, way_out: str) -> None:
        if found != wanted:
            raise RunError(f"inductor.{self.key} should be {wanted!r} ({self.why}) but reads {found!r}. {way_out}")
        self.took_effect = True

    def as_row(self) -> "Change":
        return replace(self, old=as_data(self.old), new=as_data(self.new))


def strongest(changes: Iterable[Change]) -> dict[str, Change]:
    """One change a key. Of two from the same source, the later wins."""
    return {change.key: change for change in sorted(changes, key=lambda change: WEAKEST_FIRST.index(change.why))}


def as_data(value: object) -> Any:
    """As JSON holds it. A function or a pass is given by name, since its address differs in every run."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        return {str(key): as_data(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(as_data, value), key=str)
    if isinstance(value, list | tuple):
        return [as_data(item) for item in value]
    named: Any = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}" if callable(value) else str(value)
