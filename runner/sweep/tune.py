"""Search a grid for the best throughput with Optuna, measure the winner again, and write it as an experiment."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import Any

import yaml

from runner import units
from runner.analysis.sweeps import is_like_work
from runner.conf import GROUPS
from runner.config.composer import Composer, as_config
from runner.errors import InputError
from runner.isolation.server_process import STOP
from runner.results.provenance import OURS
from runner.results.store import write_text
from runner.sweep.grid import Point
from runner.sweep.summary import Row, set_aside
from runner.sweep.sweeper import PointSweeper

WINNERS_REPEATS = 3
RANDOM_SHARE = 1 / 3
MOST_DUPLICATES_IN_A_ROW = 20
DECIDE_ON_A_STAND_IN = ("device", "experiment", "workload", "workload.on_cpu")


def require_optuna() -> Any:
    try:
        import optuna
    except ModuleNotFoundError as error:
        raise InputError("Tuning needs Optuna. Install the `tune` extra of mfu-runner.") from error
    return optuna


@dataclass
class Outcome:
    text: str
    has_winner: bool = False


def throughput(row: Row) -> float:
    """Tokens/s, or else FLOP/s, or else steps a second."""
    rates = [case.tokens_per_second or case.flops_per_second or 1 / (case.step_seconds or 1) for case in row.measured]
    return geometric_mean(rates) if rates else 0.0


def tune(sweeper: PointSweeper, composer: Composer, trials: int, seed: int) -> Outcome:
    may_be_measured_later = any(axis.key in DECIDE_ON_A_STAND_IN for axis in sweeper.grid.swept)
    for point in _suggestions(sweeper, min(trials, sweeper.grid.size), seed):
        sweeper.run_points([point])
        if any(row.result.has_stand_in for row in sweeper.rows.values()) and not may_be_measured_later:
            break
    if obstacle := _why_no_winner(list(sweeper.rows.values())):
        return Outcome(f"No winner: {obstacle}")
    for row in sorted(sweeper.rows.values(), key=throughput, reverse=True):
        if STOP.is_set() or not throughput(row):
            break
        # The best of many noisy figures flatters itself, so the one to quote comes from fresh runs.
        point = row.point
        again = replace(
            point, folder=f"winner_{point.folder}", overrides=[*point.overrides, f"repeats={WINNERS_REPEATS}"]
        )
        if (sweeper.folder / again.folder).exists():
            set_aside(sweeper.folder / again.folder)
        (confirmed,) = sweeper.launch([again])
        if throughput(confirmed):
            path = sweeper.folder / "experiment" / "tuned.yaml"
            path.parent.mkdir(exist_ok=True)
            write_text(path, _as_experiment(composer, point))
            case = confirmed.measured[0]
            rate = f", {units.count(case.tokens_per_second)} tokens/s" if case.tokens_per_second else ""
            measured = f"{case.name}, measured again: {units.seconds(case.step_seconds or 0)} a step{rate}"
            return Outcome(f"Winner: {point.label}\n{measured}\nIts experiment: {path}", has_winner=True)
        if confirmed.is_changed and confirmed.result.error:
            return Outcome(f"No winner: {confirmed.result.error.message}")
    return Outcome("No point succeeded, so there is no winner.")


def _why_no_winner(rows: list[Row]) -> str | None:
    rivals = [row for row in rows if row.measured]
    if error := next((row.result.error for row in rows if row.is_changed), None):
        return error.message
    if len({row.result.versions.get(OURS) for row in rivals}) > 1:
        return "the points came from several versions of mfu-runner. Resume the sweep with --remeasure."
    if not rivals and any(row.result.has_stand_in for row in rows):
        return "only a stand-in can be timed here. Tune on an accelerator, or add workload.on_cpu=full."
    is_by_rate = all(case.tokens_per_second or case.flops_per_second for row in rivals for case in row.measured)
    if not is_like_work([row.result for row in rivals], at_any_size=is_by_rate):
        return (
            "the points do different work, so the fastest is only the smallest. Tune one model, with the flops stage."
        )
    return None


def _suggestions(sweeper: PointSweeper, trials: int, seed: int) -> Iterator[Point]:
    """Ask and tell. Each point must have its row before the next is asked for."""
    optuna, grid = require_optuna(), sweeper.grid
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=max(2, round(trials * RANDOM_SHARE)))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    names = [together[0].key for together in grid.dimensions]
    for index in list(sweeper.rows) or [0]:
        study.enqueue_trial(dict(zip(names, grid.positions_of(index), strict=True)))
    duplicates = 0
    while len(sweeper.rows) < trials and not STOP.is_set():
        trial = study.ask()
        choices = zip(names, grid.lengths, strict=True)
        index = grid.index_of([trial.suggest_categorical(name, list(range(length))) for name, length in choices])
        duplicates = duplicates + 1 if index in sweeper.rows else 0
        if not duplicates:
            yield grid.point(index)
        elif duplicates >= MOST_DUPLICATES_IN_A_ROW:
            # The sampler has settled. Go on with the nearest point that has not run.
            untried = (other for other in range(grid.size) if other not in sweeper.rows)
            nearest = min(untried, key=lambda other: grid.distance(index, other))
            study.enqueue_trial(dict(zip(names, grid.positions_of(nearest), strict=True)), skip_if_exists=True)
        if index in sweeper.rows:
            study.tell(trial, throughput(sweeper.rows[index]))


def _as_experiment(composer: Composer, point: Point) -> str:
    """The point's choice in each group, and the settings that differ from those."""
    config = composer.compose(point.overrides)
    choices = {group: config.hydra.runtime.choices[group] for group in GROUPS}
    wanted = composer.settings_of(config)
    plain = composer.settings_of(composer.compose([f"{group}='{option}'" for group, option in choices.items()]))
    del wanted["sweep"]
    defaults = [{f"override /{group}": option} for group, option in choices.items()]
    secrets, changes = composer.plan(config).secrets, _difference(wanted, plain)
    content = {"defaults": defaults, **as_config(secrets.masked(changes), secrets.keys_masked(changes))}
    return "# @package _global_\n" + yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def _difference(wanted: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _difference(value, base[key]) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in wanted.items()
        if key not in base or base[key] != value
    }
