"""Which of a run's fixes to try next, and whether a trial earned its place."""

from collections.abc import Collection
from dataclasses import dataclass

from runner import units
from runner.analysis.comparison import compare
from runner.analysis.pairing import Side
from runner.analysis.significance import Rule
from runner.results.reader import StoredRun
from runner.results.result import Finding, Result

CHANGE_THE_MODEL = ("dtype=", "workload.config.")
"""No check can call these right: the results are meant to differ."""


@dataclass
class Trial:
    finding: Finding
    verdict: str
    is_kept: bool = False
    gain: float | None = None
    """Its throughput over that of the best run before it."""
    interval: tuple[float, float] | None = None


def _with_fixes(result: Result) -> list[Finding]:
    return [each for case in result.cases for each in case.findings if each.fix and each.seconds]


def changes_the_model(finding: Finding) -> bool:
    return any(override.startswith(CHANGE_THE_MODEL) for override in finding.fix or ())


def left_to_the_user(result: Result) -> list[Finding]:
    return list(filter(changes_the_model, _with_fixes(result)))


def next_to_try(best: Result, tried: Collection[Trial]) -> Finding | None:
    """The most seconds first. But compiling comes before all, since its stage checks the results of the others."""
    fixes = [trial.finding.fix for trial in tried]
    untried = [each for each in _with_fixes(best) if each.fix not in fixes and not changes_the_model(each)]
    return max(untried, key=lambda each: ("pipeline=" in "".join(each.fix or ()), each.seconds), default=None)


def judge(finding: Finding, best: StoredRun, trial: StoredRun, rule: Rule) -> Trial:
    if (record := trial.record).status != "ok":
        return Trial(finding, f"{record.status}: {units.clipped(record.error.message, 160) if record.error else ''}")
    if not (pairs := compare([Side("best", [best]), Side("trial", [trial])], rule).pairs):
        return Trial(finding, "not timed")
    change, compiled = pairs[0].change, pairs[0].b.case.compile
    check = compiled and compiled.check
    is_right = bool(check and check.passed and check.conclusive)
    verdict = "faster, but not checked against eager" if change.verdict == "faster" and not is_right else change.verdict
    return Trial(finding, verdict, verdict == "faster", 1 / change.ratio, (1 / change.high, 1 / change.low))
