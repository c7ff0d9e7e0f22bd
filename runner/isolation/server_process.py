"""The parent's handle on one warm server."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from runner.errors import InterruptedRunError, RunError
from runner.new_python import calling
from runner.pipeline.plan import Plan

# Set when a run is asked to stop, such as by Ctrl-C. It is an event because runs wait in several threads.
STOP = threading.Event()


class ServerProcess:
    def __init__(self, environment: dict[str, str]) -> None:
        self.control, theirs = Pipe()
        read_end, self._lifeline = os.pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self._exit_codes: dict[int, int] = {}
        self.workers, self._is_closed = 0, False
        passed = (theirs.fileno(), read_end)
        self.process = subprocess.Popen(
            [sys.executable, *calling("runner.isolation.server", f"main{passed}")],
            env=environment,
            pass_fds=passed,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        theirs.close()
        os.close(read_end)

    def warm_ahead(self, plan: Plan) -> None:
        """It imports while we go on, and sends no answer."""
        with suppress(OSError):
            self.control.send(("warm ahead", plan, True))

    def ask(self, *request: object, handles: Sequence[int] = ()) -> Any:
        with self._lock:
            try:
                self.control.send(request)
                for handle in handles:
                    send_handle(self.control, handle, self.process.pid)
                while (reply := self._receive()) is None:
                    if STOP.is_set():
                        self.close()
                        raise InterruptedRunError
            except (EOFError, OSError) as error:
                # Another thread ended it, as the command does when it exits.
                if self._is_closed:
                    raise InterruptedRunError from error
                raise RunError(f"Importing torch and the stages killed the process: {self._last_words()}") from error
        if isinstance(reply, RunError):
            raise reply
        return reply

    def _receive(self) -> Any:
        message = self.control.recv() if self.control.poll(0.02) else None
        if isinstance(message, tuple):
            _, pid, self._exit_codes[pid] = message
            return None
        return message

    def exit_code_of(self, pid: int) -> int:
        """Of a worker that has ended or been killed."""
        if pid == self.process.pid:
            return self.process.wait()
        with self._lock, suppress(EOFError, OSError):
            while pid not in self._exit_codes:
                self._receive()
        return self._exit_codes.pop(pid, -signal.SIGKILL)

    def _last_words(self) -> str:
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"exit code {self.process.wait()}"

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            kill_group(self.process.pid)
            self.process.wait()
            os.close(self._lifeline)
            self.control.close()
            self._output.close()


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
