"""The submitter's side: keep jobs at the queue, and tell of each point as it ends. The jobs do not need it."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import SlurmLauncher

from runner.isolation.server_process import STOP
from runner.sweep.cluster.pilot import Pilot
from runner.sweep.cluster.queue import Entry, Queue
from runner.sweep.cluster.schedulers import Local, Scheduler, Slurm

SECONDS_BETWEEN_LOOKS = 0.25
# The scheduler is asked less often as the sweep goes on, since its controller serves the whole cluster.
PAUSE_OF_ELAPSED = 0.05

Ending = tuple[str, str | None]
"""A point's folder, and what kept it from finishing."""


class Submitter:
    def __init__(self, launcher: Any, sweep_folder: Path) -> None:
        self.launcher, self.sweep_folder = launcher, sweep_folder
        self.scheduler: Scheduler = (Slurm if isinstance(launcher, SlurmLauncher) else Local)(launcher.params)
        self.jobs: set[str] = set()
        """Those that were alive at the last look."""

    @property
    def queue(self) -> Queue:
        return Queue(self.sweep_folder)

    def adopt_jobs(self) -> set[str]:
        """Take over those of an earlier submitter, and give the points that they are running."""
        queue = self.queue
        self.jobs = self.scheduler.alive(queue.jobs())
        return {point for point, job in queue.holders().items() if job in self.jobs or (not job and self.jobs)}

    def run(self, entries: list[Entry]) -> Iterator[Ending]:
        queue, left = self.queue, {entry.folder for entry in entries}
        # These were claimed before, and their folders have been set aside so that they run again.
        claimed = left & queue.claimed()
        running = {point for point, job in queue.holders().items() if job in self.jobs}
        for point in claimed - running:
            if not (self.sweep_folder / point).exists():
                queue.release(point)
        pilot = Pilot(queue, queue.offer(entries), self.launcher, Singleton.get_state())
        try:
            yield from self._watch(queue, pilot, left)
        except KeyboardInterrupt:
            self.scheduler.cancel(self.jobs, running_too=True)
            raise
        self.scheduler.cancel(self.jobs, running_too=False)
        self.jobs.clear()

    def _watch(self, queue: Queue, pilot: Pilot, left: set[str]) -> Iterator[Ending]:
        wanted, failure = max(1, self.scheduler.most_jobs() - len(self.jobs)), None
        started = time.monotonic()
        while left:
            lost = self._lost_jobs(queue, left)
            for job in lost:
                state = queue.state_of(job)
                # One that was cancelled or got nowhere is not replaced.
                wanted += bool(state and (state.status == "finished" or (state.status == "running" and state.point)))
                if not state and self.scheduler.log_of(job).exists():
                    failure = f"Job {job} ended before it could start. See {self.scheduler.log_of(job)}."
            yield from self._endings(queue, left, lost)
            if count := min(wanted, len(left - queue.claimed())):
                queue.note_submitted(submitted := self.scheduler.submit(pilot, count))
                self.jobs.update(submitted)
            wanted = 0
            if left and not self.jobs:
                if failure:
                    yield from ((point, failure) for point in sorted(left))
                else:
                    STOP.set()
                return
            now = time.monotonic()
            next_question = now + min(self.scheduler.longest_pause, max(1, PAUSE_OF_ELAPSED * (now - started)))
            while left and time.monotonic() < next_question:
                time.sleep(SECONDS_BETWEEN_LOOKS)
                yield from self._endings(queue, left, set())

    def _lost_jobs(self, queue: Queue, left: set[str]) -> set[str]:
        # A submitter that died may have left a job that it never noted.
        self.jobs |= {job for point, job in queue.holders().items() if job and point in left}
        lost = self.jobs - self.scheduler.alive(self.jobs)
        self.jobs -= lost
        queue.refresh()
        return lost

    def _endings(self, queue: Queue, left: set[str], lost: set[str]) -> Iterator[Ending]:
        """It takes them out of `left`."""
        endings = {point: queue.problem_of(point) for point in left & queue.done()}
        for point, job in queue.holders().items() if lost else ():
            if point in left and job in lost:
                endings[point] = f"Job {job} ended in the middle of this point. See {self.scheduler.log_of(job)}."
        left.difference_update(endings)
        yield from sorted(endings.items())
