"""`python -m runner compare`: did it change, by how much, and why."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from io import StringIO, TextIOWrapper
from pathlib import Path
from typing import TextIO

from runner.analysis.comparison import Comparison, compare
from runner.analysis.gate import Failure, gate_failures
from runner.analysis.pairing import Side, sides_along
from runner.analysis.significance import ACCELERATOR_NOISE, CPU_NOISE, Rule
from runner.errors import InputError, require_range
from runner.report.blocks import printable
from runner.results.outputs import write_output
from runner.results.reader import open_stored
from runner.verbs import users_path

FORMAT_OF_SUFFIX = {".txt": "table", ".md": "markdown", ".csv": "csv", ".json": "json", ".html": "html"}
NOT_TEXT = (".xlsx", ".xls", ".pdf", ".png")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m runner compare", description="Compare each later path with the first.")
    add = parser.add_argument
    add("paths", nargs="+", type=users_path, metavar="PATH", help="a run or a sweep: its folder, or an archive")
    add("--axis", metavar="KEY[=A,B]", help="compare the values of one swept key within a single sweep")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--format", choices=FORMAT_OF_SUFFIX.values(), help="default: by --output's suffix, or table")
    for name in ("json", "csv", "markdown", "html"):
        formats.add_argument(f"--{name}", dest="format", action="store_const", const=name, help=f"--format {name}")
    add("-o", "--output", type=users_path, help="write to this file")
    add("--fail-on-regression", action="store_true", help="exit 1 on a regression, or where one cannot be ruled out")
    add(
        "--least-effect",
        type=float,
        default=Rule.least_effect,
        help="threshold, as a fraction (%(default)s)",
    )
    add("--confidence", type=float, default=Rule.confidence, help="confidence level of the intervals (%(default)s)")
    noise = f"{CPU_NOISE} on a CPU, {ACCELERATOR_NOISE} on an accelerator"
    add("--noise", type=float, help=f"noise between processes, assumed if a side ran only one ({noise})")
    add(
        "--drift", type=float, default=Rule.drift, help="widen the interval by this times the CPU's drift (%(default)s)"
    )
    add(
        "--memory-rise",
        type=float,
        default=Rule.memory_rise,
        help="allowed rise of peak memory, as a fraction (%(default)s)",
    )
    add("--explain", type=int, default=3, metavar="N", help="pairs to explain by operator and code (%(default)s)")
    return parser


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    rule = Rule(options.confidence, options.least_effect, options.noise, options.drift, options.memory_rise)
    require_range("--explain", options.explain, 0, 1000)
    if (len(options.paths) == 1) != bool(options.axis):
        raise InputError("Give two or more runs or sweeps, or one sweep with --axis KEY.")
    suffix = options.output.suffix.lower() if options.output else ""
    if suffix in NOT_TEXT:
        raise InputError(f"compare cannot write {suffix}. Use one of {', '.join(FORMAT_OF_SUFFIX)}.")
    form = options.format or FORMAT_OF_SUFFIX.get(suffix, "table")
    with ExitStack() as stack:
        stored = [stack.enter_context(open_stored(path, analyse_points=False)).masked() for path in options.paths]
        if options.axis:
            sides = sides_along(stored[0], options.axis)
        else:
            sides = [Side(str(path), each.runs) for path, each in zip(options.paths, stored, strict=True)]
        comparison = compare(sides, rule)
        failures = gate_failures(comparison) if options.fail_on_regression else []
        if options.output:
            _write(comparison, failures, form, options, text := StringIO(newline=""))
            write_output(options.output, text.getvalue())
            print(options.output)
            for failure in failures:
                print(printable(f"fails: {failure.name}: {failure.reason}"), file=sys.stderr)
        else:
            _write(comparison, failures, form, options, sys.stdout)
    if options.fail_on_regression and not comparison.pairs and not failures:
        raise InputError("No case was timed on both sides, so --fail-on-regression has checked nothing.")
    return int(bool(failures))


def _write(comparison: Comparison, failures: list[Failure], form: str, options: Namespace, file: TextIO) -> None:
    """Each format imports only what it needs: start-up is most of the time that a comparison takes."""
    if form in ("json", "csv"):
        from runner.report import compare_data

        if form == "json":
            compare_data.write_json(comparison, options.explain, file)
        else:
            compare_data.write_rows(comparison, file)
        return
    from runner.report.compare_page import compare_page
    from runner.report.links import Links

    links = Links(options.output.parent if options.output else Path())
    page = compare_page(comparison, options.explain, failures, links, in_full=form == "html")
    if form == "html":
        from runner.report.html import as_html

        if isinstance(file, TextIOWrapper):
            # As the page itself says, whatever the terminal's encoding.
            file.reconfigure(encoding="utf-8")
        file.write(as_html(page))
    elif form == "markdown":
        from runner.report.markdown import as_markdown

        file.write(as_markdown(page))
    else:
        from rich.console import Console

        from runner.report.terminal import print_page

        print_page(page, Console(file=file))
