"""Shape files, in FlagGems' format: a mapping from an operator or a family to `shapes` and `shape_desc`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from runner.errors import InputError, unknown
from runner.workloads.operators.declaration import Shape
from runner.yaml_files import read_yaml

LARGEST_SIZE = 2**40
ENTRY_FORM = "Write it as `shapes: [[64, 64], [1024, 1024]]`."


@dataclass(frozen=True)
class Entry:
    shapes: list[Shape]
    desc: str | None = None


def read_shape_file(path: str) -> dict[str, Entry]:
    content = read_yaml(path, last_key_wins=True)
    if not isinstance(content, dict) or not content:
        raise InputError(f"{path} is not a shape file: it must map operators or families to their `shapes`.")
    return {str(key).strip(): _entry(entry, f"{path}, {key}") for key, entry in content.items()}


def _entry(entry: object, where: str) -> Entry:
    if not isinstance(entry, dict) or not entry:
        raise InputError(f"{where}: there is no `shapes` key under it. {ENTRY_FORM}")
    if "shapes" not in entry:
        for key in entry.keys() - {"shape_desc"}:
            raise InputError(f"{where}: {unknown('key', key, ('shapes', 'shape_desc'))}")
        return Entry([], str(entry["shape_desc"]))
    desc = entry.get("shape_desc")
    return Entry(checked_shapes(entry["shapes"], where), None if desc is None else str(desc))


def checked_shapes(shapes: object, where: str) -> list[Shape]:
    """As nested tuples, with no repeat."""
    if not isinstance(shapes, list | tuple) or not shapes or not all(isinstance(s, list | tuple) for s in shapes):
        raise InputError(f"{where}: the shapes must be a list of lists, not {shapes!r:.60}. {ENTRY_FORM}")
    return list(dict.fromkeys(tuple(_value(item, where) for item in shape) for shape in shapes))


def _value(value: object, where: str) -> object:
    if isinstance(value, list | tuple):
        return tuple(_value(item, where) for item in value)
    # Some of FlagGems' shapes hold a dimension such as -1, a flag, a scale or a word beside the sizes.
    if not isinstance(value, int | float | str | None) or (isinstance(value, int) and abs(value) > LARGEST_SIZE):
        raise InputError(f"{where}: {value!r:.60} cannot be part of a shape. Sizes go up to {LARGEST_SIZE:,}.")
    return value


def as_lists(value: object) -> object:
    return [as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def as_yaml(entries: Mapping[str, Mapping[str, object]]) -> str:
    plain = {key: {name: as_lists(value) for name, value in entry.items()} for key, entry in entries.items()}
    return yaml.safe_dump(plain, default_flow_style=None, sort_keys=False, allow_unicode=True)


def write_shape_file(path: Path, entries: Mapping[str, Entry]) -> None:
    text = as_yaml({key: {"shapes": entry.shapes, "shape_desc": entry.desc} for key, entry in entries.items()})
    path.write_text(text, encoding="utf-8")
