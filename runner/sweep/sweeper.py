"""Our Hydra sweeper: it composes points lazily, hands them to any launcher, and goes on past failures."""

import errno
import shlex
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from runner.config.quoting import literal, quote
from runner.errors import RunError, describe
from runner.isolation.server_process import STOP
from runner.masking import Secrets
from runner.sweep.ahead import ComposingAhead
from runner.sweep.cluster.queue import Entry
from runner.sweep.display import SweepDisplay
from runner.sweep.grid import Grid, Point
from runner.sweep.summary import Row, read_row
from runner.sweep.tasks import LocalTask

if TYPE_CHECKING:
    from runner.sweep.cluster.submitter import Submitter

# Under Slurm's usual limit on the size of a job array.
CLUSTER_BATCH = 1000
POINTS_COMPOSED_AHEAD = 16
"""They take less time than importing torch."""


def is_local(config: DictConfig) -> bool:
    return str(config.hydra.launcher._target_).endswith(".BasicLauncher")


def resume_command(folder: Path) -> str:
    return shlex.join(["python", "-m", "runner", "resume", str(folder)])


class PointSweeper(Sweeper):
    def __init__(self, grid: Grid, folder: Path, display: SweepDisplay) -> None:
        self.grid, self.folder, self.display = grid, folder, display
        self.rows: dict[int, Row] = {}
        self.sources: dict[str, str | None] = {}
        """The digest of each of the user's files, as the first point to load it found it."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._ahead = ComposingAhead(hydra_context.config_loader)
        if is_local(config):
            hydra_context = HydraContext(cast(ConfigLoader, self._ahead), hydra_context.callbacks)
        self.config, self.hydra_context, self.task = config, hydra_context, task_function
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)
        self.cluster: Submitter | None = None
        if "hydra_submitit_launcher" in config.hydra.launcher._target_:
            from runner.sweep.cluster import submitter

            self.cluster = submitter.Submitter(self.launcher, self.folder)
        self.batch_size = config.hydra.sweeper.max_batch_size or (1 if is_local(config) else CLUSTER_BATCH)

    def compose_first_points(self) -> None:
        assert self.config
        for index in range(min(self.grid.size, POINTS_COMPOSED_AHEAD)):
            self._ahead.compose(self.config, self._overrides_of(self.grid.point(index)))

    def sweep(self, arguments: list[str]) -> None:
        """Run each point of the grid that has no row yet."""
        self.run_points(self.grid.point(index) for index in range(self.grid.size) if index not in self.rows)

    def run_points(self, points: Iterable[Point]) -> None:
        for row in self.launch(points):
            self.rows[row.point.index] = row
            self.display.finished(row)

    def launch(self, points: Iterable[Point]) -> Iterator[Row]:
        waiting = iter(points)
        launched: list[tuple[Point, str | None]] = []
        while not STOP.is_set() and (batch := list(islice(waiting, self.batch_size))):
            if self.cluster:
                by_folder = {point.folder: point for point in batch}
                entries = [Entry(point.index, point.folder, self._overrides_of(point)) for point in batch]
                yield from (self.read_row(by_folder[folder], problem) for folder, problem in self.cluster.run(entries))
                continue
            launched += zip(batch, self._launch_batch(batch), strict=True)
            running = self.task.running if isinstance(self.task, LocalTask) else set()
            yield from (self.read_row(*entry) for entry in launched if entry[0].folder not in running)
            launched = [entry for entry in launched if entry[0].folder in running]
        if isinstance(self.task, LocalTask):
            self.task.wait_until_at_most(0)
        yield from (self.read_row(*entry) for entry in launched)

    def read_row(self, point: Point, problem: str | None = None) -> Row:
        problem = problem and Secrets().learn_arguments(point.overrides).mask(problem)
        return read_row(self.folder, point, self.sources, problem)

    def _overrides_of(self, point: Point) -> list[str]:
        where = [f"hydra.sweep.dir={quote(literal(str(self.folder)))}", f"hydra.sweep.subdir={quote(point.folder)}"]
        return [*point.overrides, *where, "hydra.output_subdir=null"]

    def _launch_batch(self, batch: list[Point]) -> list[str | None]:
        """For each point, what kept the launcher from running it."""
        assert self.launcher
        jobs = [self._overrides_of(point) for point in batch]
        try:
            returned = self.launcher.launch(jobs, initial_job_idx=batch[0].index)
        except Exception as error:
            return [self._problem(error)] * len(batch)
        return [self._problem(job._return_value) if job.status == JobStatus.FAILED else None for job in returned]

    def _problem(self, error: BaseException) -> str:
        causes = (error, error.__cause__)
        if any(isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT) for cause in causes):
            raise RunError(
                f"The disk is full. Finished points are kept: free some space, then `{resume_command(self.folder)}`."
            )
        return describe(error)
