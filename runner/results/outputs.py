"""The one way to write a file whose path the user chose. It never takes the place of a measurement."""

import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path

from runner.errors import InputError
from runner.results.files import MOST_BYTES_READ, RESULT, SUMMARY, SWEEP

MARKS_OF_A_RUN = (RESULT, SWEEP, "runner.log")
FILES_OF_A_RUN = (*MARKS_OF_A_RUN, SUMMARY, "summary.csv", "record.log", ".lock")
FOLDER_OF_A_RUN = re.compile(r"\d+_.*|parts|experiment|\.hydra|\.submitit|\.unfinished")


def write_output(path: Path, text: str) -> None:
    require_no_measurement(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Writing through a hard link would change the file under its other names too.
    if path.is_file() and path.stat().st_nlink > 1:
        path.unlink()
    # In place, since the path may be a pipe or /dev/stdout.
    path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def require_no_measurement(path: Path) -> None:
    try:
        real = path.resolve()
    except RuntimeError as error:
        raise InputError(f"{path} is a link that leads to itself. Name another file.") from error
    if _belongs_to_a_run(real) or (real.is_file() and _holds_a_measurement(real)):
        raise InputError(f"{path} is a stored measurement, or part of one, and none is overwritten. Name another file.")


def _belongs_to_a_run(file: Path) -> bool:
    folder = next((up for up in file.parents if any((up / mark).is_file() for mark in MARKS_OF_A_RUN)), None)
    if folder is None:
        return False
    first, *deeper = file.relative_to(folder).parts
    return bool(FOLDER_OF_A_RUN.fullmatch(first)) and file.exists() if deeper else first.lower() in FILES_OF_A_RUN


def _holds_a_measurement(file: Path) -> bool:
    """An archive, or a result that was copied out of its folder under any name."""
    with file.open("rb") as content:
        start = content.read(64)
    if start.startswith(b"PK\x03\x04") or zipfile.is_zipfile(file):
        return True
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and file.stat().st_size <= MOST_BYTES_READ:
        with suppress(ValueError, RecursionError):
            record = json.loads(file.read_bytes())
            return "format" in record and not {"cases", "points", "axes"}.isdisjoint(record)
    return False
