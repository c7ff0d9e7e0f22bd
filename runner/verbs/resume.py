"""Run the points of a sweep that have not finished."""

import argparse
from pathlib import Path

from runner.sweep.resume import resume_sweep


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m runner resume", description=__doc__)
    parser.add_argument("path", type=Path, help="the sweep's folder")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="a new timeout, or a secret that was typed"
    )
    parser.add_argument("--remeasure", action="store_true", help="also run the points of an earlier version again")
    options = parser.parse_intermixed_args(argv)
    return resume_sweep(options.path, options.overrides, remeasure=options.remeasure)
