"""One run, from its composed config to its closing table."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from hydra.core.utils import run_job
from omegaconf import DictConfig
from rich.console import Console

from runner.config.composer import Composer
from runner.config.hydra_files import output_folder, save_configs
from runner.config.quoting import literal
from runner.devices.lock import lock_folder
from runner.errors import InputError, InterruptedRunError, describe
from runner.isolation.launchers import launched_rank
from runner.isolation.ledger import UnsavedError, claim
from runner.isolation.scripts import ScriptSupervisor, assist_script
from runner.isolation.server_process import STOP
from runner.isolation.supervisor import Listener, Supervisor
from runner.isolation.turns import Seat
from runner.pipeline.executor import Job, on_signals
from runner.pipeline.plan import Plan
from runner.progress import RunProgress
from runner.report.html import write_report
from runner.report.terminal import print_run
from runner.results.result import Result
from runner.scratch import keep_for_a_while, scratch_folder


def launch(composer: Composer, config: DictConfig, plan: Plan, overrides: Sequence[str]) -> int:
    lock_folder()
    plan.settings.require_dtype_on(plan.settings.soc)
    launched = launched_rank(plan.settings)
    if plan.script:
        plan.script.argv()
    elif launched and not plan.settings.distributed.needs_peers:
        raise InputError("Under torchrun, set distributed.strategy=ddp or distributed.strategy=fsdp2, and no one_rank.")
    if launched and launched.rank:
        return assist_script(plan) if plan.script else assist(plan, overrides)
    with composer.clear_errors():
        folder, subfolder = output_folder(config, "run"), config.hydra.output_subdir
    context = composer.context(config)
    claim(folder)
    config.hydra.run.dir, config.hydra.output_subdir = literal(str(folder)), None

    def task(settings: DictConfig) -> int:
        save_configs(settings, folder, subfolder, plan.secrets)
        return (_run_script if plan.script else _run_and_show)(plan, folder, overrides)

    context.callbacks.on_run_start(config=config, config_name=composer.config_name)
    with composer.clear_errors():
        returned = run_job(task, config, "hydra.run.dir", None, context)
    context.callbacks.on_run_end(config=config, config_name=composer.config_name, job_return=returned)
    return int(returned.return_value)


def _run_and_show(plan: Plan, folder: Path, overrides: Sequence[str]) -> int:
    """Run in a folder that is already claimed, and give the exit status."""
    try:
        with stop_on_signals(), RunProgress(plan.limits.repeats) as progress:
            result = run_with_report(Job(plan, folder), overrides, progress)
    except UnsavedError as error:
        print_run(error.result, folder, Console())
        raise
    print_run(result, folder, Console())
    return exit_status(result)


def _run_script(plan: Plan, folder: Path, overrides: Sequence[str]) -> int:
    """The standard output and the exit status are the script's. A negative one is the signal that ended it."""
    supervisor = ScriptSupervisor(Job(plan, folder), overrides, is_attached=True)
    try:
        result = supervisor.run()
        print_run(result, folder, Console(stderr=True))
        _write_report(folder, RunProgress(1))
    except Exception as error:
        if isinstance(error, UnsavedError):
            print_run(error.result, folder, Console(stderr=True))
        RunProgress(1).warning(plan.secrets.mask(describe(error)))
    return supervisor.exit_status


def run_with_report(job: Job, overrides: Sequence[str], listener: Listener, seat: Seat | None = None) -> Result:
    supervisor = (
        ScriptSupervisor(job, overrides, seat) if job.plan.script else Supervisor(job, overrides, listener, seat)
    )
    result = supervisor.run()
    _write_report(job.folder, listener)
    return result


def run_in_turn(job: Job, overrides: Sequence[str], listener: Listener, seat: Seat) -> Result:
    """Call it in a thread of its own."""
    try:
        seat.before_repeat(0)
        return run_with_report(job, overrides, listener, seat)
    finally:
        seat.circle.leave(seat)


def _write_report(folder: Path, listener: Listener) -> None:
    try:
        write_report(folder)
    except OSError as error:
        listener.warning(f"report.html was not written: {describe(error)}")


def assist(plan: Plan, overrides: Sequence[str]) -> int:
    """A later rank under torchrun or srun. Rank 0 gets its facts and keeps the run's folder."""
    with scratch_folder() as folder, stop_on_signals():
        result = Supervisor(Job(plan, folder), overrides, RunProgress(1)).run()
        if result.error:
            print(f"error: {result.error.message} Its files are in {keep_for_a_while(folder)}.", file=sys.stderr)
    return exit_status(result)


def exit_status(result: Result) -> int:
    if result.status == "interrupted":
        return InterruptedRunError.exit_status
    return 0 if result.status == "ok" else 2 if result.error and result.error.bad_input else 1


def stop_on_signals() -> AbstractContextManager[None]:
    """Ctrl-C, SIGTERM or SIGHUP lets the workers unwind and the result be written. A second one ends all at once."""

    def request_stop(number: int, _: object) -> None:
        # A terminal that closes sends SIGHUP twice: once from the shell, and once from the kernel.
        if number == signal.SIGHUP:
            _drop_output_to_closed_terminal()
        elif STOP.is_set():
            raise KeyboardInterrupt
        STOP.set()

    return on_signals(request_stop)


def _drop_output_to_closed_terminal() -> None:
    """Each write to it would raise, before the result is written."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
