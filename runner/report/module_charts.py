"""What each module of a model takes."""

from collections import Counter
from collections.abc import Iterator, Sequence

from runner import units
from runner.analysis.facts import flops_by_module
from runner.report.blocks import Block, Chart, number, table_of, text
from runner.report.charts import Mark, rows
from runner.results.result import CaseResult

MOST_BARS = 10
LETTERS_ON_A_PHONE = 44
REPEATED = "A * stands for every copy of a repeated block."


def flops_blocks(case: CaseResult) -> Iterator[Block]:
    if not (modules := flops_by_module(case)):
        return
    note = f"Counted, forward and backward. {REPEATED}"
    yield shares_chart("FLOPs by module", modules, sum(flops for _, flops in modules), units.flops, "muted", note)
    table = [{"module": text(name), "model FLOPs": number(flops, units.flops)} for name, flops in modules]
    yield table_of("FLOPs by module", table, folded=True)


def shares_chart(
    title: str, parts: Sequence[tuple[str, float]], whole: float, unit: units.Unit, style: str, note: str
) -> Chart:
    """`parts` are by module, the largest first."""
    shown, rest = list(parts[:MOST_BARS]), parts[MOST_BARS:]
    if rest:
        shown.append((units.plural(len(rest), "other"), sum(amount for _, amount in rest)))
    lanes = [
        (label, [Mark(0, f"{name}: {unit(amount)}", style, amount / whole, label=unit(amount))])
        for label, (name, amount) in zip(short_names([name for name, _ in shown]), shown, strict=True)
    ]
    return Chart(title, rows(lanes, units.exact_percent, names_above=True), note)


def short_names(paths: Sequence[str]) -> list[str]:
    """A long path loses its start, unless that is what tells it from another."""
    tails = [_tail(path) for path in paths]
    uses = Counter(tails)
    return [tail if uses[tail] == 1 else path for tail, path in zip(tails, paths, strict=True)]


def _tail(path: str) -> str:
    names = path.split(".")
    while len(names) > 2 and len(".".join(names)) > LETTERS_ON_A_PHONE:
        del names[0]
    return path if len(names) > path.count(".") else "…" + ".".join(names)
