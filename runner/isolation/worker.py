"""A worker: one part of one run, in a process that ends with it."""

import faulthandler
import logging
import os
import sys
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from runner.pipeline.executor import Executor, Job
from runner.results.result import Result

LOG_FORMAT = "[%(asctime)s][%(name)s][%(levelname)s] - %(message)s"


class _ToParent(logging.Handler):
    """Warnings, and the start and end of each wait for the device and of each timing."""

    def __init__(self, events: Connection) -> None:
        super().__init__()
        self.events = events

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self.events.send(("warning", record.getMessage()))
        elif hasattr(record, "is_waiting"):
            self.events.send(("waiting", record.is_waiting))
        elif hasattr(record, "is_timing"):
            self.events.send(("timing", record.is_timing))
            if record.is_timing:
                self.events.recv()


def work(job: Job, log: int, events: Connection, imports: list[dict[str, Any]]) -> None:
    """`imports` is what the server's imports changed before this process began."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.close(log)
    faulthandler.enable()
    logging.basicConfig(format=LOG_FORMAT, level=logging.INFO, force=True)
    logging.captureWarnings(True)
    logging.getLogger("runner").setLevel(logging.DEBUG)
    logging.getLogger("runner").addHandler(_ToParent(events))

    def publish(records: list[Result]) -> None:
        own, *others = records
        teardown = replace(own.teardown, imports=[*imports, *own.teardown.imports])
        events.send(("records", [replace(own, teardown=teardown), *others]))

    def pass_turn(*wish: object) -> Any:
        events.send(("turn", wish))
        return events.recv()

    Executor(
        job, publish, lambda text: events.send(("progress", text)), pass_turn if job.takes_turns else None
    ).execute()


def leave(status: int) -> NoReturn:
    """A normal exit spends two seconds taking torch apart."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
