"""Reading a result in which any stage may have been left out."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

Json = dict[str, Any]
RESULT = "result.json"
SWEEP = "sweep.json"
SUMMARY = "summary.json"


def field(record: Any, *path: str) -> Any:
    """The value under a path of keys, or None where any step of it is absent."""
    for key in path:
        record = record.get(key) if isinstance(record, dict) else None
    return record


def flattened(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf under its dotted key, as an override would name it."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def as_label(value: str) -> str:
    """An override's value without the quotes and escapes of Hydra's grammar."""
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1].replace(f"\\{value[0]}", value[0])
    return re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", value)


def differences(old: Json, new: Json, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each leaf that differs, as its dotted key and both values. An absent one is None."""
    for key in {**old, **new}:
        was, now = old.get(key), new.get(key)
        if was == now:
            continue
        if all(value is None or isinstance(value, dict) for value in (was, now)):
            yield from differences(was or {}, now or {}, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", was, now
