"""Run a pipeline from Python, in this process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.config.composer import Composer
from runner.devices.lock import lock_folder
from runner.errors import InputError
from runner.isolation.ledger import Ledger, claim
from runner.pipeline.executor import Executor, Job
from runner.results.result import Result, result_to_json


def run(overrides: Sequence[str], folder: Path | str, config_dir: Path | str | None = None) -> dict[str, Any]:
    """Give the content of result.json. Bad settings raise `InputError`; a failed run is a result like any other."""
    composer = Composer(config_dir)
    axes = composer.axes(overrides)
    config = composer.compose([axis.override() for axis in axes])
    plan = composer.plan(config, axes)
    plan.settings.require_dtype_on(plan.settings.soc)
    needs_workers = plan.limits.repeats > 1 or plan.shards > 1 or plan.settings.distributed.strategy != "none"
    if needs_workers or plan.limits.timeout or any(len(axis.values) > 1 for axis in axes):
        raise InputError("Sweeps, repeats, timeouts and several devices need worker processes: use `python -m runner`.")
    lock_folder()
    job = Job(plan, Path(folder).absolute())
    claim(job.folder)
    ledger = Ledger(plan, job.folder, overrides)

    def publish(records: list[Result]) -> None:
        ledger.update(job.part, records)
        ledger.write()

    Executor(job, publish).execute()
    result = ledger.close()
    if result.status == "interrupted":
        raise KeyboardInterrupt
    return result_to_json(result)
