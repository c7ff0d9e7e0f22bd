"""A comparison for people: the verdicts, then the causes."""

import math
from collections.abc import Iterator

from runner import units
from runner.analysis.causes import BREAKDOWNS, Difference, fact_differences, setup_differences, shown, time_differences
from runner.analysis.changes import comparison_findings
from runner.analysis.code_diff import code_difference
from runner.analysis.comparison import Comparison, Pair
from runner.analysis.gate import Failure
from runner.analysis.measures import STEP_TIME
from runner.analysis.significance import CPU_MEMORY_NOISE
from runner.report.blocks import (
    TONE_OF_VERDICT,
    Block,
    Cell,
    Chart,
    Code,
    Findings,
    Notes,
    Page,
    Table,
    Tone,
    grouped_notes,
    number,
    table_of,
    text,
)
from runner.report.charts import Mark, rows
from runner.report.compare_sides import sides_table
from runner.report.distributions import distributions
from runner.report.links import Links

TONES_OF_MEMORY: dict[str, Tone] = {"less": "good", "more": "bad", "same": "plain"}
MOST_ROWS_IN_BRIEF = 60
MOST_CHANGES_IN_BRIEF = 6
MOST_SIDES_IN_BRIEF = 12
MOST_CHARTED = 24


def compare_page(
    comparison: Comparison, explained: int, failures: list[Failure], links: Links, *, in_full: bool
) -> Page:
    """`failures` are the gate's, if it was asked for. `in_full` is for a browser, with room for every row and chart."""
    first, *later = (side.name for side in comparison.sides)
    tally = [f"{comparison.tally[verdict]:,} {verdict}" for verdict in TONE_OF_VERDICT if comparison.tally[verdict]]
    if hungry := sum(pair.takes_more_memory for pair in comparison.pairs):
        tally.append(f"{hungry:,} with more peak memory")
    summary = ", ".join(tally) or "Nothing was timed on both sides"
    page = Page(f"{', '.join(later)} against {first}", f"{summary}. A is {first}; a ratio is B's time over A's.")
    ranked = comparison.by_change()
    pairs = comparison.pairs if in_full or len(ranked) <= MOST_ROWS_IN_BRIEF else ranked
    most = None if in_full else MOST_ROWS_IN_BRIEF
    caveats = [(comparison.name_of(pair), text(note, "warning")) for pair in ranked for note in pair.caveats]
    notes = Notes(grouped_notes(caveats).lines[:most])
    if comparison.advice and not in_full:
        notes.lines.append(text(f"Inconclusive. {comparison.advice}"))
    page.add(
        "",
        Findings(comparison_findings(comparison)) if in_full else None,
        _failures(comparison, failures).cut(most),
        _verdicts(comparison, pairs).cut(most),
        notes,
        sides_table(comparison.pairs if in_full else ranked, links).cut(None if in_full else MOST_SIDES_IN_BRIEF),
        _memory(comparison, pairs).cut(most),
        _unpaired(comparison, links).cut(most),
    )
    if in_full and ranked:
        samples = distributions(f"Samples of {ranked[0].name}", [("A", ranked[0].a.timing), ("B", ranked[0].b.timing)])
        page.add("", _intervals(comparison, ranked[:MOST_CHARTED]), samples)
    setup = _setup(comparison).cut(most)
    alike = Notes([text("Config, versions and device are the same.", "muted")] if comparison.runs else [])
    page.add("What differs", setup if setup.rows else alike, _facts(comparison, ranked).cut(most))
    for pair in ranked[:explained]:
        page.add(f"Where the time went: {comparison.name_of(pair)}", *_explanation(pair, in_full))
    return page


def _place(comparison: Comparison, side: str, point: str = "", case: str | None = None) -> dict[str, Cell]:
    return {"side": text(side if len(comparison.sides) > 2 else None), "point": text(point or None), "case": text(case)}


def _verdicts(comparison: Comparison, pairs: list[Pair]) -> Table:
    tones = [TONE_OF_VERDICT[pair.change.verdict] for pair in pairs]
    table = [
        {
            **_place(comparison, pair.b.side.name, pair.point, pair.b.case.name),
            "A": number(pair.a.estimate.seconds, units.seconds),
            "B": number(pair.b.estimate.seconds, units.seconds),
            "ratio": number(pair.time.ratio, units.ratio, "muted" if pair.rate else tone),
            "judged by": text(pair.rate and pair.rate.title),
            "for equal work": number(pair.change.ratio if pair.rate else None, units.ratio, tone),
            "interval": Cell(pair.interval, pair.change.low),
            "processes": text(_processes(pair)),
            "verdict": text(pair.change.verdict, tone),
        }
        for pair, tone in zip(pairs, tones, strict=True)
    ]
    note = f"All intervals hold with {comparison.rule.confidence * 100:g}% confidence."
    note += f" A change under {comparison.rule.least_effect * 100:g}% does not count."
    if any(min(pair.a.estimate.processes, pair.b.estimate.processes) == 1 for pair in pairs):
        note += " With one process, the noise between processes is assumed, not measured."
    if any(pair.rate for pair in pairs):
        note += " Where the work differs, the interval and the verdict are of the time for equal tokens or FLOPs."
    return table_of("Verdicts", table, note)


def _memory(comparison: Comparison, pairs: list[Pair]) -> Table:
    table = []
    for pair in pairs:
        old, new, change = pair.a.case.peak_memory, pair.b.case.peak_memory, pair.memory
        tone = TONES_OF_MEMORY[change.verdict] if change else "plain"
        if old or new:
            row = _place(comparison, pair.b.side.name, pair.point, pair.b.case.name)
            row |= {"A": number(old, units.size), "B": number(new, units.size)}
            row["ratio"] = number(change.ratio if change else None, units.ratio, tone)
            table.append(row | {"verdict": text(change and change.verdict, tone)})
    note = f"A change of up to {comparison.rule.memory_rise * 100:g}% does not count."
    if any(pair.b.run.record.device.kind == "cpu" for pair in pairs):
        note += f" On a CPU, nor does one of up to {units.size(CPU_MEMORY_NOISE)}."
    return table_of("Peak memory", table, note)


def _failures(comparison: Comparison, failures: list[Failure]) -> Table:
    table = [
        _place(comparison, each.side, each.point, each.case) | {"why": text(each.reason, "bad")} for each in failures
    ]
    return table_of("Why --fail-on-regression fails", table)


def _unpaired(comparison: Comparison, links: Links) -> Table:
    table = []
    for entry in sorted(comparison.unpaired, key=lambda entry: not entry.is_regression):
        side = "A" if entry.side == comparison.sides[0].name else "B" if len(comparison.sides) == 2 else entry.side
        why = text(entry.reason, "bad" if entry.is_regression else "plain")
        place = {"side": text(side, link=links.to_run(entry.run)), "point": text(entry.point or None)}
        table.append(place | {"case": text(entry.case), "why": why})
    return table_of("Not compared", table)


def _values(entry: Difference) -> dict[str, Cell]:
    sides = {"A": entry.a, "B": entry.b}
    return {name: text(shown(value), "muted" if value is None else "plain") for name, value in sides.items()}


def _setup(comparison: Comparison) -> Table:
    many = len(comparison.runs) >= len(comparison.sides)
    table = [
        _place(comparison, entry.side)
        | {"key": text(entry.key), **_values(entry), "runs": number(entry.runs if many else None, units.count)}
        for entry in setup_differences(comparison)
    ]
    return table_of("Config, versions and device", table)


def _facts(comparison: Comparison, pairs: list[Pair]) -> Table:
    table = [
        {"case": text(comparison.name_of(pair) if len(pairs) > 1 else None), "fact": text(entry.key), **_values(entry)}
        for pair in pairs
        for entry in fact_differences(pair)
    ]
    return table_of("FLOPs, compiling and fallbacks", table)


def _explanation(pair: Pair, in_full: bool) -> Iterator[Block]:
    by_operator = [entry.change for entry in time_differences(pair, "operators")]
    for by, column in zip(BREAKDOWNS, ("kind", "module", "operator", "kernel"), strict=True):
        changes = time_differences(pair, by)
        # A CPU's kernels are its operators.
        if by == "kernels" and [entry.change for entry in changes] == by_operator:
            continue
        table = [
            [
                text(entry.name if in_full else units.clipped(entry.name, 70)),
                number(entry.a, units.seconds),
                number(entry.b, units.seconds),
                number(entry.change, units.signed(units.seconds)),
            ]
            for entry in (changes if in_full else changes[:MOST_CHANGES_IN_BRIEF])
        ]
        note = "One profiled step per side, with no interval." if by == "split" else ""
        if note and pair.measure is not STEP_TIME:
            note += " The two steps do different work."
        if any(entry.a is None or entry.b is None for entry in changes[: len(table)]):
            note = "A dash: absent on that side, or too short to be among those recorded."
        yield Table(f"By {column}", [column, "A", "B", "change"], table, note)
    if code := code_difference(pair):
        sides = (("A", code.kernels_only_in_a), ("B", code.kernels_only_in_b))
        yield Notes([text(f"Kernels only in {side}: {units.some(names)}") for side, names in sides if names])
        same = Notes([text("The generated code is the same.", "muted")])
        yield Code("Generated code", code.diff, is_diff=True) if code.diff else same


def _processes(pair: Pair) -> str:
    return f"{pair.paired} pairs" if pair.paired else f"{pair.a.estimate.processes} + {pair.b.estimate.processes}"


def _intervals(comparison: Comparison, pairs: list[Pair]) -> Chart:
    lanes = []
    for pair in pairs:
        ratio, verdict = pair.change.ratio, pair.change.verdict
        # On a log scale, so that half and double are as far from no change. The widest are cut at tenfold.
        low, high = max(pair.change.low, ratio / 10), min(pair.change.high, ratio * 10)
        tooltip = f"{pair.name}: {units.ratio(ratio)}, {pair.interval}, {verdict}"
        style = {"faster": "good", "slower": "bad", "same": "measured"}.get(verdict, "muted")
        marks = [Mark(math.log(low), tooltip, f"{style} faint", math.log(high)), Mark(math.log(ratio), tooltip, style)]
        lanes.append((comparison.name_of(pair), marks))
    plot = rows(lanes, lambda value: units.ratio(math.exp(value)))
    return Chart(
        "Ratios with their intervals", plot, "The largest changes, as the time for equal work. Left of 1 is faster."
    )
