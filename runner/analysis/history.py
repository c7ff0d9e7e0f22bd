"""One benchmark over the commits of the user's code, and where its speed changed."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from statistics import fmean

from runner.analysis.change_points import Level, change_points
from runner.analysis.measures import FLOP_RATE, STEP_TIME, TOKEN_RATE, Measure
from runner.analysis.significance import Rule, TimeChange, estimate, processes_of, stray_limit
from runner.analysis.throughput import amount_of, fair_measure, in_words
from runner.results.mappings import label_of
from runner.results.provenance import OURS, GitState
from runner.results.reader import Stored, StoredRun
from runner.results.records import Timing
from runner.results.result import CaseResult, Finding, Result

SHORT_HASH = 7
# These change how well a time is known, and not the time.
NO_OTHER_BENCHMARK = ("repeats", "timeout")


@dataclass(eq=False)
class Version:
    """The timed runs of one benchmark at one state of the code."""

    git: GitState
    timed: list[tuple[StoredRun, CaseResult, Timing]]
    seconds: float = 0
    """Of a step, over the processes of all its runs."""
    change: TimeChange | None = None
    """Of the time for equal work, where a new level starts here."""

    @property
    def run(self) -> StoredRun:
        return self.timed[-1][0]

    @property
    def case(self) -> CaseResult:
        return self.timed[-1][1]

    @property
    def name(self) -> str:
        return self.git.commit[:SHORT_HASH] + ("+" if self.git.dirty else "")

    @cached_property
    def timing(self) -> Timing:
        repeats = [process for _, _, timing in self.timed for process in processes_of(timing)]
        return Timing(samples=self.timed[-1][2].samples, repeats=repeats)

    def figure(self, measure: Measure) -> float | None:
        """The step time or a rate, at the time of all its runs together."""
        if measure is STEP_TIME:
            return self.seconds
        rate = measure.of(self.case)
        return rate and rate * (self.case.step_seconds or 0) / self.seconds


@dataclass
class History:
    name: str
    versions: list[Version]
    """The oldest first."""
    measure: Measure = STEP_TIME

    @property
    def changes(self) -> list[tuple[Version, Version, TimeChange]]:
        """The version before, the first of the new level, and the change."""
        return [(old, new, new.change) for old, new in pairwise(self.versions) if new.change]

    def in_words(self, change: TimeChange) -> str:
        return in_words(change.ratio, self.measure)


def histories(stored: Stored) -> list[History]:
    """Of each benchmark that was timed at two commits or more. Those that changed most come first."""
    if len(stored.commits) < 2:
        return []
    found = [
        History(_name(versions[0]), versions)
        for versions in _benchmarks(stored.runs)
        if len({version.git.commit for version in versions}) > 1
    ]
    steps = sum(len(history.versions) - 1 for history in found)
    for history in found:
        _find_changes(history, steps)
    return sorted(found, key=lambda each: -max((_size(change) for _, _, change in each.changes), default=0))


def history_findings(found: Sequence[History]) -> Iterator[Finding]:
    changes = [(history, *change) for history in found for change in history.changes]
    for history, old, new, change in sorted(changes, key=lambda each: (each[3].ratio < 1, -_size(each[3]))):
        message = f"{history.name} got {change.verdict} at {new.name}: {history.in_words(change)}"
        advice = f"The last run before it is at {old.name}. Give both runs to compare to see why."
        if fair_measure(old.case, new.case, counted_alike=True) is not STEP_TIME:
            advice = f"The work of a step changed too. {advice}"
        yield Finding(change.verdict, message, advice, where=new.git.commit)
    if not changes:
        advice = "A small change can hide in the noise. More commits, or repeats=5, show smaller ones."
        yield Finding("inconclusive", "No change is larger than the noise", advice)


def _size(change: TimeChange) -> float:
    return abs(math.log(change.ratio))


def _benchmarks(runs: Sequence[StoredRun]) -> list[list[Version]]:
    versions: dict[Hashable, dict[Hashable, Version]] = defaultdict(dict)
    for run in _in_order(runs):
        record, device = run.record, run.record.device
        if not (git := record.git):
            continue
        typed = frozenset(item for item in record.overridden.items() if item[0] not in NO_OTHER_BENCHMARK)
        settings = typed, record.command
        # Uncommitted edits may differ from run to run, in files that no run records.
        state = git.commit, run if git.dirty else None
        for case in record.cases:
            if case.status == "ok" and case.seconds and case.step_seconds:
                benchmark = case.name, case.role, case.seconds.mode, settings, device.label, device.threads
                versions[benchmark].setdefault(state, Version(git, [])).timed.append((run, case, case.seconds))
    return [list(each.values()) for each in versions.values()]


def _in_order(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """By the dates of their commits, since a bisection measures old commits late. Version 0.1.0 stored none."""
    dates = {run.record.git.commit: run.record.committed for run in runs if run.record.git and run.record.committed}

    def place(record: Result) -> tuple[float, float]:
        committed = dates.get(record.git.commit) if record.git else None
        return _timestamp(committed or record.started), _timestamp(record.started)

    return sorted(runs, key=lambda run: place(run.record))


def _timestamp(date: str | None) -> float:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(date or "").timestamp()
    return 0


def _name(version: Version) -> str:
    swept = {key: value for key, value in version.run.swept.items() if key not in NO_OTHER_BENCHMARK}
    return f"{version.run.record.command or version.case.name} {label_of(swept)}".strip() + " (stand-in)" * (
        version.case.role == "stand_in"
    )


def _measure(versions: Sequence[Version]) -> Measure:
    """The first that all versions have, and that is fair between each two of them."""
    counted_alike = len({version.run.record.versions.get(OURS) for version in versions}) == 1
    fair = [fair_measure(old.case, new.case, counted_alike=counted_alike) for old, new in pairwise(versions)]
    rate = FLOP_RATE if FLOP_RATE in fair else TOKEN_RATE
    is_fair = rate is FLOP_RATE or TOKEN_RATE in fair or len({version.case.tokens for version in versions}) == 1
    return rate if is_fair and all(rate.of(version.case) for version in versions) else STEP_TIME


def _find_changes(history: History, steps_in_all: int) -> None:
    rule, levels = Rule(), []
    history.measure = _measure(history.versions)
    for version in history.versions:
        timing = version.timing
        step = estimate(timing, version.run.record.device.kind, rule, stray_limit(timing, timing))
        version.seconds = step.seconds
        levels.append(Level(step.per(amount_of(version.case, history.measure)), _gauges(version)))
    for place, change in change_points(levels, rule, steps_in_all).items():
        old, new = (version.case for version in history.versions[place - 1 : place + 1])
        may_do_less = history.measure is STEP_TIME and fair_measure(old, new, counted_alike=False) is not STEP_TIME
        if change.verdict == "slower" or not may_do_less:
            history.versions[place].change = change


def _gauges(version: Version) -> dict[str, float]:
    gauges = [timing.gauge or {} for _, _, timing in version.timed]
    return {name: fmean(math.log(each[name]) for each in gauges if name in each) for name in gauges[0]}
