"""Put quotes round the text that Hydra's grammar cannot read bare, and leave numbers, lists and mappings alone."""

import re
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from runner.errors import InputError
from runner.yaml_files import WHOLE_NUMBER

QUOTED = re.compile(r"""\s*('(\\.|[^'\\])*'|"(\\.|[^"\\])*")\s*(?=[,\]})]|$)""", re.DOTALL)
OPENING = re.compile(r"\s*(\[|\{(?=[^,{}]*:|\s*\})|(choice|range|glob|sort|shuffle|int|float|str|bool)\()")
CLOSER = {"[": "]", "{": "}", "(": ")"}
NAME_BEFORE_VALUE = {"}": re.compile(r"[^:,{}]*:"), ")": re.compile(r"\s*\w+\s*=", re.ASCII)}
ESCAPE = r"\\[\\()\[\]{}:=, \t]"
INTERPOLATION = r"\$\{[^}]+\}"
# Hydra's OverrideLexer.g4 allows these outside quotes.
READ_BARE = re.compile(rf"({ESCAPE}|{INTERPOLATION}|[\w/:\\+.$%*@?| \t-])*+", re.ASCII)
FULL_WIDTH_SEPARATOR = re.compile(r"[ -~]+([\uff0c\uff1a][ -~]+)+")


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def literal(value: Any) -> Any:
    """Resolved data, safe to put in a config again: a `${` in it stays text."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def is_false_number(word: str) -> bool:
    """Hydra would read 910_9391 as a number."""
    return bool(re.fullmatch(r"\d+(_\d+)+", word)) and not WHOLE_NUMBER.match(word)


def with_text_quoted(value: str, *, all_is_text: bool = False) -> str:
    pieces: list[str] = []
    closers = [""]
    at, starts_item = 0, True
    while at < len(value):
        closer = closers[-1]
        if value[at] in (",", closer):
            piece, starts_item = value[at], value[at] == ","
            closers = closers if starts_item else closers[:-1]
        elif starts_item and closer in NAME_BEFORE_VALUE and (match := NAME_BEFORE_VALUE[closer].match(value, at)):
            piece, starts_item = match[0], False
            if not piece.isascii():
                raise InputError(f"the key '{piece[:-1].strip()}' is not ASCII, so it can only be set in a YAML file")
        elif match := OPENING.match(value, at):
            piece, starts_item = match[0], True
            closers.append(CLOSER[piece[-1]])
        elif match := QUOTED.match(value, at):
            piece = match[0]
        else:
            bare = re.compile(rf"({ESCAPE}|{INTERPOLATION}|[^,{re.escape(closer)}])+").match(value, at)
            assert bare
            pieces.append(_as_item(bare[0], all_is_text and closer != ")"))
            at = bare.end()
            continue
        pieces.append(piece)
        at += len(piece)
    return "".join(pieces)


def _as_item(bare: str, is_text: bool) -> str:
    word = bare.strip()
    if FULL_WIDTH_SEPARATOR.fullmatch(word):
        raise InputError("it has a full-width comma or colon. Use ',' and ':'")
    if not word or (READ_BARE.fullmatch(word) and not is_text and not is_false_number(word)):
        return bare
    return quote(re.sub(ESCAPE, lambda escape: escape[0][1], word))
