"""Run the rest of a sweep, if neither the code nor the device has changed."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner import units
from runner.analysis.sweeps import changed_sources
from runner.config.composer import Composer
from runner.config.overrides import Axis
from runner.errors import InputError
from runner.masking import MASK
from runner.results.reader import open_stored
from runner.sweep import manifest
from runner.sweep.command import Sweep
from runner.sweep.grid import Point
from runner.sweep.summary import read_result, set_aside
from runner.sweep.tasks import PROBE

UNFINISHED = ("running", "interrupted", "timeout")


def resume_sweep(folder: Path, overrides: Sequence[str] = ()) -> int:
    folder = folder.expanduser().absolute()
    with open_stored(folder) as stored:
        if not (folder.is_dir() and stored.sweep):
            raise InputError(f"{folder} is not the folder of a sweep. To repeat one run, use `python -m runner rerun`.")
        record = stored.sweep
        runs = [run for run in stored.runs if run.result["status"] not in UNFINISHED]
    # A point that ran after an edit is run again, once the files are back as the first points found them.
    changed = changed_sources(runs)
    finished = {run.folder.rstrip("/"): run.result for run in runs if run not in changed}
    command = record["command"]
    sources = {file: digest for result in finished.values() for file, digest in result["sources"].items()}
    manifest.require_same_code(record, sources)
    # The sweep's relative paths and imports start from where it was started.
    os.chdir(command["cwd"])
    sys.path.insert(0, command["cwd"])
    composer = Composer(command["config_dir"], command["config_name"])
    axes = [Axis(**{**axis, "values": tuple(axis["values"])}) for axis in command["axes"]]
    sweep = Sweep(composer, _with_typed(axes, composer.axes(overrides)), folder)
    with sweep.lock():
        points = [point for point in map(sweep.grid.point, range(sweep.grid.size)) if (folder / point.folder).is_dir()]
        done = [point for point in points if point.folder in finished]
        _require_same_device(sweep, done, finished)
        for point in points:
            if point.folder in finished:
                sweep.sweeper.rows[point.index] = sweep.sweeper.read_row(point)
            else:
                set_aside(folder / point.folder)
        return sweep.run()


def _with_typed(stored: list[Axis], typed: list[Axis]) -> list[Axis]:
    """Only what cannot change a measurement may be typed: `timeout`, and the secrets that were not stored."""
    missing = {axis.key: axis for axis in stored if MASK in "".join(axis.values)}
    axes = {axis.key: axis for axis in stored}
    for axis in typed:
        if axis.key != "timeout" and axis.key not in missing:
            raise InputError(f"resume takes only timeout and the secrets. To change {axis.key}, start a new sweep.")
        if len(axis.values) != (count := len(axes[axis.key].values) if axis.key in axes else 1):
            raise InputError(f"{axis.key} needs {units.plural(count, 'value')}, as when the sweep was started.")
        axes[axis.key] = axis
    if keys := [key for key, axis in missing.items() if axes[key] is axis]:
        raise InputError(f"Secrets are not stored. Give them again: add {' '.join(f'{key}=...' for key in keys)}")
    return list(axes.values())


def _require_same_device(sweep: Sweep, done: list[Point], results: dict[str, Any]) -> None:
    """Asks through the launcher, since the device may be on another host."""
    measured = [point for point in done if results[point.folder]["device"]["name"]]
    for point in {results[point.folder]["config"]["device"]["kind"]: point for point in measured}.values():
        shutil.rmtree(sweep.folder / PROBE, ignore_errors=True)
        (row,) = sweep.sweeper.launch([Point(point.index, PROBE, point.overrides, point.swept)])
        now = (read_result(sweep.folder / PROBE) or {}).get("device", {}).get("name")
        shutil.rmtree(sweep.folder / PROBE, ignore_errors=True)
        sweep.display.doing.clear()
        if now != (before := results[point.folder]["device"]["name"]):
            raise manifest.refusal(f"it ran on {before}, and here: {now or row['error']['message']}")
