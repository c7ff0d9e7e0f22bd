"""Which of a run's fixes to try next, and whether a trial earned its place."""

from collections.abc import Collection
from dataclasses import dataclass

from runner import units
from runner.analysis.comparison import compare
from runner.analysis.memory import has_no_room_to_grow
from runner.analysis.pairing import Side
from runner.analysis.significance import Rule
from runner.results.mappings import lookup
from runner.results.reader import StoredRun
from runner.results.result import Finding, Result

RULE = Rule(least_effect=0.01)
"""Small gains add up, so the least effect is a third of the usual one."""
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
    is_right: bool = False
    """Whether it was timed, and passed the check against eager."""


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


def larger_batch(best: Result, tried: Collection[Trial], largest: int) -> Finding | None:
    """The largest first, and then half of it, until one is kept."""
    case, fixes = best.cases[0], [trial.finding.fix for trial in tried]
    batch = lookup(best.config, "workload.batch") if case.work.get("kind") == "hf" else None
    while isinstance(batch, int) and largest > batch and not has_no_room_to_grow(case, best):
        if (fix := [f"workload.batch={largest}"]) not in fixes:
            return Finding("small_step", "The batch may grow", fix=fix)
        largest //= 2
    return None


def is_promising(first: Trial, device_kind: str | None) -> bool:
    """By one process a side. On a CPU that says little, so only a clear loss ends the trial."""
    may_gain = first.verdict != "slower" if device_kind == "cpu" else (first.gain or 0) > 1
    return first.is_right and may_gain


def is_unsettled(trial: Trial) -> bool:
    """Whether it seems to gain enough to be worth more processes."""
    return trial.is_right and trial.verdict == "inconclusive" and (trial.gain or 0) > 1 + Rule().least_effect


def judge(finding: Finding, best: StoredRun, trial: StoredRun, rule: Rule) -> Trial:
    if (record := trial.record).status != "ok":
        return Trial(finding, f"{record.status}: {units.clipped(record.error.message, 160) if record.error else ''}")
    if not (pairs := compare([Side("best", [best]), Side("trial", [trial])], rule).pairs):
        return Trial(finding, "not timed")
    change, compiled = pairs[0].change, pairs[0].b.case.compile
    check = compiled and compiled.check
    is_right = bool(check and check.passed and check.conclusive)
    verdict = "faster, but not checked against eager" if change.verdict == "faster" and not is_right else change.verdict
    return Trial(finding, verdict, verdict == "faster", 1 / change.ratio, (1 / change.high, 1 / change.low), is_right)
