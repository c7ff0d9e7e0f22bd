"""Where runs keep what later runs can reuse, and how that stays within a size."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from runner.scratch import scratch_folder

LOCK = ".lock"
"""Its time of change is the folder's last use."""
SIZE = ".bytes"
"""There only while no run uses the folder, so that most folders need not be measured."""


def users_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "mfu-runner"


def keep_newest_files(folder: Path, most: int) -> None:
    """For a cache of small files that are each read in one go. Its reader touches a file that it uses."""
    with suppress(FileNotFoundError):  # another run is doing the same
        for file in sorted(folder.iterdir(), key=lambda file: file.stat().st_mtime)[:-most]:
            file.unlink()


def newest_generation(root: Path, key: str) -> Path:
    """A cache's folders are named `<key>-<generation>`, and a run joins the newest of its key."""
    generations = (folder.name.rpartition("-")[2] for folder in root.glob(f"{key}-*"))
    return root / f"{key}-{max(map(int, filter(str.isdecimal, generations)), default=0)}"


def next_generation(folder: Path) -> Path:
    key, _, generation = folder.name.rpartition("-")
    return folder.with_name(f"{key}-{int(generation) + 1}")


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and keep it from eviction. Any number of runs may use it at once."""
    with ExitStack() as held:
        while True:
            try:
                folder.mkdir(mode=0o700, exist_ok=True)
            except FileExistsError:
                # mkdir finds the folder, and then looks again. It may be evicted between the two.
                if folder.is_symlink():
                    raise
            with suppress(FileNotFoundError):  # evicted just now
                held.enter_context(_locked(folder, exclusive=False))
                break
        (folder / SIZE).unlink(missing_ok=True)
        (folder / LOCK).touch()
        held.callback(_touch, folder / LOCK)
        yield


def evict(folder: Path) -> bool:
    """Remove it, unless a run uses it. It goes whole and at once, since a compiler's files refer to each other."""
    try:
        with scratch_folder(folder.parent) as trash, _locked(folder, exclusive=True):
            folder.rename(trash / folder.name)
    except OSError:
        return not folder.exists()
    return True


def trim(root: Path, most_bytes: float) -> None:
    """Evict the least recently used folders until the rest fit."""
    found = []
    for folder in root.glob("[!.]*"):
        with suppress(OSError):
            if not folder.is_symlink():
                last_use = (folder / LOCK if (folder / LOCK).exists() else folder).stat().st_mtime_ns
                found.append((last_use, folder, _size_of(folder, last_use)))
    excess = sum(size for *_, size in found) - most_bytes
    # One that can never fit goes first, so that it takes no others with it.
    for _, folder, size in sorted(found, key=lambda each: (each[2] <= most_bytes, each[0])):
        if excess <= 0:
            break
        if evict(folder) or size > most_bytes:
            excess -= size
        if size > most_bytes and folder.exists():
            # Runs that overlap would keep it in use for ever, so later ones start a new one.
            with suppress(OSError, ValueError):
                next_generation(folder).mkdir(mode=0o700)


def _size_of(folder: Path, last_use: int) -> int:
    with suppress(OSError, ValueError):
        return int((folder / SIZE).read_text())
    with suppress(OSError), _locked(folder, exclusive=True):
        # Locking may have made the file.
        os.utime(folder / LOCK, ns=(last_use, last_use))
        size = _bytes_on_disk(folder)
        (folder / SIZE).write_text(str(size))
        return size
    return _bytes_on_disk(folder)


def _bytes_on_disk(folder: Path) -> int:
    total = 0
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            with suppress(FileNotFoundError):
                total += 512 * Path(parent, name).lstat().st_blocks
    return total


def _touch(file: Path) -> None:
    with suppress(OSError):
        file.touch()


@contextmanager
def _locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """The exclusive lock does not wait. It is on a file, open for writing, so that other hosts see it over NFS."""
    with (folder / LOCK).open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        except OSError:
            # Where the file system has no locks, the cache is used and never evicted.
            if exclusive:
                raise
        try:
            if not os.path.samestat(os.fstat(file.fileno()), (folder / LOCK).stat()):
                raise FileNotFoundError(folder)
            yield
        finally:
            # A child forked meanwhile shares the descriptor, so closing alone would not release it.
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)
