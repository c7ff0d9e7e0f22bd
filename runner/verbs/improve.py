"""Try the fixes of a run's findings, keep those that are right and faster, and write the winner as an experiment."""

import subprocess
import sys
from argparse import ArgumentParser, Namespace
from datetime import datetime
from pathlib import Path

from rich.console import Console

from runner import units
from runner.analysis.significance import Rule
from runner.analysis.trials import Trial, judge, left_to_the_user, next_to_try
from runner.config.experiments import experiment_text
from runner.config.quoting import quote
from runner.errors import InputError, RunError, require_range
from runner.report.blocks import Notes, table_of, text
from runner.report.terminal import print_blocks
from runner.results.reader import StoredRun, open_stored
from runner.results.result import Result
from runner.verbs import own_arguments, users_path

EXPERIMENT = Path("experiment", "improved.yaml")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m runner improve", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("path", type=users_path, metavar="RUN", help="the folder of a run of a model or a callable")
    add("settings", nargs="*", metavar="KEY=VALUE", help="for every trial, as for rerun")
    add("-o", "--output", type=users_path, help="a new folder for the trials and the experiment")
    add("--repeats", type=int, default=3, help="processes for each trial (%(default)s)")
    add("--trials", type=int, default=8, help="the most fixes to try (%(default)s)")
    add("--config-dir", help="for your own SoC presets")
    return parser


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    require_range("--repeats", options.repeats, 1, 100)
    require_range("--trials", options.trials, 1, 100)
    original = _read(options.path).record
    _require_improvable(original, options.path)
    trials: list[Trial] = []
    if not next_to_try(original, trials):
        _print(trials, original, "No finding of this run has a fix to try.")
        return 0
    folder = options.output or Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_improve")
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty, and nothing is overwritten. Give a new folder with --output.")
    # Measured again, since the machine may have changed.
    best = _rerun(options, folder / "0_baseline", [])
    if error := best.record.error:
        raise RunError(f"The run no longer works as it is: {error.message}")
    kept: list[str] = []
    while len(trials) < options.trials and (
        finding := next_to_try(best.record, trials) or (None if kept else next_to_try(original, trials))
    ):
        fixes = [*kept, *(finding.fix or ())]
        run = _rerun(options, folder / f"{len(trials) + 1}_{finding.cause}", fixes)
        trials.append(trial := judge(finding, best, run, Rule()))
        if trial.is_kept:
            best, kept = run, fixes
            write_experiment(folder / EXPERIMENT, best.record, trials, original.config.get("repeats", 1))
    to_run = f"Run the winner with: python -m runner --config-dir {folder} +experiment={EXPERIMENT.stem}"
    _print(trials, best.record, to_run if kept else f"No fix was both right and faster. The trials are in {folder}.")
    return 0


def _read(path: Path) -> StoredRun:
    with open_stored(path, analyse_points=False) as stored:
        if stored.is_sweep:
            raise InputError(f"{path} holds a sweep. Give the folder of one of its points.")
        return stored.runs[0]


def _require_improvable(result: Result, path: Path) -> None:
    if result.is_suite or any(case.work.get("kind") in ("script", "trace") for case in result.cases):
        raise InputError(f"improve changes the settings of a model or a callable, and {path} is a run of neither.")
    if not any(case.profile for case in result.cases):
        raise InputError(f"{path} has no profiled step to find causes in. Run it again with benchmark.profile=true.")


def _rerun(options: Namespace, folder: Path, fixes: list[str]) -> StoredRun:
    """In a process of its own, so that a fix that runs out of memory costs only its trial."""
    print(f"Measuring {' '.join(fixes) or 'the run as it is'}", file=sys.stderr, flush=True)
    settings = [*fixes, f"repeats={options.repeats}", *options.settings, f"hydra.run.dir={quote(str(folder))}"]
    where = ["--config-dir", options.config_dir] if options.config_dir else []
    command = [sys.executable, *own_arguments(), "rerun", str(options.path.absolute()), *settings, *where]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if not (folder / "result.json").exists():
        raise InputError(done.stderr.strip().removeprefix("error: ") or f"A trial ended with {done.returncode}.")
    return _read(folder)


def write_experiment(path: Path, winner: Result, trials: list[Trial], repeats: int) -> None:
    gains = [f"{_fix(trial)}: {_gain(trial)} the throughput" for trial in trials if trial.is_kept]
    comments = [f"Measured on {winner.device.label}, each on top of those above.", *gains]
    path.parent.mkdir(exist_ok=True)
    content = experiment_text(winner.config | {"repeats": repeats}, winner.masked or [], comments)
    path.write_text(content, encoding="utf-8")


def _fix(trial: Trial) -> str:
    return units.clipped(" ".join(trial.finding.fix or ()), 200)


def _gain(trial: Trial) -> str | None:
    if not (trial.gain and trial.interval):
        return None
    return f"{units.times(trial.gain)} ({' to '.join(map(units.ratio, trial.interval))})"


def _print(trials: list[Trial], best: Result, outcome: str) -> None:
    rows = [
        {
            "cause": text(trial.finding.cause),
            "fix": text(_fix(trial)),
            "throughput": text(_gain(trial)),
            "verdict": text("kept", "good") if trial.is_kept else text(trial.verdict),
        }
        for trial in trials
    ]
    untried = [
        f"Not tried, since it changes the results: {' '.join(each.fix or ())}" for each in left_to_the_user(best)
    ]
    if any(trial.verdict == "inconclusive" for trial in trials):
        untried.append("More --repeats, or a quieter machine, may settle what is inconclusive.")
    table = table_of("Trials", rows, "Each is set against the best run before it, with a 95% interval.")
    print_blocks([table, Notes([*map(text, untried), text(outcome)])], Console())
