"""One run at a time times on a device, across every sweep and launcher of the host."""

import fcntl
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runner.errors import InputError

VARIABLE = "MFU_RUNNER_LOCK_DIR"
WAITING = "waiting for another run to finish timing on this device"

log = logging.getLogger(__name__)
"""A worker passes on each record's `is_waiting`, which stops the clock of `timeout`, or `is_timing`."""


def lock_folder() -> Path:
    if not (named := os.environ.get(VARIABLE)):
        # Not TMPDIR, which schedulers set for each job: all users of the device must meet at one file.
        return Path("/tmp" if Path("/tmp").is_dir() else tempfile.gettempdir())
    folder = Path(named).expanduser()
    # Making it here would hide a mount that is missing, and each container would have a lock of its own.
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        problem = "cannot be written" if folder.is_dir() else "is not a folder"
        raise InputError(f"{VARIABLE}={named} {problem}. Make it a folder that every run can write, or unset it.")
    return folder


@contextmanager
def timing_lock(identity: str, say: Callable[[str], None]) -> Iterator[None]:
    """The kernel drops the lock when its holder dies, so a killed run blocks nobody."""
    descriptor = _open(lock_folder() / f"mfu-runner-{identity}.lock")
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(WAITING)
            log.info("Waiting for the lock of %s", identity, extra={"is_waiting": True})
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            log.info("Got the lock of %s", identity, extra={"is_waiting": False})
            say("")
        log.debug("Timing on %s", identity, extra={"is_timing": True})
        yield
    finally:
        # A child forked meanwhile shares the descriptor, so closing alone would not release it.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
        log.debug("Done timing on %s", identity, extra={"is_timing": False})


def _open(path: Path) -> int:
    try:
        # Linux refuses O_CREAT on another user's file in a sticky folder, and reading is enough to lock.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | (0 if path.exists() else os.O_CREAT), 0o644)
    except OSError as error:
        raise InputError(
            f"Cannot open the lock {path}: {error.strerror}. Name another folder in {VARIABLE}."
        ) from error
    # Other users must be able to read it, whatever our umask.
    with suppress(OSError):
        os.fchmod(descriptor, 0o644)
    return descriptor
