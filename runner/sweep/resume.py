"""Run the rest of a sweep, if neither the code nor the device has changed."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import runner
from runner import units
from runner.analysis.sweeps import changed_sources
from runner.config.composer import Composer
from runner.config.overrides import Axis
from runner.errors import InputError
from runner.masking import MASK
from runner.results.mappings import lookup
from runner.results.provenance import OURS
from runner.results.reader import open_stored
from runner.results.result import Result
from runner.sweep import manifest
from runner.sweep.command import Sweep
from runner.sweep.grid import Point
from runner.sweep.summary import result_in, set_aside
from runner.sweep.tasks import PROBE

UNFINISHED = ("running", "interrupted", "timeout")
TIME_LIMITS = ("timeout", "hydra.launcher.timeout_min")


def resume_sweep(folder: Path, overrides: Sequence[str] = (), *, remeasure: bool = False) -> int:
    folder = folder.expanduser().absolute()
    with open_stored(folder, analyse_points=False) as stored:
        if not (folder.is_dir() and stored.sweep and (command := stored.sweep.command) and (code := stored.sweep.code)):
            raise InputError(f"{folder} is not the folder of a sweep. To repeat one run, use `python -m runner rerun`.")
    ended = [run for run in stored.runs if run.record.status not in UNFINISHED]
    runs = [run for run in ended if not remeasure or run.record.versions.get(OURS) == runner.__version__]
    # A point that ran after an edit is run again, once the files are back as the first points found them.
    changed = changed_sources(runs)
    finished = {run.folder.rstrip("/"): run.record for run in runs if run not in changed}
    manifest.require_same_code(code, dict(entry for result in finished.values() for entry in result.sources.items()))
    # The sweep's relative paths and imports start from where it was started.
    os.chdir(command.cwd)
    sys.path.insert(0, command.cwd)
    composer = Composer(command.config_dir, command.config_name)
    axes = [Axis(**{**axis, "values": tuple(axis["values"])}) for axis in command.axes]
    sweep = Sweep(composer, _with_typed(axes, composer.axes(overrides)), folder)
    with sweep.lock():
        points = [point for point in map(sweep.grid.point, range(sweep.grid.size)) if (folder / point.folder).is_dir()]
        _require_same_device(sweep, [(point, finished[point.folder]) for point in points if point.folder in finished])
        if manifest.is_of_another_version(code):
            manifest.take_over(folder, stored.sweep, code)
        cluster, was_read = sweep.sweeper.cluster, {run.folder.rstrip("/") for run in ended}
        running = cluster.adopt_jobs() if cluster else set()
        for point in points:
            if point.folder in running:
                continue
            # A job that lives on may have finished its point since the folder was read.
            result = None if point.folder in was_read else result_in(folder / point.folder)
            if point.folder in finished or (result and result.status not in UNFINISHED):
                sweep.sweeper.rows[point.index] = sweep.sweeper.read_row(point)
            elif (folder / point.folder).is_dir():
                set_aside(folder / point.folder)
        return sweep.run()


def _with_typed(stored: list[Axis], typed: list[Axis]) -> list[Axis]:
    """Only what cannot change a measurement may be typed: time limits, and the secrets that were not stored."""
    missing = {axis.key: axis for axis in stored if MASK in "".join(axis.values)}
    axes = {axis.key: axis for axis in stored}
    for axis in typed:
        if axis.key not in TIME_LIMITS and axis.key not in missing:
            raise InputError(f"resume takes only time limits and secrets. To change {axis.key}, start a new sweep.")
        if len(axis.values) != (count := len(axes[axis.key].values) if axis.key in axes else 1):
            raise InputError(f"{axis.key} needs {units.plural(count, 'value')}, as when the sweep was started.")
        axes[axis.key] = axis
    if keys := [key for key, axis in missing.items() if axes[key] is axis]:
        raise InputError(f"Secrets are not stored. Give them again: add {' '.join(f'{key}=...' for key in keys)}")
    return list(axes.values())


def _require_same_device(sweep: Sweep, done: list[tuple[Point, Result]]) -> None:
    """Asks through the launcher, since the device may be on another host."""
    by_kind = {lookup(result.config, "device.kind"): (point, result) for point, result in done if result.device.name}
    for point, before in by_kind.values():
        shutil.rmtree(sweep.folder / PROBE, ignore_errors=True)
        (now,) = (row.result for row in sweep.sweeper.launch([replace(point, folder=PROBE)]))
        shutil.rmtree(sweep.folder / PROBE, ignore_errors=True)
        sweep.display.doing.clear()
        if now.device.name != before.device.name:
            here = now.device.name or (now.error and now.error.message)
            raise manifest.refusal(f"it ran on {before.device.name}, and here: {here}")
