"""Hydra's command line: show something, run once, or sweep."""

from argparse import Namespace
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from hydra.types import RunMode

from runner.config.composer import Composer, argument_parser, unresolved
from runner.config.overrides import Axis
from runner.errors import InputError
from runner.garbage import collections_paused
from runner.masking import Secrets
from runner.pipeline.executor import Job


def run_command(argv: list[str]) -> int:
    # Hydra's own parsing refuses a flag between two overrides.
    args, others = argument_parser().parse_known_intermixed_args(argv)
    if others:
        raise InputError(f"Unknown flag {others[0]}. Write a setting as key=value, with no dashes. See --help.")
    if args.config_path:
        raise InputError("--config-path would hide the built-in configs. Use --config-dir, which adds to them.")
    composer = Composer(args.config_dir, args.config_name)
    if args.shell_completion:
        composer.hydra.shell_completion(composer.config_name, args.overrides)
        return 0
    axes = composer.axes(args.overrides)
    if args.help or args.hydra_help or args.cfg or args.info:
        _show(composer, args, axes)
        return 0
    config = composer.compose([axis.override() for axis in axes])
    composer.check_hydras_settings(config)
    if args.multirun or config.hydra.mode == RunMode.MULTIRUN:
        from runner.sweep.command import start_sweep

        return start_sweep(composer, config, axes)
    for axis in axes:
        if len(axis.values) > 1:
            raise InputError(f"{axis.key} has several values. Add -m to sweep them, or write a list as [a,b].")
    config.hydra.mode = RunMode.RUN
    plan = composer.plan(config, axes)
    if not plan.script:
        from runner.isolation.pool import shared_pool

        shared_pool().warm_ahead(Job(plan, Path()))
    # Only now, so that a bad setting is refused without this wait, and the server imports meanwhile.
    from runner.launch import launch

    return launch(composer, config, plan, args.overrides)


@collections_paused()
def _show(composer: Composer, args: Namespace, axes: list[Axis]) -> None:
    overrides = args.overrides = [axis.override() for axis in axes]
    hydra, name = composer.hydra, composer.config_name
    secrets = Secrets().learn_arguments(overrides)
    if args.cfg and not (args.help or args.hydra_help or args.info):
        # In a sweep, a stage that the first point lacks may run in another.
        is_sweep = any(len(axis.values) > 1 for axis in axes)
        secrets = composer.plan(composer.compose(overrides), [] if is_sweep else axes).secrets
    elif overrides or args.config_dir:
        secrets.learn(unresolved(composer.compose(overrides)))
    # Hydra prints these itself.
    with composer.clear_errors(), redirect_stdout(StringIO()) as shown:
        if args.help:
            hydra.app_help(name, argument_parser(), args)
        elif args.hydra_help:
            hydra.hydra_help(name, argument_parser(), args)
        elif args.info:
            hydra.show_info(args.info, name, overrides)
        else:
            hydra.show_cfg(name, overrides, args.cfg, args.package, args.resolve)
    print(secrets.mask(shown.getvalue()), end="")
