"""What a sweep's submitter and its jobs tell each other, as files in the sweep's folder."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from uuid import uuid4

import msgspec

from runner.results.store import write_json, write_text
from runner.sweep.summary import set_aside


@dataclass
class Entry:
    index: int
    folder: str
    overrides: list[str]


@dataclass
class JobState:
    status: Literal["running", "finished", "cancelled"] = "running"
    point: Entry | None = None
    """The last that it took."""
    had_earlier_points: bool = False


class Queue:
    """A job claims a point by making a file that only one can make. A second file says that the point is done."""

    def __init__(self, sweep_folder: Path) -> None:
        self.sweep_folder, self.folder = sweep_folder, sweep_folder / ".submitit" / "queue"
        self._claims, self._done, self._jobs = (self.folder / name for name in ("claims", "done", "jobs"))
        for folder in (self._claims, self._done, self._jobs):
            folder.mkdir(parents=True, exist_ok=True)

    def offer(self, entries: list[Entry]) -> Path:
        write_json(path := self.folder / f"points_{uuid4().hex}.json", entries)
        return path

    def offered_in(self, path: Path) -> list[Entry]:
        return msgspec.json.decode(path.read_bytes(), type=list[Entry])

    def claim(self, point: str, job: str) -> bool:
        with suppress(FileExistsError), (self._claims / point).open("x") as file:
            return bool(file.write(job))
        return False

    def holder_of(self, point: str) -> str | None:
        """Empty for the moment between making a claim and writing it."""
        with suppress(FileNotFoundError):
            return (self._claims / point).read_text()
        return None

    def holders(self) -> dict[str, str | None]:
        """The job of each point that is claimed and not done."""
        return {point: self.holder_of(point) for point in self.claimed() - self.done()}

    def release(self, point: str) -> None:
        """Let any job run the point anew."""
        if (self.sweep_folder / point).exists():
            set_aside(self.sweep_folder / point)
        (self._done / point).unlink(missing_ok=True)
        (self._claims / point).unlink(missing_ok=True)

    def finish(self, point: str, problem: str | None) -> None:
        write_text(self._done / point, problem or "")

    def problem_of(self, point: str) -> str | None:
        return (self._done / point).read_text() or None

    def claimed(self) -> set[str]:
        return _names_in(self._claims)

    def done(self) -> set[str]:
        return _names_in(self._done)

    def refresh(self) -> None:
        """NFS lists a folder from a cache, which a write from this host clears."""
        for folder in (self._claims, self._done, self._jobs):
            (folder / ".fresh.tmp").touch()
            (folder / ".fresh.tmp").unlink()

    def note_submitted(self, jobs: list[str]) -> None:
        with (self.folder / "submitted").open("a") as file:
            print(*jobs, file=file)

    def jobs(self) -> set[str]:
        """A submitter may die before it notes a job, which then notes itself."""
        submitted = self.folder / "submitted"
        return {*(submitted.read_text().split() if submitted.exists() else ()), *_names_in(self._jobs)}

    def note_state(self, job: str, state: JobState) -> None:
        write_json(self._jobs / job, state)

    def state_of(self, job: str) -> JobState | None:
        with suppress(FileNotFoundError):
            return msgspec.json.decode((self._jobs / job).read_bytes(), type=JobState)
        return None


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if not path.match(".*.tmp")}
