"""Links from a page to stored files. They are relative, so they last as long as the two are moved together."""

import os
from pathlib import Path
from urllib.parse import quote

from runner.results.files import RESULT, Files, Folder
from runner.results.reader import StoredRun

REPORT = "report.html"


class Links:
    def __init__(self, folder: Path) -> None:
        """`folder` is where the page lies."""
        self.folder = folder
        self._ways: dict[Path, Path] = {}
        self._to_run: dict[StoredRun, str] = {}

    def to_file(self, run: StoredRun, name: str) -> str | None:
        """A browser cannot open a file inside an archive."""
        return self._to(run.files, run.folder + name) if isinstance(run.files, Folder) else None

    def to_run(self, run: StoredRun) -> str:
        """To its report, else to its result, else to the archive that holds it."""
        if run not in self._to_run:
            name = REPORT if run.file_name == RESULT and run.has(REPORT) else run.file_name
            self._to_run[run] = self.to_file(run, name) or self._to(run.files)
        return self._to_run[run]

    def _to(self, files: Files, name: str = "") -> str:
        return f"./{quote(os.fsencode(self._way_to(files) / name))}"

    def _way_to(self, files: Files) -> Path:
        if files.path not in self._ways:
            self._ways[files.path] = Path(os.path.relpath(files.path.resolve(), self.folder.resolve()))
        return self._ways[files.path]
