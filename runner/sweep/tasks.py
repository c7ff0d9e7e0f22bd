"""What a Hydra launcher calls for each point. Isolation happens inside, so it works under any launcher."""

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
from runner.isolation.launchers import launched_rank
from runner.isolation.ledger import claim
from runner.isolation.pool import shared_pool
from runner.isolation.supervisor import Listener
from runner.isolation.turns import Circle
from runner.launch import assist, run_in_turn, run_with_report
from runner.pipeline import Part
from runner.pipeline.executor import Job
from runner.pipeline.plan import Plan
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
    points_left: int = 0
    """How many this process may still be called for."""

    def __call__(self, config: DictConfig) -> None:
        job, overrides = self.prepare(config)
        if _is_later_rank(job.plan):
            assist(job.plan, overrides)
        else:
            run_with_report(job, overrides, Silence())

    def prepare(self, config: DictConfig) -> tuple[Job, list[str]]:
        hydra = HydraConfig.get()
        overrides = typed_overrides(hydra)
        plan = checked_plan(config, plain(config), overrides, self.presets)
        folder = Path(hydra.runtime.output_dir)
        if not _is_later_rank(plan):
            claim(folder)
            save_configs(config, folder, self.hydra_subfolder, plan.secrets)
        if folder.name == PROBE:
            plan = replace(plan, stages={}, limits=replace(plan.limits, repeats=1))
        self.points_left = max(0, self.points_left - 1)
        return Job(plan, folder, sweep_folder=Path(hydra.sweep.dir), followers=self.points_left), overrides


def _is_later_rank(plan: Plan) -> bool:
    return bool((launched := launched_rank(plan.settings)) and launched.rank)


class LocalTask(Task):
    """On this host. With several devices it gives the point to a free one, and returns once another is free."""

    def __init__(self, presets: list[Preset], hydra_subfolder: str | None, listener: Callable[[str], Listener]) -> None:
        super().__init__(presets, hydra_subfolder)
        self._listener = listener
        self._threads = ThreadPoolExecutor(max_workers=1024)
        self._busy: dict[int, tuple[str, Future[Any]]] = {}
        self._circle = Circle()

    def __call__(self, config: DictConfig) -> None:
        job, overrides = self.prepare(config)
        listener = self._listener(job.folder.name)
        devices = 1
        # The run records the same error, with its own folder to put it in.
        with suppress(RunError):
            if not job.plan.script and job.plan.shards == 1 and not job.plan.settings.distributed.needs_peers:
                devices = shared_pool().survey(job).devices
        if devices == 1 and job.plan.limits.repeats > 1:
            self._take_turns(job, overrides, listener)
            return
        if devices == 1:
            self.wait_until_at_most(0)
            run_with_report(job, overrides, listener)
            return
        if self._circle.seats:
            self.wait_until_at_most(0)
        job.device_index = min(set(range(devices)) - self._busy.keys())
        self._busy[job.device_index] = job.folder.name, self._threads.submit(run_with_report, job, overrides, listener)
        self.wait_until_at_most(devices - 1)

    def _take_turns(self, job: Job, overrides: list[str], listener: Listener) -> None:
        """The points start once their circle is full, or once no other can join it."""
        if not self._circle.seats:
            self.wait_until_at_most(0)
        seats, seat = self._circle.seats, self._circle.join()
        self._busy[len(seats)] = job.folder.name, self._threads.submit(run_in_turn, job, overrides, listener, seat)
        if len(seats) >= job.plan.sweep.in_turn:
            self.wait_until_at_most(0)

    @property
    def running(self) -> set[str]:
        return {folder for folder, _ in self._busy.values()}

    def wait_until_at_most(self, points: int) -> None:
        circle, self._circle = self._circle, Circle()
        circle.open()
        while len(self._busy) > points:
            done, _ = wait([future for _, future in self._busy.values()], return_when=FIRST_COMPLETED)
            self._busy = {device: entry for device, entry in self._busy.items() if entry[1] not in done}
            for future in done:
                future.result()
