"""CSV that is safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

FORMULA_MARKS = ("=", "+", "-", "@")


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """None or an absent key is an empty cell, and numbers stay numbers. Open `file` with `newline=""`."""
    writer = csv.writer(file)
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(column)) for column in columns] for row in rows)


def _as_text(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    words = str(value)
    # A spreadsheet evaluates a cell that starts with one of these marks, unless an apostrophe comes first.
    return f"'{words}" if words.lstrip().startswith(FORMULA_MARKS) or words.startswith(("\t", "\r")) else words
