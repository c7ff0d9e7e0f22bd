"""Run your own script, unchanged, and measure its steps."""

import argparse

from hydra.types import RunMode

from runner.config.composer import Composer
from runner.config.quoting import literal
from runner.errors import InputError
from runner.launch import launch

USAGE = "python -m runner measure [KEY=VALUE ...] -- (train.py | -m pkg.mod | torchrun ...) [ARGUMENTS]"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(usage=USAGE, prog="python -m runner measure", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, such as workload.steps=50")
    parser.add_argument("--config-dir", help="for your own SoC presets and experiments")
    end = argv.index("--") if "--" in argv else len(argv)
    if not (command := argv[end + 1 :]) and not {"-h", "--help"} & set(argv):
        raise InputError(f"Put the script and its arguments after `--`: {USAGE}")
    args, others = parser.parse_known_intermixed_args(argv[:end])
    if others:
        raise InputError(
            f"Unknown flag {others[0]}. Your script's flags go after `--`. Our settings look like workload.steps=50."
        )
    composer, overrides = Composer(args.config_dir), ["workload=script", *args.overrides]
    axes = composer.axes(overrides)
    if any(len(axis.values) > 1 for axis in axes):
        raise InputError("measure makes one run. To sweep, use `python -m runner -m workload=script ...`.")
    config = composer.compose([axis.override() for axis in axes])
    if config.workload.get("command") != []:
        raise InputError("measure takes its script after `--`, and no other workload or workload.command.")
    # Past Hydra's grammar, so that each word stays as it was typed.
    config.workload.command, config.hydra.mode = literal(command), RunMode.RUN
    composer.check_hydras_settings(config)
    return launch(composer, config, composer.plan(config, axes), overrides)
