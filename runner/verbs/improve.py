"""Try the fixes of a run's findings, keep those that are correct and faster, and write the best as an experiment."""

import sys
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

from rich.console import Console

from runner import units
from runner.analysis.trials import (
    RULE,
    Trial,
    is_promising,
    is_unsettled,
    judge,
    larger_batch,
    left_to_the_user,
    next_to_try,
)
from runner.config.composer import Composer
from runner.config.experiments import experiment_text
from runner.errors import InputError, InterruptedRunError, RunError, require_range
from runner.isolation.ledger import claim
from runner.isolation.server_process import STOP
from runner.isolation.turns import Circle
from runner.launch import run_in_turn, stop_on_signals
from runner.pipeline.executor import Job
from runner.report.blocks import Notes, table_of, text
from runner.report.terminal import print_blocks
from runner.results.reader import StoredRun, open_stored
from runner.results.result import Finding, Result
from runner.sweep.tasks import Silence
from runner.verbs import users_path
from runner.verbs.rerun import compose_again

EXPERIMENT = Path("experiment", "improved.yaml")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m runner improve", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("path", type=users_path, metavar="RUN", help="the folder of a run of a model or a callable")
    add("settings", nargs="*", default=[], metavar="KEY=VALUE", help="for every trial, as for rerun")
    add("-o", "--output", type=users_path, help="a new folder for the trials and the experiment")
    add("--repeats", type=int, default=3, help="processes for each promising fix (%(default)s)")
    add("--largest-batch", type=int, metavar="N", help="also try a larger batch, of up to N, by its tokens/s")
    add("--trials", type=int, default=8, help="the most fixes to try (%(default)s)")
    add("--config-dir", help="for your own SoC presets")
    return parser


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    require_range("--repeats", options.repeats, 1, 100)
    require_range("--trials", options.trials, 1, 100)
    original = _read(options.path).record
    _require_improvable(original, options.path)
    require_range("--largest-batch", options.largest_batch, 1, 2**20)
    search = _Search(options, original)
    if not search.next_finding(original):
        _print([], original, "No finding of this run has a fix to try.")
        return 0
    if (folder := search.folder).exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty, and nothing is overwritten. Give a new folder with --output.")
    with stop_on_signals():
        best = search.run()
    to_run = f"Run the winner with: python -m runner --config-dir {folder} +experiment={EXPERIMENT.stem}"
    failure = f"No fix was both correct and faster. The trials are in {folder}."
    _print(search.trials, best, to_run if search.kept else failure)
    return InterruptedRunError.exit_status if STOP.is_set() else 0


class _Search:
    """Each measurement has processes of its own, so a fix that runs out of memory costs only its trial."""

    def __init__(self, options: Namespace, original: Result) -> None:
        self._options, self._original, self._composer = options, original, Composer(options.config_dir)
        self.folder = options.output or Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_improve")
        self.trials: list[Trial] = []
        self.kept: list[str] = []

    def next_finding(self, best: Result) -> Finding | None:
        finding = next_to_try(best, self.trials) or (None if self.kept else next_to_try(self._original, self.trials))
        return finding or larger_batch(best, self.trials, self._options.largest_batch or 0)

    def run(self) -> Result:
        # Measured again, since the machine may have changed.
        (best,) = self._measure({"0_baseline": []}, repeats=1)
        if (error := best.record.error) and not STOP.is_set():
            raise RunError(f"The run no longer works as it is: {error.message}")
        while len(self.trials) < self._options.trials and not STOP.is_set():
            if not (finding := self.next_finding(best.record)):
                break
            best = self._try(finding, best)
        return best.record

    def _try(self, finding: Finding, best: StoredRun) -> StoredRun:
        """One process shows whether the fix is worth its repeats. It gives the best run from now on."""
        name, fixes = f"{len(self.trials) + 1}_{finding.cause}", [*self.kept, *(finding.fix or ())]
        repeats, kind = self._options.repeats, best.record.device.kind
        (run,) = self._measure({name: fixes}, repeats=1)
        trial = judge(finding, best, run, RULE)
        for suffix, count in (("", repeats), ("_again", 2 * repeats)):
            if repeats == 1 or not (is_unsettled(trial) if suffix else is_promising(trial, kind)):
                break
            # A CPU drifts, so there the best run takes turns with each trial.
            has_repeats = kind != "cpu" and best.record.config.get("repeats", 1) >= count
            against = {} if has_repeats else {f"{name}_against{suffix}": self.kept}
            run, *rest = self._measure({f"{name}_repeated{suffix}": fixes, **against}, count)
            best = rest[0] if rest and rest[0].record.status == "ok" else best
            trial = judge(finding, best, run, RULE)
        self.trials.append(trial)
        if not trial.is_kept:
            return best
        self.kept = fixes
        write_experiment(self.folder / EXPERIMENT, run.record, self.trials, self._original.config.get("repeats", 1))
        return run

    def _measure(self, runs: dict[str, list[str]], repeats: int) -> list[StoredRun]:
        """By the names of their folders. They take turns."""
        jobs = []
        for name, fixes in runs.items():
            what = " ".join(fixes) or "the run as it is"
            print(f"Measuring {what}, in {units.plural(repeats, 'process')}", file=sys.stderr, flush=True)
            # A later fix of a setting replaces an earlier one.
            by_key = {each.partition("=")[0]: each for each in (*fixes, *self._options.settings, f"repeats={repeats}")}
            _, plan = compose_again(self._composer, self._original, list(by_key.values()))
            job = Job(plan, (self.folder / name).absolute(), sweep_folder=self.folder.absolute())
            jobs.append((job, [*self._original.overrides, *by_key.values()]))
        circle = Circle()
        for job, _ in jobs:
            claim(job.folder)
        with ThreadPoolExecutor(len(jobs)) as threads:
            futures = [threads.submit(run_in_turn, *each, Silence(), circle.join()) for each in jobs]
            circle.open()
            for future in futures:
                future.result()
        return [_read(job.folder) for job, _ in jobs]


def _read(path: Path) -> StoredRun:
    with open_stored(path, analyse_points=False) as stored:
        if stored.is_sweep:
            raise InputError(f"{path} holds a sweep. Give the folder of one of its points.")
        return stored.runs[0]


def _require_improvable(result: Result, path: Path) -> None:
    if result.is_suite or any(case.work.get("kind") in ("script", "trace") for case in result.cases):
        raise InputError(
            f"improve works on a run of a model or a callable, and {path} is a script, a trace or an operator suite. "
            "Make the changes that its findings suggest, measure again, and use `compare`."
        )
    if not any(case.profile for case in result.cases):
        raise InputError(f"{path} has no profiled step to find causes in. Run it again with benchmark.profile=true.")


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
        untried.append("More --repeats, or a quieter machine, may resolve the inconclusive trials.")
    table = table_of("Trials", rows, "Each is compared with the best run before it, with a 95% interval.")
    print_blocks([table, Notes([*map(text, untried), text(outcome)])], Console())
