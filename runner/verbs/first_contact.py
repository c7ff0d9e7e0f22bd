"""Run the doctor, the on-chip tests and the main job on an Ascend chip, and pack all that they wrote into one file."""

import os
import signal
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import runner
from runner import units
from runner.config.composer import literal
from runner.config.quoting import quote
from runner.errors import InputError, require_range
from runner.masking import Secrets
from runner.new_python import calling
from runner.results.archive import pack
from runner.results.outputs import require_no_measurement
from runner.verbs import users_path
from runner.verbs.doctor.examination import kill_tree

MARK = b"pytest.mark.npu"
PASSED = "passed"
SECONDS_TO_END = 30


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="python -m runner first_contact", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings for the main job")
    parser.add_argument("-o", "--output", type=users_path, help="a new folder; the archive is beside it, as FOLDER.zip")
    parser.add_argument("--timeout", type=float, default=7200, metavar="SECONDS", help="for one step; default: 7200")
    options = parser.parse_intermixed_args(argv)
    require_range("--timeout", options.timeout, 0.001, 10**6)
    folder = (options.output or Path("outputs", time.strftime("%Y-%m-%d_%H-%M-%S_first_contact"))).absolute()
    archive = folder.with_name(f"{folder.name}.zip")
    for path in filter(os.path.lexists, (folder, archive)):
        raise InputError(f"{path} already exists, and nothing is overwritten. Name another folder with --output.")
    require_no_measurement(archive)
    folder.mkdir(parents=True)

    outcomes: dict[str, str] = {}
    steps = dict(_steps(folder, options.overrides))
    # What was gathered before a Ctrl-C is worth sending too.
    with suppress(KeyboardInterrupt):
        for name, command in steps.items():
            log = folder / f"{name}.txt"
            print(f"{name} ... (follow it in {log})", flush=True)
            outcomes[name] = command if isinstance(command, str) else _run(command, log, options.timeout)
            print(f"{name} {outcomes[name]}", flush=True)
    summary = "".join(f"{name}: {outcomes.get(name, 'interrupted')}\n" for name in steps)
    (folder / "summary.txt").write_text(summary, encoding="utf-8")
    files = pack(folder, archive, Secrets().learn_arguments(argv))
    size = f"{units.plural(files, 'file')}, {units.size(archive.stat().st_size)}"
    print(f"\n{summary}\nPlease send us this archive ({size}):\n{archive}")
    return 130 if len(outcomes) < len(steps) else int(set(outcomes.values()) != {PASSED})


def _steps(folder: Path, overrides: list[str]) -> Iterator[tuple[str, list[str] | str]]:
    """Python's arguments for each step, or why it cannot run. The main job comes before the longer tests."""
    ours = calling("runner.__main__", "run_and_exit()")
    yield "doctor", [*ours, "doctor", "--device", "npu", "--timeout", "900"]
    where = quote(literal(str(folder / "run")))
    yield "main_job", [*ours, "+experiment=mfu_910b", "device=npu", f"hydra.run.dir={where}", *overrides]
    tests = _on_chip_tests(Path(runner.__file__).parent.parent) or _on_chip_tests(Path.cwd())
    if not tests or not find_spec("pytest"):
        yield "tests", "not run: they need pytest and a checkout of mfu-runner. Use `make first-contact` there."
    else:
        options = ["-m", "npu", "--require-chip", "--continue-on-collection-errors", "-v", "--tb=short"]
        yield "tests", ["-m", "pytest", *tests, *options, "-p", "no:cacheprovider", f"--basetemp={folder / 'tests'}"]


def _on_chip_tests(checkout: Path) -> list[str]:
    """Only these files, since the others import packages that a user need not have."""
    files = checkout.glob("tests/**/test_*.py") if (checkout / "tests/ascend/test_on_chip.py").is_file() else ()
    return sorted(str(file) for file in files if MARK in file.read_bytes())


def _run(arguments: list[str], log: Path, patience: float) -> str:
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "COLUMNS": "160"}
    with log.open("wb") as output:
        process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=output, env=environment)
        try:
            status = process.wait(patience)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            return f"stopped after {patience:g} s"
        finally:
            # Once interrupted, pytest still prints its failures, and a run still writes its result.
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                process.wait(SECONDS_TO_END)
            if process.poll() is None:
                kill_tree(process.pid)
                process.wait()
    return f"failed with status {status}" if status else PASSED
