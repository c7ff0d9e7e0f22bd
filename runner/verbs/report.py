"""`python -m runner report`: write the HTML report of a stored run or sweep."""

import os
from argparse import ArgumentParser
from contextlib import ExitStack
from pathlib import Path

from runner.report.html import as_html, page_of
from runner.report.links import REPORT
from runner.results.files import RESULT
from runner.results.outputs import write_output
from runner.results.reader import joined, open_stored
from runner.verbs import users_path


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="python -m runner report", description="Write one HTML file that works offline.")
    what = "a run, a sweep or a folder of runs, or an archive of one; runs of several commits give their history"
    parser.add_argument("paths", nargs="+", type=users_path, metavar="PATH", help=what)
    parser.add_argument(
        "-o", "--output", type=users_path, help=f"default: {REPORT} in the folder, or beside the archive"
    )
    options = parser.parse_intermixed_args(argv)
    paths = list({os.path.realpath(path): path for path in options.paths}.values())
    with ExitStack() as stack:
        stored = joined([stack.enter_context(open_stored(path, analyse_points=False)).masked() for path in paths])
        target: Path = options.output or _default_target(paths)
        if target.is_dir():
            target /= REPORT
        page = page_of(stored, target.parent)
    write_output(target, as_html(page))
    print(target)
    return 0


def _default_target(paths: list[Path]) -> Path:
    path, *others = paths
    if others:
        return Path(REPORT)
    if path.is_dir():
        return path / REPORT
    return path.with_name(REPORT) if path.name == RESULT else path.with_suffix(".html")
