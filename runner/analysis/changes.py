"""The findings of a comparison."""

from collections.abc import Iterator
from itertools import islice

from runner import units
from runner.analysis.causes import Breakdown, fact_differences, setup_differences, shown, time_differences
from runner.analysis.comparison import Comparison, Pair
from runner.analysis.findings import SHOWN
from runner.results.result import Finding
from runner.units import plural, some

LIKELIEST_FIRST: tuple[Breakdown, ...] = ("modules", "operators", "split")


def comparison_findings(comparison: Comparison) -> list[Finding]:
    return list(islice(_findings(comparison), SHOWN))


def _findings(comparison: Comparison) -> Iterator[Finding]:
    ranked, name = comparison.by_change(), comparison.name_of
    if lost := next((entry for entry in comparison.unpaired if entry.is_regression), None):
        what = f"{lost.point} {lost.case or ''}".strip()
        yield Finding("not_timed", f"{what} is no longer timed", f"{lost.side}: {lost.reason}")
    for verdict in ("slower", "faster"):
        if changed := [pair for pair in ranked if pair.change.verdict == verdict]:
            message = f"{name(changed[0])} is {verdict}: {changed[0].in_words}"
            most = f"This is the largest of {len(changed):,} such changes. " if len(changed) > 1 else ""
            yield Finding(verdict, message, most + _likely_cause(changed[0]))
    if (hungry := next((pair for pair in ranked if pair.takes_more_memory), None)) and (memory := hungry.memory):
        message = f"{name(hungry)} takes {units.times(memory.ratio)} the peak memory"
        yield Finding("more_memory", message, f"It rose from {units.size(memory.a)} to {units.size(memory.b)}.")
    if unlike := [pair for pair in ranked if pair.caveats]:
        message = f"{plural(len(unlike), 'pair')} may not be comparable"
        yield Finding("caveat", message, f"{name(unlike[0])}: {unlike[0].caveats[0]}.")
    if ranked and (facts := fact_differences(ranked[0])):
        changes = [f"{entry.key} {shown(entry.a)} -> {shown(entry.b)}" for entry in facts]
        yield Finding("ran_differently", f"{name(ranked[0])} ran differently", some(changes))
    if advice := comparison.advice:
        yield Finding("inconclusive", f"{plural(comparison.tally['inconclusive'], 'pair')} inconclusive", advice)
    if keys := list(dict.fromkeys(entry.key for entry in setup_differences(comparison))):
        yield Finding("other_settings", f"The sides differ in {plural(len(keys), 'setting')}", some(keys))
    if same := comparison.tally["same"]:
        within = f"{comparison.rule.least_effect * 100:g}%"
        yield Finding("same", f"{plural(same, 'pair')} the same", f"Each interval lies within {within}.")


def _likely_cause(pair: Pair) -> str:
    if pair.rate:
        return f"The work differs, so throughput decides. A step takes {units.times(pair.time.ratio)} the time."
    for entry in (each for by in LIKELIEST_FIRST for each in time_differences(pair, by)):
        if (entry.change > 0) == (pair.time.ratio > 1):
            return f"The largest change is in {entry.name}: {units.signed(units.seconds)(entry.change)} a step."
    return f"The interval is {pair.interval}."
