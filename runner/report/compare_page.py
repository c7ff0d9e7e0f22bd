"""A comparison for people: the verdicts, then the causes."""

import math
from collections.abc import Iterator

from runner import units
from runner.analysis.causes import fact_differences, setup_differences, time_changes
from runner.analysis.code_diff import code_difference
from runner.analysis.comparison import Comparison, Pair
from runner.analysis.gate import Failure
from runner.analysis.significance import CPU_MEMORY_NOISE, Verdict
from runner.report.blocks import (
    Block,
    Cell,
    Chart,
    Code,
    Finding,
    Findings,
    Notes,
    Page,
    Table,
    Tone,
    grouped_notes,
    number,
    some,
    text,
    without_blank_columns,
)
from runner.results.fields import field

TONES: dict[Verdict, Tone] = {"faster": "good", "slower": "bad", "same": "plain", "inconclusive": "muted"}
TONES_OF_MEMORY: dict[str, Tone] = {"less": "good", "more": "bad", "same": "plain"}
MOST_ROWS_IN_BRIEF = 60
MOST_CHANGES_IN_BRIEF = 6
MOST_CHARTED = 24
LONGEST_VALUE = 200


def compare_page(comparison: Comparison, explained: int, failures: list[Failure], *, in_full: bool) -> Page:
    """`failures` are the gate's, if it was asked for. `in_full` is for a browser, with room for every row and chart."""
    first, *later = (side.name for side in comparison.sides)
    tally = [f"{comparison.tally[verdict]:,} {verdict}" for verdict in TONES if comparison.tally[verdict]]
    if hungry := sum(pair.takes_more_memory for pair in comparison.pairs):
        tally.append(f"{hungry:,} with more peak memory")
    summary = ", ".join(tally) or "Nothing was timed on both sides"
    page = Page(f"{', '.join(later)} against {first}", f"{summary}. A is {first}; a ratio is B's time over A's.")
    ranked = comparison.by_change()
    pairs = comparison.pairs if in_full or len(ranked) <= MOST_ROWS_IN_BRIEF else ranked
    tables = [
        _verdicts(comparison, pairs),
        _memory(comparison, pairs),
        _unpaired(comparison),
        _failures(comparison, failures),
    ]
    tables += [_setup(comparison), _facts(comparison, ranked)]
    verdicts, memory, unpaired, failed, setup, facts = (
        table if in_full else table.cut(MOST_ROWS_IN_BRIEF) for table in tables
    )
    notes = grouped_notes(
        [(_name(comparison, pair), Cell(note, tone="warning")) for pair in ranked for note in pair.caveats]
    )
    notes.lines = notes.lines if in_full else notes.lines[:MOST_ROWS_IN_BRIEF]
    if comparison.advice and not in_full:
        notes.lines.append(text(f"Inconclusive. {comparison.advice}"))
    page.add(
        "", Findings(_findings(comparison, ranked)) if in_full else None, failed, verdicts, notes, memory, unpaired
    )
    if in_full and ranked:
        page.add("", _intervals(comparison, ranked[:MOST_CHARTED]), _distributions(ranked[0]))
    alike = Notes([text("Config, versions and device are the same.", "muted")] if comparison.runs else [])
    page.add("What differs", setup if setup.rows else alike, facts)
    for pair in ranked[:explained]:
        page.add(f"Where the time went: {_name(comparison, pair)}", *_explanation(pair, in_full))
    return page


def _name(comparison: Comparison, pair: Pair) -> str:
    return f"{pair.b.side.name} {pair.name}" if len(comparison.sides) > 2 else pair.name


def _side(comparison: Comparison, name: str) -> Cell:
    return text(name if len(comparison.sides) > 2 else None)


def _interval(pair: Pair) -> str:
    low, high = pair.judgement.low, pair.judgement.high
    return f"{units.ratio(low)} to {units.ratio(high)}" if high < 1000 * low else "too wide to tell"


def _verdicts(comparison: Comparison, pairs: list[Pair]) -> Table:
    rows = [
        [
            _side(comparison, pair.b.side.name),
            text(pair.point or None),
            text(pair.b.case["name"]),
            number(pair.a.estimate.seconds, units.seconds),
            number(pair.b.estimate.seconds, units.seconds),
            number(pair.judgement.ratio, units.ratio, TONES[pair.judgement.verdict]),
            Cell(_interval(pair), pair.judgement.low),
            text(f"{pair.a.estimate.processes} + {pair.b.estimate.processes}"),
            text(pair.judgement.verdict, TONES[pair.judgement.verdict]),
        ]
        for pair in pairs
    ]
    rule = comparison.rule
    columns = ["side", "point", "case", "A", "B", "ratio", "interval", "processes", "verdict"]
    note = f"The intervals hold together with {rule.confidence * 100:g}% confidence."
    note += f" A change under {rule.least_effect * 100:g}% does not count."
    if any(min(pair.a.estimate.processes, pair.b.estimate.processes) == 1 for pair in pairs):
        note += " With one process, the noise between processes is assumed, not measured."
    return without_blank_columns(Table("Verdicts", columns, rows, note))


def _memory(comparison: Comparison, pairs: list[Pair]) -> Table:
    rows = []
    for pair in pairs:
        peaks, change = [side.case.get("peak_memory") for side in (pair.a, pair.b)], pair.memory
        tone = TONES_OF_MEMORY[change.verdict] if change else "plain"
        names = [_side(comparison, pair.b.side.name), text(pair.point or None), text(pair.b.case["name"])]
        verdict = [number(change.ratio if change else None, units.ratio, tone), text(change and change.verdict, tone)]
        if any(peaks):
            rows.append([*names, *(number(peak, units.size) for peak in peaks), *verdict])
    note = f"A change of up to {comparison.rule.memory_rise * 100:g}% does not count."
    if any(field(pair.b.run.result, "device", "kind") == "cpu" for pair in pairs):
        note += f" On a CPU, nor does one of up to {units.size(CPU_MEMORY_NOISE)}."
    return without_blank_columns(
        Table("Peak memory", ["side", "point", "case", "A", "B", "ratio", "verdict"], rows, note)
    )


def _failures(comparison: Comparison, failures: list[Failure]) -> Table:
    rows = [
        [_side(comparison, each.side), text(each.point or None), text(each.case), text(each.reason, "bad")]
        for each in failures
    ]
    return without_blank_columns(Table("Why --fail-on-regression fails", ["side", "point", "case", "why"], rows))


def _unpaired(comparison: Comparison) -> Table:
    rows = []
    for entry in sorted(comparison.unpaired, key=lambda entry: not entry.is_regression):
        side = "A" if entry.side == comparison.sides[0].name else "B" if len(comparison.sides) == 2 else entry.side
        reason = text(entry.reason, "bad" if entry.is_regression else "plain")
        rows.append([text(side), text(entry.point or None), text(entry.case), reason])
    return without_blank_columns(Table("Not compared", ["side", "point", "case", "why"], rows))


def _value(value: object) -> Cell:
    if type(value) is int:
        return text(f"{value:,}")
    return text("(none)", "muted") if value is None else text(units.clipped(units.as_typed(value), LONGEST_VALUE))


def _setup(comparison: Comparison) -> Table:
    many = len(comparison.runs) >= len(comparison.sides)
    rows = [
        [
            _side(comparison, entry.side),
            text(entry.key),
            _value(entry.a),
            _value(entry.b),
            number(entry.runs if many else None, units.count),
        ]
        for entry in setup_differences(comparison)
    ]
    return without_blank_columns(Table("Config, versions and device", ["side", "key", "A", "B", "runs"], rows))


def _facts(comparison: Comparison, pairs: list[Pair]) -> Table:
    rows = [
        [text(_name(comparison, pair) if len(pairs) > 1 else None), text(entry.key), _value(entry.a), _value(entry.b)]
        for pair in pairs
        for entry in fact_differences(pair)
    ]
    return without_blank_columns(Table("FLOPs, compiling and fallbacks", ["case", "fact", "A", "B"], rows))


def _explanation(pair: Pair, in_full: bool) -> Iterator[Block]:
    for by, column in (("split", "kind"), ("operators", "operator"), ("kernels", "kernel")):
        changes = time_changes(pair, by)
        # A CPU's kernels are its operators.
        if by == "kernels" and [entry.change for entry in changes] == [
            e.change for e in time_changes(pair, "operators")
        ]:
            continue
        rows = [
            [
                text(entry.name if in_full else units.clipped(entry.name, 70)),
                number(entry.a, units.seconds),
                number(entry.b, units.seconds),
                number(entry.change, units.signed(units.seconds)),
            ]
            for entry in (changes if in_full else changes[:MOST_CHANGES_IN_BRIEF])
        ]
        note = "One profiled step a side, with no interval." if by == "split" else ""
        if any(entry.a is None or entry.b is None for entry in changes[: len(rows)]):
            note = "A dash: absent on that side, or too short to be among those recorded."
        yield Table(f"By {column}", [column, "A", "B", "change"], rows, note)
    if code := code_difference(pair):
        sides = (("A", code.kernels_only_in_a), ("B", code.kernels_only_in_b))
        yield Notes([text(f"Kernels only in {side}: {some(names)}") for side, names in sides if names])
        same = Notes([text("The generated code is the same.", "muted")])
        yield Code("Generated code", code.diff, is_diff=True) if code.diff else same


def _findings(comparison: Comparison, ranked: list[Pair]) -> list[Finding]:
    findings = [
        Finding(f"{entry.point} {entry.case or ''}".strip() + " is no longer timed", f"{entry.side}: {entry.reason}", 1)
        for entry in comparison.unpaired
        if entry.is_regression
    ][:1]
    for verdict in ("slower", "faster"):
        if changed := [pair for pair in ranked if pair.judgement.verdict == verdict]:
            pair = changed[0]
            headline = f"{_name(comparison, pair)} is {verdict}: {units.times(pair.judgement.ratio)} the time"
            most = f"The most of {len(changed):,} that are. " if len(changed) > 1 else ""
            findings.append(Finding(headline, most + _likely_cause(pair), 1))
    for pair in [pair for pair in ranked if pair.takes_more_memory][:1]:
        assert pair.memory
        headline = f"{_name(comparison, pair)} takes {units.times(pair.memory.ratio)} the peak memory"
        findings.append(
            Finding(headline, f"It rose from {units.size(pair.memory.a)} to {units.size(pair.memory.b)}.", 1)
        )
    if unlike := [pair for pair in ranked if pair.caveats]:
        headline = f"{units.plural(len(unlike), 'pair')} must be read with care"
        findings.append(Finding(headline, f"{_name(comparison, unlike[0])}: {unlike[0].caveats[0]}.", 1))
    if facts := [entry for pair in ranked[:1] for entry in fact_differences(pair)]:
        changes = [f"{entry.key} {_value(entry.a).text} -> {_value(entry.b).text}" for entry in facts]
        findings.append(Finding(f"{_name(comparison, ranked[0])} ran differently", some(changes), 1))
    if comparison.advice:
        open_pairs = units.plural(comparison.tally["inconclusive"], "pair")
        findings.append(Finding(f"{open_pairs} inconclusive", comparison.advice, 1))
    if changed_keys := list(dict.fromkeys(entry.key for entry in setup_differences(comparison))):
        findings.append(
            Finding(f"The sides differ in {units.plural(len(changed_keys), 'setting')}", some(changed_keys), 1)
        )
    if same := comparison.tally["same"]:
        within = f"{comparison.rule.least_effect * 100:g}%"
        findings.append(Finding(f"{units.plural(same, 'pair')} the same", f"Each interval lies within {within}.", 1))
    return findings[:3]


def _likely_cause(pair: Pair) -> str:
    for by in ("operators", "split"):
        for entry in time_changes(pair, by):
            if (entry.change > 0) == (pair.judgement.ratio > 1):
                return f"The largest change is in {entry.name}: {units.signed(units.seconds)(entry.change)} a step."
    return f"The interval is {_interval(pair)}."


def _intervals(comparison: Comparison, pairs: list[Pair]) -> Chart:
    from runner.report.charts import Mark, rows

    lanes = []
    for pair in pairs:
        ratio, verdict = pair.judgement.ratio, pair.judgement.verdict
        # On a log scale, so that half and double are as far from no change. The widest are cut at tenfold.
        low, high = max(pair.judgement.low, ratio / 10), min(pair.judgement.high, ratio * 10)
        tooltip = f"{pair.name}: {units.ratio(ratio)}, {_interval(pair)}, {verdict}"
        style = {"faster": "good", "slower": "bad", "same": "measured"}.get(verdict, "muted")
        marks = [Mark(math.log(low), tooltip, f"{style} faint", math.log(high)), Mark(math.log(ratio), tooltip, style)]
        lanes.append((_name(comparison, pair), marks))
    svg = rows(lanes, lambda value: units.ratio(math.exp(value)))
    return Chart("Ratios with their intervals", svg, "The largest changes. Left of 1 is faster.")


def _distributions(pair: Pair) -> Chart | None:
    from runner.report.distributions import distributions

    return distributions(f"Samples of {pair.name}", [("A", pair.a.case["seconds"]), ("B", pair.b.case["seconds"])])
