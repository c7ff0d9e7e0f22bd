"""Blocks drawn with rich, and the table that ends every run."""

from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path

import rich.table
from rich import box
from rich.console import Console
from rich.segment import Segments
from rich.text import Text

from runner import units
from runner.analysis.facts import profiled_seconds
from runner.analysis.findings import top_findings
from runner.report.blocks import (
    DIFF_TONES,
    Block,
    Cell,
    Code,
    Figures,
    Findings,
    Notes,
    Page,
    Table,
    Tone,
    is_empty,
    printable,
)
from runner.report.headline import headline, warnings
from runner.results.result import Result

STYLES: dict[Tone, str] = {
    "plain": "",
    "bound": "italic magenta",
    "stand_in": "cyan",
    "good": "green",
    "bad": "bold red",
    "warning": "yellow",
    "muted": "dim",
}
MOST_CODE_LINES = 24
WIDTH_OF_A_LOG = 200
LEAST_WIDTH_OF_A_COLUMN = 13


def print_run(result: Result, folder: Path, console: Console) -> None:
    print_blocks([*headline(result), warnings(result)], console)
    if not result.is_suite and result.status == "ok":
        _print_why_not_more(result, console)
    console.print(Text.assemble(("Folder: ", "bold"), printable(str(folder))), soft_wrap=True)


def _print_why_not_more(result: Result, console: Console) -> None:
    for case in result.cases:
        if case.profile and (modules := {name: each.seconds for name, each in case.profile.modules.items()}):
            _print_largest("Most time", modules, profiled_seconds(case.profile), console)
        if case.memory:
            inferred = case.memory.inferred
            parts = {part + " (inferred)" * (part in inferred): size for part, size in case.memory.parts.items()}
            _print_largest("Peak memory", parts, sum(parts.values()), console)
    if findings := top_findings(result):
        _print_heading("Findings", "", console)
        print_blocks([Findings(findings)], console)


def _print_largest(title: str, amounts: Mapping[str, float], whole: float, console: Console) -> None:
    largest = [f"{name} {amount / (whole or 1):.0%}" for name, amount in islice(amounts.items(), units.MOST_NAMED)]
    _print_line(Cell(f"{title}: {', '.join(largest)}"), console)


def print_page(page: Page, console: Console) -> None:
    _print_line(Cell(f"{page.title}\n{page.subtitle}"), console)
    for section in page.sections:
        if section.title:
            _print_heading(f"== {section.title}", "", console)
        print_blocks(section.blocks, console)


def _styled(words: str, style: str) -> Text:
    """Never a plain string, which rich would read as markup."""
    return Text(printable(words), style)


def _print_line(line: Cell, console: Console) -> None:
    console.print(_styled(line.text, STYLES[line.tone]), soft_wrap=True)


def print_blocks(blocks: Iterable[Block], console: Console) -> None:
    for block in blocks:
        if is_empty(block):
            continue
        match block:
            case Figures():
                _print_figures(block, console)
            case Table(folded=False):
                _print_table(block, console)
            case Notes():
                for line in block.lines:
                    _print_line(line, console)
            case Findings():
                for rank, finding in enumerate(block.findings, 1):
                    saving = f" (a fix may save {units.seconds(finding.seconds)})" if finding.seconds else ""
                    _print_line(Cell(f"{rank}. {finding.message}{saving}. {finding.advice}"), console)
            case Code():
                _print_code(block, console)


def _print_heading(title: str, style: str, console: Console) -> None:
    console.print()
    console.print(_styled(title, f"bold {style}"), soft_wrap=True)


def _print_figures(block: Figures, console: Console) -> None:
    style = STYLES[block.tone]
    _print_heading(block.title, style, console)
    if block.note:
        _print_line(Cell(block.note, tone="muted"), console)
    grid = rich.table.Table(box=box.ASCII if block.tone == "bound" else box.ROUNDED, show_header=False, style=style)
    grid.add_column()
    grid.add_column(justify="right", no_wrap=True)
    grid.add_column()
    for figure in block.figures:
        grid.add_row(_styled(figure.label, style), _styled(figure.text, f"bold {style}"), _styled(figure.note, "dim"))
    console.print(grid)


def as_grid(block: Table) -> rich.table.Table:
    grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, numeric in zip(block.columns, block.numeric_columns(), strict=True):
        grid.add_column(_styled(column, ""), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    for row in block.rows:
        grid.add_row(*(_styled(cell.text, STYLES[cell.tone]) for cell in row))
    return grid


def _print_table(block: Table, console: Console) -> None:
    _print_heading(block.title, "", console)
    # A log has no width to fold names at, and on a narrow terminal long lines read better than squeezed columns.
    width = max(console.width, LEAST_WIDTH_OF_A_COLUMN * len(block.columns)) if console.is_terminal else WIDTH_OF_A_LOG
    console.print(Segments(console.render(as_grid(block), console.options.update_width(width))), crop=False)
    if block.note:
        _print_line(Cell(block.note, tone="muted"), console)


def _print_code(block: Code, console: Console) -> None:
    _print_heading(block.title, "", console)
    lines = block.text.splitlines()
    for line in lines[:MOST_CODE_LINES]:
        _print_line(Cell(line[:WIDTH_OF_A_LOG], tone=DIFF_TONES.get(line[:1], "plain")), console)
    if len(lines) > MOST_CODE_LINES:
        _print_line(Cell(f"{len(lines) - MOST_CODE_LINES:,} more lines with --format html", tone="muted"), console)
