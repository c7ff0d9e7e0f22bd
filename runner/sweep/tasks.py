"""What a Hydra launcher calls for each point. Isolation happens inside, so it works under any launcher."""

import os
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from runner.config.composer import checked_plan, plain
from runner.config.hydra_files import save_configs, typed_overrides
from runner.errors import RunError
from runner.isolation.ledger import claim
from runner.isolation.pool import shared_pool
from runner.isolation.supervisor import Listener
from runner.launch import run_with_report
from runner.pipeline import Part
from runner.pipeline.executor import Job
from runner.results.presets import Preset
from runner.results.result import Result

PROBE = ".probe"
"""A point launched into this folder runs no stage, and so tells only which device it would get."""


class Silence:
    def record(self, part: Part, record: Result) -> None: ...
    def progress(self, text: str) -> None: ...
    def warning(self, text: str) -> None: ...


@dataclass
class Task:
    """It is pickled to other hosts."""

    presets: list[Preset]
    hydra_subfolder: str | None

    def __call__(self, config: DictConfig) -> None:
        run_with_report(*self.prepare(config), Silence())

    def prepare(self, config: DictConfig) -> tuple[Job, list[str]]:
        hydra = HydraConfig.get()
        overrides = typed_overrides(hydra)
        plan = checked_plan(config, plain(config), overrides, self.presets)
        folder = Path(hydra.runtime.output_dir)
        claim(folder)
        save_configs(config, folder, self.hydra_subfolder, plan.secrets)
        if folder.name == PROBE:
            plan = replace(plan, stages={}, limits=replace(plan.limits, repeats=1))
        job = Job(plan, folder, sweep_folder=Path(hydra.sweep.dir), exported=dict(os.environ))
        return job, overrides


class LocalTask(Task):
    """On this host. With several devices it gives the point to a free one, and returns once another is free."""

    def __init__(self, presets: list[Preset], hydra_subfolder: str | None, listener: Callable[[str], Listener]) -> None:
        super().__init__(presets, hydra_subfolder)
        self.points_left = 0
        self._listener = listener
        self._threads = ThreadPoolExecutor(max_workers=1024)
        self._busy: dict[int, tuple[str, Future[Any]]] = {}

    def __call__(self, config: DictConfig) -> None:
        job, overrides = self.prepare(config)
        job.followers = self.points_left = max(0, self.points_left - 1)
        listener = self._listener(job.folder.name)
        devices = 1
        # The run records the same error, with its own folder to put it in.
        with suppress(RunError):
            if job.plan.shards == 1 and job.plan.settings.distributed.strategy == "none":
                devices = shared_pool().survey(job).devices
        if devices == 1:
            self.wait_until_at_most(0)
            run_with_report(job, overrides, listener)
            return
        job.device_index = min(set(range(devices)) - self._busy.keys())
        self._busy[job.device_index] = job.folder.name, self._threads.submit(run_with_report, job, overrides, listener)
        self.wait_until_at_most(devices - 1)

    @property
    def running(self) -> set[str]:
        return {folder for folder, _ in self._busy.values()}

    def wait_until_at_most(self, points: int) -> None:
        while len(self._busy) > points:
            done, _ = wait([future for _, future in self._busy.values()], return_when=FIRST_COMPLETED)
            self._busy = {device: entry for device, entry in self._busy.items() if entry[1] not in done}
            for future in done:
                future.result()
