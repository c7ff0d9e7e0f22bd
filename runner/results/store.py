"""Records to JSON and back. A file is written so that a reader sees the old content or the new, never half."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import msgspec.inspect as kinds

from runner.errors import InputError

FORMAT = 1
Typed = TypeVar("Typed")


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, data: object) -> None:
    write_text(path, json.dumps(as_json(data), indent=1, ensure_ascii=False) + "\n")


def as_json(data: object) -> Any:
    """Plain JSON data. A number that is not finite is unknown; a tensor or array gives its values."""
    if isinstance(data, float):
        return float(data) if math.isfinite(data) else None
    if data is None or isinstance(data, str | int):
        return data
    if isinstance(data, dict):
        return {str(key): as_json(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [as_json(value) for value in data]
    if is_dataclass(data) and not isinstance(data, type):
        return {field.name: as_json(getattr(data, field.name)) for field in fields(data)}
    return as_json(data.tolist()) if hasattr(data, "tolist") else str(data)


def load(content: bytes, where: Path, kind: type[Typed]) -> Typed:
    data = parse(content, where)
    with naming_damage(where):
        return decode(data, kind)


def parse(content: bytes, where: Path) -> dict[str, Any]:
    try:
        try:
            data = msgspec.json.decode(content)
        except msgspec.DecodeError:
            # Python's slower parser also takes a BOM, a path that is not UTF-8, and NaN, which reads as unknown.
            data = json.loads(content, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is truncated or is not JSON: {error}.") from None
    if not isinstance(data, dict) or type(data.get("format")) is not int or data["format"] < 1:
        raise InputError(f"{where} has no format number, so mfu-runner did not write it, or it was altered.")
    if data["format"] > FORMAT:
        raise InputError(
            f"{where} is in format {data['format']}, and this version reads up to {FORMAT}. Upgrade mfu-runner."
        )
    return data


@contextmanager
def naming_damage(where: Path) -> Iterator[None]:
    try:
        yield
    except (msgspec.ValidationError, UnicodeError, InputError) as error:
        raise InputError(f"{where} was altered or damaged: {str(error).rstrip('.')}.") from None


def decode(data: object, kind: type[Typed]) -> Typed:
    """From JSON data. Format 1 allows null for any unknown field, and a float for a count."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError:
        return msgspec.convert(_tidied(data, kinds.type_info(kind)), kind)


def _tidied(value: Any, kind: kinds.Type) -> Any:
    match value, kind:
        case _, kinds.UnionType(types=(first, *_)):
            return _tidied(value, first)
        case dict(), kinds.DataclassType(fields=known) | kinds.TypedDictType(fields=known):
            given = (each for each in known if value.get(each.name) is not None)
            return {each.name: _tidied(value[each.name], each.type) for each in given}
        case dict(), kinds.DictType(value_type=inner):
            return {key: _tidied(item, inner) for key, item in value.items() if not _is_unknown_number(item, inner)}
        case list(), kinds.ListType(item_type=inner):
            return [_tidied(item, inner) for item in value if not _is_unknown_number(item, inner)]
        case float(), kinds.IntType() if math.isfinite(value):
            return round(value)
    return value


def _is_unknown_number(value: object, kind: kinds.Type) -> bool:
    return value is None and isinstance(kind, kinds.IntType | kinds.FloatType)
