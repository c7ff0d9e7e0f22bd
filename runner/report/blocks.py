"""What a page is made of. Terminal, Markdown and HTML each draw the same blocks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from runner.report.charts import Plot
from runner.results.result import Finding
from runner.units import UNKNOWN, Unit, some

Tone = Literal["plain", "bound", "stand_in", "good", "bad", "warning", "muted"]
DIFF_TONES: dict[str, Tone] = {"+": "good", "-": "bad"}
TONE_OF_VERDICT: dict[str, Tone] = {"faster": "good", "slower": "bad", "same": "plain", "inconclusive": "muted"}
# Control characters would drive a terminal, and a lone surrogate cannot be encoded.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(slots=True)
class Cell:
    text: str
    value: float | None = None
    """What a number sorts by."""
    tone: Tone = "plain"
    link: str | None = None
    heat: float | None = None
    """From 0 to 1: how dark the cell is in a heat map."""


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    folded: bool = False

    def numeric_columns(self) -> list[bool]:
        return [any(row[column].value is not None for row in self.rows) for column in range(len(self.columns))]

    def cut(self, most: int | None) -> "Table":
        if most is None or len(self.rows) <= most:
            return self
        note = f"{len(self.rows) - most:,} more rows are left out. {self.note}"
        return replace(self, rows=self.rows[:most], note=note)


@dataclass
class Figure:
    label: str
    text: str
    note: str = ""


@dataclass
class Figures:
    """The headline figures of one case."""

    title: str
    figures: list[Figure]
    tone: Tone = "plain"
    note: str = ""


@dataclass
class Notes:
    lines: list[Cell]


@dataclass
class Findings:
    findings: list[Finding]


@dataclass
class Chart:
    title: str
    plot: Plot
    note: str = ""
    wide: bool = False


@dataclass
class Code:
    title: str
    text: str
    anchor: str = ""
    is_diff: bool = False
    note: str = ""
    link: str | None = None
    """Where the note leads."""


Block = Table | Figures | Notes | Findings | Chart | Code


@dataclass
class Section:
    title: str
    blocks: list[Block]


@dataclass
class Page:
    title: str
    subtitle: str
    sections: list[Section] = field(default_factory=list)

    def add(self, title: str, *blocks: Block | None) -> None:
        """A section of whichever blocks have something to show; none if no block has."""
        if shown := [block for block in blocks if block is not None and not is_empty(block)]:
            self.sections.append(Section(title, shown))


def is_empty(block: Block) -> bool:
    match block:
        case Table(rows=items) | Figures(figures=items) | Notes(lines=items) | Findings(findings=items):
            return not items
    return False


def printable(words: str) -> str:
    return UNPRINTABLE.sub("\ufffd", words)


def text(value: object, tone: Tone = "plain", link: str | None = None) -> Cell:
    return Cell(UNKNOWN, tone="muted") if value is None else Cell(str(value), tone=tone, link=link)


def number(value: float | None, unit: Unit, tone: Tone = "plain", prefix: str = "") -> Cell:
    return Cell(UNKNOWN, tone="muted") if value is None else Cell(prefix + unit(value), value, tone)


def table_of(title: str, rows: Sequence[Mapping[str, Cell]], note: str = "", *, folded: bool = False) -> Table:
    """Each row holds its cells by column. A column that is blank in every row is left out."""
    columns = [name for name in (rows[0] if rows else ()) if any(row[name].text not in (UNKNOWN, "") for row in rows)]
    return Table(title, columns, [[row[name] for name in columns] for row in rows], note, folded)


def grouped_notes(notes: Iterable[tuple[str, Cell]]) -> Notes:
    """Notes about named things, where those that share a note share a line. A lone thing needs no name."""
    saying: dict[tuple[str, Tone], list[str]] = defaultdict(list)
    for name, note in notes:
        saying[note.text, note.tone].append(name)
    lines = [text(f"{some(names)}: {words}" if any(names) else words, tone) for (words, tone), names in saying.items()]
    return Notes(lines)
