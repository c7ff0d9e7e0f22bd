"""Free-form data, such as a config or a case's `work`, by dotted keys as overrides name them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any


def lookup(mapping: Any, key: str) -> Any:
    """None where any part of the key is absent."""
    for name in key.split("."):
        mapping = mapping.get(name) if isinstance(mapping, dict) else None
    return mapping


def flattened(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def label_of(values: Mapping[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def as_label(value: str) -> str:
    """An override's value without the quotes and escapes of Hydra's grammar."""
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1].replace(f"\\{value[0]}", value[0])
    return re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", value)


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each leaf that differs, as its dotted key and both values. An absent one is None."""
    for key in {**old, **new}:
        was, now = old.get(key), new.get(key)
        if was == now:
            continue
        if all(value is None or isinstance(value, dict) for value in (was, now)):
            yield from differences(was or {}, now or {}, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", was, now
