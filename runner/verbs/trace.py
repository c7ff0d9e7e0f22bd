"""`python -m runner trace PATH`: the step time, MFU and losses of a job that a profiler recorded."""

from argparse import ArgumentParser

from runner.verbs import users_path


def main(argv: list[str]) -> int:
    parser = ArgumentParser(
        prog="python -m runner trace",
        description="Measure a job from its trace. It needs no accelerator.",
        epilog="Settings follow as for a run, such as soc=910b2, workload.marker=NAME and hydra.run.dir=DIR.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "path",
        type=users_path,
        metavar="PATH",
        help="a trace of torch.profiler, an Ascend profile, or a folder of those for many ranks",
    )
    parser.add_argument("settings", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("--config-dir", help="a folder of your own YAML, such as soc/NAME.yaml")
    options = parser.parse_intermixed_args(argv)

    from runner.command import run_command
    from runner.config.quoting import quote
    from runner.errors import InputError
    from runner.profiles.sources import find_sources

    # Now, so that a wrong file is refused before torch is imported or a folder is made.
    find_sources(options.path)
    if more := [word for word in options.settings if "=" not in word and not word.startswith("~")]:
        raise InputError(f"trace takes one PATH, and {more[0]} is a second. For many ranks, give their folder.")
    where = ["--config-dir", options.config_dir] if options.config_dir else []
    path = quote(str(options.path.absolute()))
    return run_command([*where, "workload=trace", f"workload.path={path}", *options.settings])
