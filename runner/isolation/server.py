"""The warm server: it imports once, touches no device, and forks a worker for each job."""

import os
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from runner.devices.detect import find_kind
from runner.errors import RunError, describe
from runner.garbage import collections_paused, freeze
from runner.isolation.lifeline import guard_group
from runner.isolation.worker import leave, work
from runner.pipeline.executor import Job, warm_up
from runner.pipeline.plan import Plan
from runner.pipeline.watch import Watch
from runner.results import provenance

SECONDS_BETWEEN_REAPS = 0.01
SECONDS_FOR_TRIAL_FORK = 20


@dataclass(frozen=True)
class Survey:
    """What a warm server knows of this machine."""

    kind: str
    devices: int
    can_fork: bool
    ever_forks: bool


class Server:
    def __init__(self, control: Connection, lifeline: int) -> None:
        self.control, self.lifeline = control, lifeline
        self.watch = Watch()
        self.workers: set[int] = set()
        self.tried_fork_with = (0, False)
        self.last_survey: tuple[object, Survey | RunError] | None = None

    def serve(self) -> NoReturn:
        while True:
            self._reap()
            if self.control.poll(SECONDS_BETWEEN_REAPS if self.workers else None):
                try:
                    request, *arguments = self.control.recv()
                except EOFError:
                    leave(0)
                if request == "warm ahead":
                    self._survey(*arguments)
                else:
                    self.control.send(self._survey(*arguments) if request == "warm" else self._start(*arguments))

    def _survey(self, plan: Plan, stages_too: bool) -> Survey | RunError:
        """Each worker of a run, and most points of a sweep, ask the same."""
        asked = plan.stages, plan.settings.device, stages_too
        if not self.last_survey or self.last_survey[0] != asked:
            self.last_survey = asked, self._warm(plan, stages_too)
        return self.last_survey[1]

    @collections_paused()
    def _warm(self, plan: Plan, stages_too: bool) -> Survey | RunError:
        try:
            warm_up(plan, self.watch, stages_too=stages_too)
            kind = find_kind(plan.settings.device)
        except RunError as error:
            return error
        except Exception as error:
            traceback.print_exc()
            return RunError(describe(error))
        # Workers run the user's modules that are loaded here, however their files change later.
        provenance.user_sources()
        # Else each worker's first collection would copy, page by page, the memory that it shares with us.
        freeze()
        can_fork = kind.ever_forks and kind.can_fork() and self._fork_is_safe()
        return Survey(kind.kind, kind.count(), can_fork, kind.ever_forks)

    def _fork_is_safe(self) -> bool:
        """A thread may hold a lock at the fork, and a child hangs in OpenMP if its parent has used that."""
        if self.tried_fork_with[0] != len(sys.modules):
            self.tried_fork_with = len(sys.modules), threading.active_count() == 1 and _trial_fork_computes()
        return self.tried_fork_with[1]

    def _start(self, job: Job, can_fork: bool) -> int:
        events, log = Connection(recv_handle(self.control)), recv_handle(self.control)
        os.set_inheritable(events.fileno(), False)
        if not can_fork:
            self.control.send(os.getpid())
            work(job, log, events, self.watch.imports)
            leave(0)
        sys.stdout.flush()
        if pid := os.fork():
            # Both sides set the group, so that it exists before either goes on.
            os.setpgid(pid, pid)
            events.close()
            os.close(log)
            self.workers.add(pid)
            return pid
        try:
            os.setpgid(0, 0)
            guard_group(self.lifeline)
            self.control.close()
            work(job, log, events, self.watch.imports)
        except BaseException:
            traceback.print_exc()
            leave(1)
        return leave(0)

    def _reap(self) -> None:
        for pid in list(self.workers):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self.workers.remove(pid)
                self.control.send(("ended", pid, os.waitstatus_to_exitcode(status)))


def _trial_fork_computes() -> bool:
    import torch

    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(SECONDS_FOR_TRIAL_FORK)
    try:
        torch.ones(1 << 20).exp()
        os._exit(0)
    finally:
        os._exit(1)


def main(control: int, lifeline: int) -> NoReturn:
    guard_group(lifeline)
    for descriptor in (control, lifeline):
        os.set_inheritable(descriptor, False)
    Server(Connection(control), lifeline).serve()
