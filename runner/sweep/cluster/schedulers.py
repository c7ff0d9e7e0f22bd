"""Submit jobs as `hydra.launcher` says, and tell which are still there. submitit would need `sacct` for that."""

import os
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar

import psutil
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from submitit import AutoExecutor
from submitit.core.utils import FailedJobError, JobPaths

from runner.errors import InputError, RunError


class Scheduler(ABC):
    cluster: ClassVar[str]
    """submitit's name for it."""
    longest_pause: ClassVar[float]
    """Seconds between two questions about the jobs."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.tasks_per_job = int(settings["nodes"] * settings["tasks_per_node"])

    @abstractmethod
    def most_jobs(self) -> int: ...

    @abstractmethod
    def alive(self, jobs: Collection[str]) -> set[str]:
        """Those that wait or run."""

    @abstractmethod
    def cancel(self, jobs: Collection[str], *, running_too: bool) -> None: ...

    def submit(self, work: Callable[[], None], count: int) -> list[str]:
        shared = {field.name for field in fields(BaseQueueConf)}
        named = {key if key in shared else f"{self.cluster}_{key}": value for key, value in self.settings.items()}
        at_start = {key: named.pop(key) for key in [f"{self.cluster}_max_num_timeout"] if key in named}
        executor = AutoExecutor(named.pop("submitit_folder"), self.cluster, **at_start)
        executor.update_parameters(**named)
        try:
            return [job.job_id for job in executor.submit_array([work] * count)]
        except FailedJobError as error:
            raise RunError(f"The jobs were not accepted. Check hydra.launcher. {str(error).strip()}") from error

    def log_of(self, job: str) -> Path:
        paths = JobPaths(self.settings["submitit_folder"], job_id=job)
        return paths.stdout if self.settings["stderr_to_stdout"] else paths.stderr


class Slurm(Scheduler):
    cluster, longest_pause = "slurm", 30

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        if not shutil.which("sbatch"):
            raise InputError("There is no sbatch here. Start the sweep on a login node, or leave hydra/launcher out.")

    def most_jobs(self) -> int:
        return int(self.settings["array_parallelism"])

    def alive(self, jobs: Collection[str]) -> set[str]:
        command = ["squeue", "--all", "--noheader", "--array", "--format=%i", f"--user={os.getuid()}"]
        # Such as SQUEUE_PARTITION, which would hide jobs.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        listed = subprocess.run(command, capture_output=True, text=True, env=variables, check=False)
        # A controller that does not answer has lost no job.
        return set(jobs) if listed.returncode else set(jobs).intersection(listed.stdout.split())

    def cancel(self, jobs: Collection[str], *, running_too: bool) -> None:
        # With no job named, scancel would take every job that fits the filter.
        if jobs:
            only_waiting = [] if running_too else ["--state=PENDING"]
            subprocess.run(["scancel", "--quiet", *only_waiting, *jobs], capture_output=True, check=False)


class Local(Scheduler):
    """A job's id is the pid of its controller."""

    cluster, longest_pause = "local", 1

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        if self.tasks_per_job > 1:
            raise InputError("submitit_local runs one task a job. For several ranks, set distributed.ranks.")

    def most_jobs(self) -> int:
        return max(2, len(os.sched_getaffinity(0)) // 2)

    def alive(self, jobs: Collection[str]) -> set[str]:
        return {job for job, _ in self._processes_of(jobs)}

    def cancel(self, jobs: Collection[str], *, running_too: bool) -> None:
        for _, process in self._processes_of(jobs if running_too else ()):
            with suppress(psutil.Error):
                process.terminate()

    def _processes_of(self, jobs: Collection[str]) -> list[tuple[str, psutil.Process]]:
        """A task outlives a controller that is killed."""
        found = []
        for process in psutil.process_iter() if jobs else ():
            with suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if "submitit.local._local" in command:
                    found.append((str(process.pid), process))
                elif "submitit.core._submit" in command:
                    found.append((process.environ().get("SUBMITIT_LOCAL_JOB_ID", ""), process))
        return [(job, process) for job, process in found if job in jobs]
