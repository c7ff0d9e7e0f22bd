"""Run a stored run again, from its recorded config, into a new folder."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict

from runner.config.composer import Composer, as_config, unresolved
from runner.errors import InputError, unknown
from runner.launch import launch
from runner.masking import MASK, leaves
from runner.pipeline.plan import Plan
from runner.report.blocks import printable
from runner.results.mappings import flattened
from runner.results.reader import open_stored
from runner.results.result import Result


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m runner rerun", description=__doc__)
    parser.add_argument("path", type=Path, help="a run's folder, or an archive")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="settings to change, such as repeats=5"
    )
    parser.add_argument("--point", help="which run of a sweep: the name of its folder")
    parser.add_argument("--config-dir", help="for your own SoC presets")
    parser.add_argument("--run-command", action="store_true", help="run the script that the stored run names")
    args = parser.parse_intermixed_args(argv)
    result = _stored_result(args.path, args.point)
    composer = Composer(args.config_dir)
    config, plan = compose_again(composer, result, args.overrides, trusts_command=args.run_command)
    return launch(composer, config, plan, [*result.overrides, *args.overrides])


def compose_again(
    composer: Composer, result: Result, overrides: Sequence[str], *, trusts_command: bool = False
) -> tuple[DictConfig, Plan]:
    axes = composer.axes(overrides)
    _require_fresh_trust(result.config, {axis.key for axis in axes})
    if any(len(axis.values) > 1 for axis in axes):
        raise InputError("rerun repeats one run, so each setting takes one value.")
    config = composer.compose([axis.override() for axis in axes if axis.is_group or axis.key.startswith("hydra")])
    config.hydra.mode = RunMode.RUN
    chosen = {axis.key for axis in axes if axis.is_group} | {"hydra"}
    with open_dict(config), composer.clear_errors():
        for key, stored in as_config(result.config, result.masked or []).items():
            if key not in chosen:
                config[key] = stored
        for axis in axes:
            if axis.key not in chosen and not axis.key.startswith("hydra"):
                value = OverridesParser.create().parse_override(axis.override()).value()
                OmegaConf.update(config, axis.key, value, force_add=True)
    if "workload" not in chosen and "workload.command" not in {axis.key for axis in axes}:
        _require_trust_in_command(result.config.get("workload") or {}, trusts_command)
    if missing := [
        key for key, value in leaves(unresolved(config)) if value == MISSING and key in (result.masked or [])
    ]:
        raise InputError(f"Secrets are not stored. Give them again: add {' '.join(f'{key}=...' for key in missing)}")
    composer.check_hydras_settings(config)
    return config, composer.plan(config, axes)


def _stored_result(path: Path, point: str | None) -> Result:
    with open_stored(path.expanduser(), analyse_points=False) as stored:
        results = {run.folder.rstrip("/"): run.record for run in stored.runs}
    if point is None and len(results) == 1:
        return next(iter(results.values()))
    if point is None:
        raise InputError(f"{path} holds {len(results)} runs. Choose one by its folder's name, with --point.")
    if point not in results:
        raise unknown("point", point, results)
    return results[point]


def _require_trust_in_command(workload: dict[str, Any], is_trusted: bool) -> None:
    """A stored run may be somebody else's, and its command can do anything."""
    if "command" not in workload:
        return
    if not workload["command"]:
        raise InputError("This run measured a block of Python code, so it has no command. Run that code again.")
    words = [
        *map(str, workload["command"]),
        *(f"--{key}={value}" for key, value in (workload.get("arguments") or {}).items()),
    ]
    lines = [shlex.join(words), *([f"with the callback {workload['callback']}"] if workload.get("callback") else [])]
    shown = "".join(f"\n  {printable(line)}" for line in lines)
    if any(MASK in str(word) for word in workload["command"]):
        raise InputError(
            f"This run measured a command:{shown}\nSecrets are not stored. Give it as workload.command=[...]."
        )
    if not is_trusted:
        raise InputError(f"This run measured a command:{shown}\nIf you trust it, add --run-command.")


def _require_fresh_trust(config: dict[str, Any], typed: set[str]) -> None:
    """An archive may be somebody else's, and so is its opt-in."""
    for key, value in flattened(config):
        if key.endswith("trust_remote_code") and value and key not in typed:
            raise InputError(f"This run trusted a model's own code. If you trust it too, add {key}=true.")
