"""The files of a stored run or sweep, by their relative POSIX names, wherever they are kept."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from runner.errors import InputError
from runner.masking import Secrets

RESULT = "result.json"
SWEEP = "sweep.json"
SUMMARY = "summary.json"
MOST_BYTES_READ = 512 * 2**20
DEEPEST_RUN = 3


class Files(Protocol):
    path: Path

    def has(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes: ...

    def run_folders(self) -> list[str]:
        """The outermost folders that hold a result, each ending in `/`. Hidden ones hold runs that were set aside."""


@dataclass(eq=False)
class RunFiles:
    """The files of one run."""

    files: Files
    folder: str = ""
    """Within `files`: empty for a lone run, else ending in `/`."""
    secrets: Secrets | None = None
    """Those that the files hold. They are masked on reading."""

    def has(self, name: str) -> bool:
        return self.files.has(self.folder + name)

    def read(self, name: str) -> bytes:
        content = self.files.read(self.folder + name)
        return self.secrets.mask_bytes(content) if self.secrets else content


def require_readable_size(where: object, size: int) -> None:
    if size > MOST_BYTES_READ:
        raise InputError(f"{where} holds {size:,} bytes; the most that is read from one file is {MOST_BYTES_READ:,}.")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._real_path = path.resolve()

    def has(self, name: str) -> bool:
        # Names come from stored files, and a report must not quote what lies outside the folder.
        file = self.path / name
        with suppress(OSError):
            return file.is_file() and file.resolve().is_relative_to(self._real_path)
        return False

    def read(self, name: str) -> bytes:
        file = self.path / name
        try:
            require_readable_size(file, file.stat().st_size)
            return file.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}.") from None

    def run_folders(self) -> list[str]:
        return sorted(self._run_folders("", DEEPEST_RUN))

    def _run_folders(self, folder: str, depth: int) -> Iterator[str]:
        if (self.path / folder / RESULT).is_file():
            yield folder
        elif depth:
            for child in (self.path / folder).glob("*/"):
                if not child.is_symlink() and not child.name.startswith("."):
                    yield from self._run_folders(f"{folder}{child.name}/", depth - 1)
