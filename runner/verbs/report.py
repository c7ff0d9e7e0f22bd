"""`python -m runner report`: write the HTML report of a stored run or sweep."""

from argparse import ArgumentParser
from pathlib import Path

from runner.report.html import as_html, page_of
from runner.report.links import REPORT
from runner.results.files import RESULT
from runner.results.outputs import write_output
from runner.results.reader import open_stored
from runner.verbs import users_path


def main(argv: list[str]) -> int:
    parser = ArgumentParser(prog="python -m runner report", description="Write one HTML file that works offline.")
    parser.add_argument("path", type=users_path, help="a run or a sweep: its folder, or an archive")
    parser.add_argument(
        "-o", "--output", type=users_path, help=f"default: {REPORT} in the folder, or beside the archive"
    )
    options = parser.parse_args(argv)
    with open_stored(options.path, analyse_points=False) as stored:
        source, path = stored.files.path, options.path
        is_of_a_folder = path.is_dir() or path.name == RESULT
        target: Path = options.output or (source / REPORT if is_of_a_folder else path.with_suffix(".html"))
        if target.is_dir():
            target /= REPORT
        page = page_of(stored.masked(), target.parent)
    write_output(target, as_html(page))
    print(target)
    return 0
