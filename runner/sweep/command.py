"""Start a sweep, and see it to its summary."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from rich.console import Console

from runner.config.composer import Composer
from runner.config.hydra_files import output_folder
from runner.config.overrides import Axis
from runner.config.quoting import literal
from runner.devices.lock import lock_folder
from runner.errors import InputError, InterruptedRunError
from runner.isolation.launchers import launched_rank
from runner.isolation.ledger import WAY_OUT, claim
from runner.isolation.pool import shared_pool
from runner.isolation.server_process import STOP
from runner.launch import stop_on_signals
from runner.pipeline.executor import Job
from runner.report.html import write_report
from runner.results.files import Folder
from runner.results.reader import open_stored
from runner.sweep import manifest
from runner.sweep.checks import check_values, listed_axes
from runner.sweep.display import NOT_FAILURES, SweepDisplay, print_summary
from runner.sweep.grid import Grid
from runner.sweep.summary import write_summary
from runner.sweep.sweeper import PointSweeper, is_local, resume_command
from runner.sweep.tasks import LocalTask, Task
from runner.sweep.tune import Outcome, require_optuna, tune


def start_sweep(composer: Composer, config: DictConfig, typed: list[Axis]) -> int:
    if not config.hydra.sweeper._target_.endswith(".BasicSweeper"):
        raise InputError("mfu-runner brings its own sweeper. To search with Optuna, set sweep.trials=N.")
    if OmegaConf.to_container(config.hydra.sweep).get("subdir") != "${hydra.job.num}":  # type: ignore[union-attr]
        raise InputError("A point's folder is named after its values. Leave hydra.sweep.subdir out.")
    axes = list({axis.key: axis for axis in [*listed_axes(composer, config), *typed]}.values())
    sweep = Sweep(composer, axes, None)
    if launched := launched_rank(sweep.first_plan.settings):
        raise InputError(f"A sweep cannot run under {launched.by}. Give it distributed.ranks=N instead.")
    cluster, strategy = sweep.sweeper.cluster, sweep.first_plan.settings.distributed.strategy
    if cluster and cluster.scheduler.tasks_per_job > 1 and strategy == "none":
        raise InputError("The tasks of a job are the ranks of one model. Set distributed.strategy, or use one task.")
    needs_server = is_local(sweep.config) and not sweep.first_plan.script
    if needs_server:
        # The server imports while the values are checked.
        shared_pool().warm_ahead(Job(sweep.first_plan, sweep.folder))
    plain_secrets = check_values(composer, sweep.grid, sweep.config, typed)
    plain_secrets += [axis.key for axis in axes if axis.masked() != axis]
    if plain_secrets and not is_local(sweep.config):
        raise InputError(
            f"{plain_secrets[0]} holds a secret, which this launcher would save in the sweep's folder. "
            f"Export it, and write '{plain_secrets[0]}=${{oc.env:NAME}}'."
        )
    if needs_server and not sweep.trials:
        sweep.sweeper.compose_first_points()
    if needs_server and not any(axis.key == "device" for axis in sweep.grid.swept):
        # An absent device is one error, not one for each point.
        shared_pool().survey(Job(sweep.first_plan, sweep.folder))
    if sweep.trials:
        require_optuna()
    if runs := sweep.folder.is_dir() and Folder(sweep.folder).run_folders():
        raise InputError(f"{sweep.folder / runs[0]} already holds a run, and none is overwritten. {WAY_OUT}")
    claim(sweep.folder)
    manifest.write_manifest(sweep.folder, composer, axes, sweep.grid, sweep.config)
    with sweep.lock():
        return sweep.run()


class Sweep:
    def __init__(self, composer: Composer, axes: Sequence[Axis], folder: Path | None) -> None:
        for axis in axes:
            if axis.key.startswith(("hydra", "sweep.")) and len(axis.values) > 1:
                raise InputError(f"{axis.key} cannot be swept. Write a list as [a,b].")
        self.composer = composer
        self.config = composer.compose([axis.override() for axis in axes], RunMode.MULTIRUN)
        self.config.hydra.mode = RunMode.MULTIRUN
        self.first_plan = composer.plan(self.config)
        self.grid = Grid(axes, self.first_plan.sweep.paired)
        with composer.clear_errors():
            self.folder, subfolder = folder or output_folder(self.config, "sweep"), self.config.hydra.output_subdir
        if is_local(self.config):
            lock_folder()
        self.config.hydra.sweep.dir = literal(str(self.folder))
        self.trials = self.first_plan.sweep.trials
        self.points = min(self.trials or self.grid.size, self.grid.size)
        self.display = SweepDisplay(self.points)
        self.sweeper = PointSweeper(self.grid, self.folder, self.display)
        self.context = composer.context(self.config)
        presets = composer.presets
        task = (
            LocalTask(presets, subfolder, self.display.listener) if is_local(self.config) else Task(presets, subfolder)
        )
        with composer.clear_errors():
            self.sweeper.setup(hydra_context=self.context, task_function=task, config=self.config)

    def lock(self) -> Any:
        try:
            return FileLock(self.folder / ".lock", timeout=0).acquire()
        except Timeout as error:
            raise InputError(f"The sweep in {self.folder} is still running. Stop it before you resume it.") from error

    def run(self) -> int:
        console, callbacks = Console(highlight=False, markup=False, emoji=False), self.context.callbacks
        callbacks.on_multirun_start(config=self.config, config_name=self.composer.config_name)
        self.display.begin_at(len(self.sweeper.rows))
        outcome = Outcome("")
        if isinstance(self.sweeper.task, LocalTask):
            self.sweeper.task.points_left = self.points - len(self.sweeper.rows)
        try:
            # Another launcher waits for its jobs, and only KeyboardInterrupt gets it out of that.
            with stop_on_signals() if is_local(self.config) else nullcontext(), self.display:
                if self.trials:
                    outcome = tune(self.sweeper, self.composer, self.trials, self.first_plan.settings.seed)
                else:
                    self.sweeper.sweep([])
        except KeyboardInterrupt:
            STOP.set()
        rows = [self.sweeper.rows[index] for index in sorted(self.sweeper.rows)]
        with open_stored(self.folder, analyse_points=False) as stored:
            print_summary(rows, stored, console)
        write_summary(self.folder, self.grid, rows)
        write_report(self.folder)
        callbacks.on_multirun_end(config=self.config, config_name=self.composer.config_name)
        console.print(f"Folder: {self.folder}", soft_wrap=True)
        if STOP.is_set() or any(row.status == "interrupted" for row in rows):
            console.print(f"Interrupted. For the rest: {resume_command(self.folder)}", soft_wrap=True)
            return InterruptedRunError.exit_status
        if self.trials:
            console.print(outcome.text, soft_wrap=True)
            return int(not outcome.has_winner)
        if any(row.status == "timeout" for row in rows):
            again = f"{resume_command(self.folder)} [timeout=SECONDS]"
            console.print(f"To try the points that timed out again: {again}", soft_wrap=True)
        return int(any(row.status not in NOT_FAILURES for row in rows))
