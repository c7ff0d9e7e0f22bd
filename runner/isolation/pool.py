"""The parent's side of the warm servers: start them when needed, ask them for workers, and end them."""

import atexit
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from runner.errors import RunError
from runner.isolation.log import LogPipe
from runner.isolation.server import Survey
from runner.isolation.server_process import ServerProcess, kill_group
from runner.isolation.spares import Spares
from runner.pipeline.executor import Job

MOST_IDLE_SERVERS = 3
# Without the first, asking whether there is a GPU makes it unusable in a forked child. A download bar is a thread.
FORK_FRIENDLY = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}


@dataclass
class Worker:
    pid: int
    events: Connection
    server: ServerProcess
    log: LogPipe
    spares: Spares

    def note_timing(self, is_timing: bool) -> None:
        """It waits for our answer before it starts to time."""
        self.spares.note_timing(self.pid, is_timing)
        if is_timing:
            with suppress(OSError):
                self.events.send("go")

    def stand_still_during(self, wait: Callable[[], object]) -> None:
        """It waits for the answer. Its threads would still spin, or load ahead, while another process times."""
        self._send(signal.SIGSTOP)
        answer = wait()
        self._send(signal.SIGCONT)
        with suppress(OSError):
            self.events.send(answer)

    def interrupt(self) -> None:
        self._send(signal.SIGINT)

    def _send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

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
        self.spares.note_timing(self.pid, False)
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
        self._never_fork: set[str] = set()
        self._spares = Spares()
        self._lock = threading.RLock()

    def warm_ahead(self, job: Job) -> None:
        """Let the server import while the caller goes on. `survey` raises whatever fails."""
        with self._lock:
            self._server_for(job)[1].warm_ahead(job.plan)

    def survey(self, job: Job) -> Survey:
        with self._lock:
            key, server = self._server_for(job)
            try:
                survey: Survey = server.ask("warm", job.plan, key not in self._lean)
            except RunError:
                if not server.workers:
                    # The command may have closed the pool while a point's thread waited here.
                    self._servers.pop(key, server).close()
                raise
            if not survey.ever_forks:
                self._never_fork.add(key)
                self._spares.top_up(key, job.environment(FORK_FRIENDLY), job.plan, job.followers)
            return survey

    def start(self, job: Job, log_file: Path) -> Worker:
        with self._lock:
            can_fork = self.survey(job).can_fork
            key, server = self._server_for(job)
            if not can_fork:
                # The server becomes the worker. One that still has workers to look after cannot.
                self._lean |= {key} - self._never_fork
                del self._servers[key]
                if server.workers:
                    return self.start(job, log_file)
            ours, theirs = Pipe()
            log = LogPipe(log_file, job.plan.secrets)
            with theirs, os.fdopen(log.write_end, "wb"):
                pid = server.ask("start", job, can_fork, handles=(theirs.fileno(), log.write_end))
            server.workers += 1
            return Worker(pid, ours, server, log, self._spares)

    def _server_for(self, job: Job) -> tuple[str, ServerProcess]:
        environment = job.environment(FORK_FRIENDLY)
        traits = json.dumps([environment, job.plan.settings.device, str(Path.cwd()), sys.path], sort_keys=True)
        # A digest, so that no error can quote the environment's secrets.
        key = sha256(traits.encode()).hexdigest()
        server = self._servers.pop(key, None)
        if server is None or server.process.poll() is not None:
            idle = [old for old, other in self._servers.items() if not other.workers]
            for old in idle[: max(0, len(idle) + 1 - MOST_IDLE_SERVERS)]:
                self._servers.pop(old).close()
            server = self._spares.take(key) or ServerProcess(environment)
            if key in self._never_fork:
                self._spares.top_up(key, environment, job.plan, job.followers)
        self._servers[key] = server
        return key, server

    def close(self) -> None:
        self._spares.close()
        while self._servers:
            self._servers.popitem()[1].close()


@cache
def shared_pool() -> Pool:
    """One for the process, made on first use, so that it works inside any launcher's job."""
    pool = Pool()
    atexit.register(pool.close)
    return pool
