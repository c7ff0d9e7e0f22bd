import gc
import itertools
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import pytest

from runner.garbage import freeze

ROOT = Path(__file__).parent.parent


@dataclass
class Outcome:
    folder: Path
    exit_status: int
    output: str = ""

    @cached_property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def case(self):
        return self.result["cases"][0]

    def stage(self, name):
        return next(stage for stage in self.result["stages"] if stage["name"] == name)

    def stage_folder(self, name):
        return self.folder / self.stage(name)["folder"]

    def facts(self, name):
        return self.stage(name)["facts"]


def pytest_addoption(parser):
    parser.addoption("--require-chip", action="store_true", help="a test that finds no chip fails, and is not skipped")


def pytest_configure(config):
    # nohup and `&` ignore these, and so would each command that a test signals.
    for number, usual in {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}.items():
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, usual)
    # One compile cache for the session and all its workers, apart from the user's own.
    if not hasattr(config, "workerinput"):
        os.environ["XDG_CACHE_HOME"] = os.environ.get("MFU_RUNNER_TEST_CACHE") or str(ROOT / ".test_cache")
    # Tests run side by side, and a thread that spins while it waits would take the core of another test.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Container images often set it. Each of the tests' hundreds of processes would then compile our source again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


@cache
def has_chip(kind):
    import torch

    return hasattr(torch, kind) and getattr(torch, kind).is_available()


def pytest_runtest_setup(item):
    # As a warm server does. Closing a case collects garbage, which would walk all that the suite has imported.
    gc.collect()
    freeze()
    for kind in ("cuda", "npu"):
        if item.get_closest_marker(kind) and not has_chip(kind):
            (pytest.fail if item.config.getoption("--require-chip") else pytest.skip)(f"needs a {kind} device")


@pytest.fixture(autouse=True)
def _fp32_stays_fp32():
    """TF32 left on would loosen the tolerances of every later test."""
    yield
    if precision := sys.modules.get("runner.devices.precision"):
        is_left_on = precision.uses_tf32("cpu") or precision.uses_tf32("cuda")
        if is_left_on:
            precision.set_matmul_precision("highest")
        assert not is_left_on


@pytest.fixture
def run_here(tmp_path):
    """A whole pipeline in this process, on the CPU unless a device is named. Bad settings raise InputError."""
    from runner import api
    from runner.launch import exit_status
    from runner.results.result import result_from_json

    numbers = itertools.count()

    def run(*overrides, config_dir=None):
        folder = tmp_path / f"here{next(numbers)}"
        return Outcome(folder, exit_status(result_from_json(api.run(["device=cpu", *overrides], folder, config_dir))))

    return run


@pytest.fixture
def run_command(tmp_path):
    """`python -m runner` in a subprocess, from the test's own folder."""
    numbers = itertools.count()

    def run(*args, env=None, timeout=900):
        folder = tmp_path / f"command{next(numbers)}"
        is_verb = bool(args) and str(args[0]).isidentifier()
        where = [] if is_verb else [f"hydra.run.dir={folder}", f"hydra.sweep.dir={folder}"]
        done = subprocess.run(
            [sys.executable, "-m", "runner", *where, *map(str, args)],
            cwd=tmp_path,
            env={**os.environ, "COLUMNS": "160", **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        return Outcome(folder, done.returncode, done.stdout)

    return run


@pytest.fixture
def make_run(tmp_path):
    """A bare run on the CPU, unwound when the test ends."""
    from runner.devices.cpu import Cpu
    from runner.pipeline import Run, Settings, UndoLog

    with UndoLog() as undo:
        yield lambda **settings: Run(Settings(**settings), Cpu(), tmp_path, undo.scope())
