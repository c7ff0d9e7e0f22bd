"""Run a pipeline, measure your own code or speed up your own model, from Python. Each imports only what it needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from runner.errors import InputError
from runner.garbage import collections_rare
from runner.optimize.fused import FUSE_FROM

if TYPE_CHECKING:
    from torch import nn

    from runner.optimize.call.model import Optimization

Model = TypeVar("Model", bound="nn.Module")


def run(overrides: Sequence[str], folder: Path | str, config_dir: Path | str | None = None) -> dict[str, Any]:
    """Give the content of result.json. Bad settings raise `InputError`; a failed run is a result like any other."""
    # Each function imports its own, so that `optimize` does not wait for Hydra.
    from runner.config.composer import Composer
    from runner.devices.lock import lock_folder
    from runner.isolation.ledger import Ledger, claim
    from runner.isolation.scripts import ScriptSupervisor
    from runner.pipeline.executor import Executor, Job
    from runner.results.result import Result, result_to_json

    composer = Composer(config_dir)
    axes = composer.axes(overrides)
    config = composer.compose([axis.override() for axis in axes])
    plan = composer.plan(config, axes)
    plan.settings.require_dtype_on(plan.settings.soc)
    needs_workers = plan.limits.repeats > 1 or plan.shards > 1 or plan.settings.distributed.needs_peers
    if needs_workers or plan.limits.timeout or any(len(axis.values) > 1 for axis in axes):
        raise InputError("Sweeps, repeats, timeouts and several devices need worker processes: use `python -m runner`.")
    lock_folder()
    job = Job(plan, Path(folder).absolute())
    claim(job.folder)
    if plan.script:
        return result_to_json(ScriptSupervisor(job, overrides).run())
    ledger = Ledger(plan, job.folder, overrides)

    def publish(records: list[Result]) -> None:
        ledger.update(job.part, records)
        ledger.write()

    Executor(job, publish).execute()
    result = ledger.close()
    if result.status == "interrupted":
        raise KeyboardInterrupt
    return result_to_json(result)


@contextmanager
def measure(
    folder: Path | str,
    overrides: Sequence[str] = (),
    callback: Callable[[dict[str, Any]], object] | None = None,
    config_dir: Path | str | None = None,
) -> Iterator[dict[str, Any]]:
    """Measure the steps that the block takes. The dict that it gives gets the content of result.json at its end."""
    from runner.config.composer import composer_apart
    from runner.measuring.block import measure_block

    with composer_apart(config_dir) as composer:
        axes = composer.axes(["workload=script", *overrides])
        plan = composer.plan(composer.compose([axis.override() for axis in axes]), axes)
    if plan.limits.repeats > 1 or plan.limits.timeout or any(len(axis.values) > 1 for axis in axes):
        raise InputError("Sweeps, repeats and timeouts need a command: use `python -m runner measure`.")
    if not plan.script or plan.script.command:
        raise InputError("measure watches the code in its block, so it takes no other workload and no command.")
    with measure_block(plan, Path(folder).expanduser().absolute(), ["workload=script", *overrides], callback) as result:
        yield result


def optimize(
    model: Model, *, backend: str = "inductor", fuse_from: int = FUSE_FROM, graphs: bool = True, quiet: bool = False
) -> Model:
    """Give the model our kernels and regional compiling, in place. Unless `quiet`, it says what it does on stderr."""
    from runner.optimize.kernels.toolchain import start_triton

    start_triton()
    with collections_rare():
        from runner.optimize.call.model import Optimization, tell

        Optimization(model, backend, fuse_from, (lambda _: None) if quiet else tell, graphs)
    return model


def optimization_of(model: "nn.Module") -> "Optimization | None":
    """What `optimize` did to the model: `.applied`, `.passed_over` and `.undo()`. None if it is not optimized."""
    from runner.optimize.call import model as optimized

    return optimized.optimization_of(model)
