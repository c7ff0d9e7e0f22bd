"""The parent's side of the warm servers: start them when needed, ask them for workers, and end them."""

import atexit
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import psutil

from runner.errors import InterruptedRunError, RunError
from runner.isolation.log import LogPipe
from runner.isolation.server import Survey
from runner.pipeline.executor import Job

MOST_IDLE_SERVERS = 3
# Set when a run is asked to stop, such as by Ctrl-C. It is an event because runs wait in several threads.
STOP = threading.Event()

BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from runner.isolation.server import main; "
    "main(*map(int, sys.argv[2:]))"
)
# Without the first, asking whether there is a GPU makes it unusable in a forked child. A download bar is a thread.
FORK_FRIENDLY = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}


class ServerProcess:
    def __init__(self, environment: dict[str, str]) -> None:
        self.control, theirs = Pipe()
        read_end, self._lifeline = os.pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self._exit_codes: dict[int, int] = {}
        self.workers = 0
        passed = (theirs.fileno(), read_end)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", BOOT, json.dumps(sys.path), *map(str, passed)],
            env=environment,
            pass_fds=passed,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        theirs.close()
        os.close(read_end)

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
        if not self.control.closed:
            kill_group(self.process.pid)
            self.process.wait()
            os.close(self._lifeline)
            self.control.close()
            self._output.close()


@dataclass
class Worker:
    pid: int
    events: Connection
    server: ServerProcess
    log: LogPipe

    def interrupt(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGINT)

    def has_died(self) -> bool:
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def end(self) -> int:
        """Kill what is left of it, compile workers included, and give its exit code."""
        kill_group(self.pid)
        code = self.server.exit_code_of(self.pid)
        self.events.close()
        self.server.workers -= 1
        if self.pid == self.server.process.pid:
            self.server.close()
        self.log.drain()
        return code


class Pool:
    """A server for each environment, since variables that torch reads at import do nothing after a fork."""

    def __init__(self) -> None:
        self._servers: dict[str, ServerProcess] = {}
        # Environments in which the stages' imports made forking unsafe. Their workers do those imports themselves.
        self._lean: set[str] = set()
        self._lock = threading.RLock()

    def warm_ahead(self, job: Job) -> None:
        """Let the server import while the caller goes on. Whatever fails here fails again in `survey`."""

        def warm() -> None:
            with suppress(RunError):
                self.survey(job)

        threading.Thread(target=warm, daemon=True).start()

    def survey(self, job: Job) -> Survey:
        with self._lock:
            key, server = self._server_for(job)
            try:
                survey: Survey = server.ask("warm", job.plan, key not in self._lean)
            except RunError:
                if not server.workers:
                    self._servers.pop(key).close()
                raise
            return survey

    def start(self, job: Job, log_file: Path) -> Worker:
        with self._lock:
            can_fork = self.survey(job).can_fork
            key, server = self._server_for(job)
            if not can_fork:
                # The server becomes the worker. One that still has workers to look after cannot.
                self._lean.add(key)
                del self._servers[key]
                if server.workers:
                    return self.start(job, log_file)
            ours, theirs = Pipe()
            log = LogPipe(log_file, job.plan.secrets)
            with theirs, os.fdopen(log.write_end, "wb"):
                pid = server.ask("start", job, can_fork, handles=(theirs.fileno(), log.write_end))
            server.workers += 1
            return Worker(pid, ours, server, log)

    def _server_for(self, job: Job) -> tuple[str, ServerProcess]:
        wanted = {**FORK_FRIENDLY, **job.exported, **job.plan.environment()}
        environment = {name: value for name, value in wanted.items() if value is not None}
        key = json.dumps([environment, job.plan.settings.device, str(Path.cwd()), sys.path], sort_keys=True)
        server = self._servers.pop(key, None)
        if server is None or server.process.poll() is not None:
            idle = [old for old, other in self._servers.items() if not other.workers]
            for old in idle[: max(0, len(idle) + 1 - MOST_IDLE_SERVERS)]:
                self._servers.pop(old).close()
            server = ServerProcess(environment)
        self._servers[key] = server
        return key, server

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()


@cache
def shared_pool() -> Pool:
    """One for the process, made on first use, so that it works inside any launcher's job."""
    pool = Pool()
    atexit.register(pool.close)
    return pool


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
