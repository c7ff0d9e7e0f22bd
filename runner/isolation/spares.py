"""Where nothing forks, the servers of later workers import ahead. They stand still while any worker times."""

import os
import signal
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass

from runner.isolation.lifeline import guard_from_outside
from runner.isolation.server_process import ServerProcess
from runner.pipeline.plan import Plan

# Each holds about a gigabyte of host memory.
MOST_SPARES = 4


@dataclass
class Spare:
    key: str
    server: ServerProcess
    guard: subprocess.Popen[bytes]

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.server.process.pid, number)

    def release(self) -> ServerProcess:
        self.send(signal.SIGCONT)
        self.guard.kill()
        self.guard.communicate()
        return self.server


class Spares:
    def __init__(self) -> None:
        self._most = min(MOST_SPARES, max(1, len(os.sched_getaffinity(0)) // 2))
        self._spares: list[Spare] = []
        self._timing: set[int] = set()
        self._lock = threading.Lock()

    def top_up(self, key: str, environment: dict[str, str], plan: Plan, wanted: int) -> None:
        with self._lock:
            while len(self._spares) < min(wanted, self._most):
                server = ServerProcess(environment)
                server.warm_ahead(plan)
                self._spares.append(Spare(key, server, guard_from_outside(server.process.pid)))
                if self._timing:
                    self._spares[-1].send(signal.SIGSTOP)

    def take(self, key: str) -> ServerProcess | None:
        """The oldest for this environment. With none, another's makes room, since a sweep may have moved on."""
        with self._lock:
            if not self._spares:
                return None
            spare = next((spare for spare in self._spares if spare.key == key), self._spares[0])
            self._spares.remove(spare)
            server = spare.release()
            if spare.key == key and server.process.poll() is None:
                return server
            server.close()
            return None

    def note_timing(self, worker: int, is_timing: bool) -> None:
        with self._lock:
            (self._timing.add if is_timing else self._timing.discard)(worker)
            for spare in self._spares:
                spare.send(signal.SIGSTOP if self._timing else signal.SIGCONT)

    def close(self) -> None:
        with self._lock:
            while self._spares:
                self._spares.pop().release().close()
