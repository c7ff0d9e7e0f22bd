"""Temporary folders that do not outlast a killed run: the next run removes those whose owner is dead."""

import fcntl
import os
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

KEPT_SUFFIX = ".kept"
DAYS_KEPT = 7


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A private folder in `parent` or the system's temporary folder, removed on the way out.

    Its owner holds a lock on it, which the kernel drops when the owner dies.
    """
    # A lock on a folder is not seen by other hosts that share the file system, so each host removes only its own.
    prefix = f"{'.' if parent else ''}mfu-runner-scratch-{zlib.crc32(socket.gethostname().encode()):08x}-"
    parent = parent or Path(tempfile.gettempdir())
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError):
            _remove_if_abandoned(folder)
    folder, descriptor = _new_locked_folder(parent, prefix)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def keep_for_a_while(folder: Path) -> Path:
    """Let a scratch folder outlive its owner by DAYS_KEPT, under the name that is returned."""
    folder.touch()
    return folder.rename(folder.with_name(folder.name + KEPT_SUFFIX))


def _new_locked_folder(parent: Path, prefix: str) -> tuple[Path, int]:
    # Until it is locked, another run may take it for abandoned.
    while True:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            # Where the file system has no locks, no other run gets one either.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            if folder.exists():
                return folder, descriptor
            os.close(descriptor)


def _remove_if_abandoned(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(descriptor)
        is_kept = folder.suffix == KEPT_SUFFIX and time.time() - status.st_mtime < DAYS_KEPT * 86_400
        if status.st_uid == os.getuid() and not is_kept:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(descriptor)
