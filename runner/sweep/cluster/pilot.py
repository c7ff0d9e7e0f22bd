"""What each job runs: it takes points from the queue until none is left."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.utils import JobStatus
from submitit import JobEnvironment
from submitit.core.utils import UncompletedJobError
from submitit.helpers import Checkpointable

from runner.errors import describe
from runner.isolation.server_process import STOP
from runner.launch import stop_on_signals
from runner.sweep.cluster.queue import Entry, JobState, Queue
from runner.sweep.summary import result_in, set_aside

SECONDS_BETWEEN_LOOKS = 0.2
TOO_LONG = "The job's time limit ended it. Resume the sweep with a higher hydra.launcher.timeout_min."


@dataclass
class Pilot(Checkpointable):
    """It is pickled to other hosts, and again when its job is requeued."""

    queue: Queue
    offer: Path
    launcher: Any
    """Hydra's, which runs one point when called."""
    hydra_state: Any

    def __call__(self) -> None:
        environment = JobEnvironment()
        job = environment.job_id
        with stop_on_signals():
            if environment.global_rank:
                self._follow(job)
                return
            held = self._held_by(job)
            self.queue.note_state(job, state := JobState(point=held))
            try:
                if held:
                    self._run_again(held)
                self._take_points(job, state, is_packed=environment.num_tasks == 1)
            except UncompletedJobError:
                self._leave_at_time_limit(job)
                raise
            self.queue.note_state(job, JobState("cancelled" if STOP.is_set() else "finished", state.point))

    def _held_by(self, job: str) -> Entry | None:
        state = self.queue.state_of(job)
        point = state.point if state else None
        is_held = point and self.queue.holder_of(point.folder) == job and point.folder not in self.queue.done()
        return point if is_held else None

    def _run_again(self, entry: Entry) -> None:
        """The point that this job held when it was requeued."""
        folder = self.queue.sweep_folder / entry.folder
        if (result := result_in(folder)) and result.status == "ok":
            self.queue.finish(entry.folder, None)
            return
        if folder.exists():
            set_aside(folder)
        self._run_claimed(entry)

    def _take_points(self, job: str, state: JobState, *, is_packed: bool) -> None:
        entries = self.queue.offered_in(self.offer)
        for position, entry in enumerate(entries, 1):
            if STOP.is_set() or (state.point and not is_packed):
                return
            if self.queue.claim(entry.folder, job):
                self.launcher.task_function.points_left = 1 + is_packed * (len(entries) - position)
                state.had_earlier_points, state.point = state.point is not None, entry
                self.queue.note_state(job, state)
                self._run_claimed(entry)

    def _run_claimed(self, entry: Entry) -> None:
        problem = self._run(entry)
        # Pre-emption begins as `scancel` does, so the job keeps its claim in case it comes back.
        if not STOP.is_set():
            self.queue.finish(entry.folder, problem)

    def _leave_at_time_limit(self, job: str) -> None:
        """Every point gets one try with the whole time limit."""
        state, held = self.queue.state_of(job), self._held_by(job)
        if state and held and state.had_earlier_points:
            self.queue.release(held.folder)
        elif held:
            self.queue.finish(held.folder, TOO_LONG)

    def _follow(self, job: str) -> None:
        """A later task of a job is a rank of the one point that the first task takes."""
        while not STOP.wait(SECONDS_BETWEEN_LOOKS):
            if (state := self.queue.state_of(job)) and state.status == "finished":
                return
            if held := self._held_by(job):
                self._run(held)
                return

    def _run(self, entry: Entry) -> str | None:
        """What kept the point from running."""
        try:
            returned = self.launcher(entry.overrides, "hydra.sweep.dir", entry.index, "", self.hydra_state)
            if returned.status == JobStatus.FAILED:
                raise returned._return_value
        except UncompletedJobError:
            raise
        except Exception as error:
            return describe(error)
        return None
