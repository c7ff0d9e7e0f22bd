"""The one reader of YAML that users write."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from runner.errors import InputError

MOST_BYTES = 1 << 20
MOST_VALUES = 200_000
MOST_DEPTH = 32

INT_TAG = "tag:yaml.org,2002:int"
# YAML 1.1 also reads 910_9391, 010 and 1:30 as numbers; here they stay text.
WHOLE_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+|0x[\da-fA-F]+)$")
EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$")
MISTYPED = {
    re.compile(r"^ *[\u3000\u00a0]+[^\s#]"): "is indented with a full-width or no-break space. Use plain spaces",
    re.compile(r"^[ -]*[\w./ ]+\uff1a"): "has a full-width colon. Use ':' and a space",
    re.compile(r"^[ -]*[\w./ ]+(:[\u3000\u00a0]|[\u3000\u00a0]+:)"): "has a full-width or no-break space by its colon",
    re.compile("^```"): "is a Markdown fence. Remove it",
    re.compile(r"^ *\t\s*[^\s#]"): "is indented with a tab. Use spaces",
}


class _Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag != INT_TAG and not tag.endswith("timestamp")]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }


_Loader.add_implicit_resolver(INT_TAG, WHOLE_NUMBER, list("-+0123456789"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, list("-+0123456789"))


def read_text(path: Path) -> str:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if len(text) > MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB.")
    return text


def read_yaml(path: Path | str, *, last_key_wins: bool = False) -> Any:
    """A key given twice is an error, unless the file's own format lets the last one win."""
    text = read_text(Path(path))
    for number, line in enumerate(text.split("\n"), 1):
        for pattern, problem in MISTYPED.items():
            if pattern.match(line):
                raise InputError(f"{path}, line {number}, {problem}.")
    try:
        _check_structure(text, path, last_key_wins)
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or error
        raise InputError(f"{path}{where}: {cause}. Check the indents, and the space after each colon.") from error


def _check_structure(text: str, path: Path | str, last_key_wins: bool) -> None:
    """Measure the document with its aliases expanded, from the parser's events and without building it."""
    values = 0
    anchored: dict[str | None, tuple[int, int]] = {}
    stack: list[_Collection] = [_Collection(None, 0, False)]
    for event in yaml.parse(text, _Loader):
        size, height = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Collection(event.anchor, values, isinstance(event, yaml.MappingStartEvent)))
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            size = 0
            anchored[closed.anchor] = (values - closed.values_before, closed.height + 1)
            stack[-1].add(closed.height + 1)
        elif isinstance(event, yaml.AliasEvent):
            is_recursive = any(collection.anchor == event.anchor for collection in stack)
            size, height = (1, MOST_DEPTH) if is_recursive else anchored.get(event.anchor, (1, 0))
            stack[-1].add(height)
        elif isinstance(event, yaml.ScalarEvent) and stack[-1].add(0, event.value) and not last_key_wins:
            line = event.start_mark.line + 1  # type: ignore[union-attr]
            raise InputError(f"{path}, line {line}: '{event.value}' is given twice. Keep one.")
        values += size
        if values > MOST_VALUES:
            raise InputError(f"{path} holds more than {MOST_VALUES:,} values once its aliases are expanded.")
        if len(stack) - 1 + height > MOST_DEPTH:
            raise InputError(f"{path} is nested more than {MOST_DEPTH} levels deep.")


class _Collection:
    def __init__(self, anchor: str | None, values_before: int, is_mapping: bool) -> None:
        self.anchor, self.values_before, self.is_mapping = anchor, values_before, is_mapping
        self.height = self.children = 0
        self.keys: set[str] = set()

    def add(self, height: int, text: str | None = None) -> bool:
        """Whether this child repeats a key."""
        self.height = max(self.height, height)
        self.children += 1
        if text in (None, "<<") or not self.is_mapping or self.children % 2 == 0:
            return False
        is_repeat = text in self.keys
        self.keys.add(str(text))
        return is_repeat
