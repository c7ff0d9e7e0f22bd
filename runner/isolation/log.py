"""What a worker prints goes through a pipe, so that secrets are masked before they reach runner.log."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from runner.masking import Secrets

LONGEST_LINE = 2**20
SECONDS_TO_DRAIN = 2


class LogPipe:
    def __init__(self, file: Path, secrets: Secrets) -> None:
        log = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        read_end, self.write_end = os.pipe()
        self._thread = threading.Thread(target=_copy, args=(read_end, log, secrets), daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """Once the worker is dead. A process that left its group may still hold the pipe open."""
        self._thread.join(SECONDS_TO_DRAIN)


def _copy(read_end: int, log: int, secrets: Secrets) -> None:
    with os.fdopen(read_end, "rb") as pipe, os.fdopen(log, "ab", buffering=0) as file:
        while line := pipe.readline(LONGEST_LINE):
            # On a full disk the pipe must still be emptied, or the worker would block.
            with suppress(OSError):
                file.write(secrets.mask_bytes(line))
