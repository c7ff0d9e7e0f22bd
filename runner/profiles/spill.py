"""Tables that may not fit in memory. They move to a temporary file as they grow."""

from collections.abc import Iterator
from functools import lru_cache
from tempfile import SpooledTemporaryFile

import numpy as np
from msgspec import json
from numpy.typing import NDArray

from runner.profiles.events import Label

Rows = NDArray[np.int64]

BYTES_IN_MEMORY = 16 << 20
ROWS_A_WINDOW = 1 << 17
ROWS_A_PAGE = 1 << 8
LABELS_IN_MEMORY = 1 << 15
LENGTH_BITS = 26
FIRST, LAST = -(1 << 62), 1 << 62


class Spill:
    """Rows of integers, added in any order and read back by ranges of their first column, the key."""

    def __init__(self, columns: int) -> None:
        self.columns, self.rows = columns, 0
        self._file = SpooledTemporaryFile(BYTES_IN_MEMORY)  # noqa: SIM115
        self._batches: list[tuple[int, int, Rows]] = []
        """The first row of each sorted batch, its length, and the last key of each of its pages."""

    def close(self) -> None:
        self._file.close()

    def add(self, rows: Rows) -> None:
        if not len(rows):
            return
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        self._batches.append(
            (self.rows, len(rows), np.append(rows[ROWS_A_PAGE - 1 : -1 : ROWS_A_PAGE, 0], rows[-1, 0]))
        )
        self._file.seek(self.rows * self.columns * 8)
        self._file.write(rows.data)
        self.rows += len(rows)

    def between(self, low: int, high: int) -> Rows:
        """From `low` up to but not with `high`, sorted. Rows of one key stay in the order in which they came."""
        parts = [np.empty((0, self.columns), np.int64)]
        for first, length, pages in self._batches:
            if pages[-1] >= low:
                start, last = (int(page) * ROWS_A_PAGE for page in np.searchsorted(pages, (low, high)))
                self._file.seek((first + start) * self.columns * 8)
                data = self._file.read((min(length, last + ROWS_A_PAGE) - start) * self.columns * 8)
                rows = np.frombuffer(data, np.int64).reshape(-1, self.columns)
                parts.append(rows[(rows[:, 0] >= low) & (rows[:, 0] < high)])
        rows = np.concatenate(parts)
        return rows[np.argsort(rows[:, 0], kind="stable")]

    def page_keys(self) -> list[Rows]:
        return [pages for _, _, pages in self._batches]


def windows(*spills: Spill) -> Iterator[tuple[int, int]]:
    """Ranges of keys that cover these tables, each with few enough rows for memory."""
    keys = np.sort(np.concatenate([np.empty(0, np.int64), *(pages for each in spills for pages in each.page_keys())]))
    pages = ROWS_A_WINDOW // ROWS_A_PAGE
    edges = np.unique(keys[pages::pages]).tolist()
    return zip([FIRST, *edges], [*edges, LAST], strict=True)


class Labels:
    """Labels by number. A label that was not seen for long gets a new one, so varying shapes do not fill memory."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(BYTES_IN_MEMORY)  # noqa: SIM115
        self._size = 0
        self.numbers: dict[bytes, int] = {}
        """By a label's JSON."""
        self.get = lru_cache(LABELS_IN_MEMORY)(self._read)

    def close(self) -> None:
        self._file.close()

    def add(self, encoded: bytes) -> int:
        if len(self.numbers) >= LABELS_IN_MEMORY:
            self.numbers.clear()
        number = self.numbers[encoded] = self._size << LENGTH_BITS | len(encoded)
        self._file.seek(self._size)
        self._size += self._file.write(encoded)
        return number

    def _read(self, number: int) -> Label:
        self._file.seek(number >> LENGTH_BITS)
        return json.decode(self._file.read(number & (1 << LENGTH_BITS) - 1), type=Label)
