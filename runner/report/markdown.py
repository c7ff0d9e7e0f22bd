"""A page as Markdown, for a pull request or a CI job's summary. Charts and folded tables are left out."""

import re
from collections.abc import Iterable, Iterator

from runner.report.blocks import Block, Code, Notes, Page, Table, printable

# An underscore between letters is never emphasis, and names are full of them.
MARKUP = re.compile(r"[\\`*\[\]<|&~#$@]|(?<![^\W_])_|_(?![^\W_])")


def as_markdown(page: Page) -> str:
    parts = [f"# {_escaped(page.title)}", _escaped(page.subtitle)]
    for section in page.sections:
        parts += [f"## {_escaped(section.title)}"] if section.title else []
        parts += (part for block in section.blocks for part in _paragraphs(block))
    return printable("\n\n".join(parts) + "\n")


def _escaped(words: str) -> str:
    return MARKUP.sub(r"\\\g<0>", " ".join(words.split()))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _paragraphs(block: Block) -> Iterator[str]:
    match block:
        case Table(folded=False):
            yield f"### {_escaped(block.title)}"
            alignment = ("--:" if numeric else "---" for numeric in block.numeric_columns())
            body = (_row(_escaped(cell.text) for cell in row) for row in block.rows)
            yield "\n".join([_row(map(_escaped, block.columns)), _row(alignment), *body])
            if block.note:
                yield _escaped(block.note)
        case Notes():
            yield "\n".join(f"- {_escaped(line.text)}" for line in block.lines)
        case Code():
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", block.text)), default=0))
            yield f"### {_escaped(block.title)}"
            yield f"{fence}{'diff' if block.is_diff else ''}\n{block.text}\n{fence}"
