"""What in a run is most worth acting on: doubts about its figures, then whatever costs time."""

from collections.abc import Iterator
from dataclasses import replace

from runner import units
from runner.analysis.facts import applied_settings, time_shares, why_not_compiled
from runner.analysis.rooflines import is_memory_bound
from runner.analysis.significance import processes_of, scatter
from runner.analysis.speed import speed_findings
from runner.results.files import RunFiles
from runner.results.result import CaseResult, Finding, Result
from runner.units import clipped, plural, some

SHOWN = 3
# Findings of these weights put the figures in doubt, so they come before any about speed.
BROKEN, MISLEADING = 3.0, 2.0
NOISY = 0.05


def add_findings(result: Result, files: RunFiles) -> None:
    cases = [case for case in result.cases if case.status == "ok"]
    of_the_run = list(_of_the_run(result))
    if result.is_suite:
        of_the_run += [*_doubts(cases), *_of_timing(cases), *_of_a_suite(cases)]
    else:
        for case in cases:
            prefix = "Stand-in: " if case.role == "stand_in" else ""
            of_speed = (replace(each, message=prefix + each.message) for each in speed_findings(case, result, files))
            case.findings = _largest_first([*_doubts([case]), *_of_timing([case]), *of_speed])
    result.findings = _largest_first(of_the_run)


def _largest_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (-(finding.seconds or 0), -finding.weight))


def top_findings(result: Result) -> list[Finding]:
    """A stand-in and its model may share a finding, which is then shown once."""
    stored = [*(result.findings or []), *(finding for case in result.cases for finding in case.findings)]
    return sorted({finding.message: finding for finding in stored}.values(), key=lambda each: -each.weight)[:SHOWN]


def _of_the_run(result: Result) -> Iterator[Finding]:
    said, stage = (result.error.message, result.error.stage) if result.error else ("", None)
    failed = [case for case in result.cases if case.status == "failed"]
    if result.status != "ok" and not any(str(case.reason) in said for case in failed):
        message = f"The run ended as {result.status}" + (f" in stage {stage}" if stage else "")
        yield Finding("unfinished", message, clipped(said, 300) or "See runner.log.", BROKEN + 1, where=stage)
    if failed:
        message, first = f"{plural(len(failed), 'case')} of {len(result.cases):,} failed", failed[0]
        yield Finding("failed_case", message, clipped(f"{first.name}: {first.reason}", 300), BROKEN, where=first.name)
    if leaks := result.teardown.leaks:
        yield Finding("leak", f"Teardown left {plural(len(leaks), 'leak')}", some(leaks), MISLEADING)
    if result.has_stand_in:
        advice = "The times here are a small stand-in's. Run on an accelerator to measure the full-size model."
        yield Finding("stand_in", "The full-size model was not measured", advice)
    if keys := [each.key for each in applied_settings(result) if each.took_effect is False and each.why == "user"]:
        message = f"{plural(len(keys), 'setting')} of yours had no effect on this device"
        yield Finding("unused_setting", message, some(keys), 0.5)


def _doubts(cases: list[CaseResult]) -> Iterator[Finding]:
    if on_cpu := sorted({name for case in cases for name in case.cpu_fallbacks}):
        message = f"{plural(len(on_cpu), 'operator')} fell back to the CPU"
        advice = f"The times include copies to and from the CPU. Replace or swap {some(on_cpu)}."
        yield Finding("cpu_fallback", message, advice, MISLEADING + 0.5, where=on_cpu[0])
    if uncounted := sorted({name for case in cases for name in case.uncounted}):
        message = f"The FLOPs of {plural(len(uncounted), 'operator')} are not counted"
        advice = f"The MFU is a lower bound. Give a formula for {some(uncounted)}."
        yield Finding("uncounted", message, advice, MISLEADING, where=uncounted[0])
    if eager := {case.name: why for case in cases if (why := why_not_compiled(case))}:
        message = f"{some(list(eager))}: the timed code is not compiled"
        yield Finding("not_compiled", message, next(iter(eager.values())), MISLEADING)
    if pieces := [piece for case in cases if case.compile for piece in case.compile.fallbacks]:
        yield Finding("eager_piece", f"{plural(len(pieces), 'piece')} of the graph ran eagerly", some(pieces), 0.4)
    if others := max((case.telemetry.other_processes or 0 for case in cases if case.telemetry), default=0):
        advice = "If they were busy, the times are too long. Run again on an idle device."
        yield Finding("shared_device", f"{plural(others, 'other process')} also used the device", advice, 0.3)


def _of_timing(cases: list[CaseResult]) -> Iterator[Finding]:
    can_run_again = [case for case in cases if case.work.get("kind") != "trace"]
    if not (timed := [(case, case.seconds) for case in can_run_again if case.seconds and case.seconds.median]):
        return
    spread, name = max((scatter(timing.samples), case.name) for case, timing in timed)
    if spread > NOISY and not cases[0].job:
        message = f"The samples of {name} vary by {spread:.0%}"
        yield Finding(
            "noise",
            message,
            "Use an idle machine, or raise benchmark.iters.",
            min(spread, 0.3),
            where=name,
        )
    case, timing = timed[0]
    if (seen := case.telemetry) and seen.throttling and (clock := seen.clock_hz) and (least := seen.least_clock_hz):
        advice = f"It ran at {clock / 1e6:,.0f} MHz, and fell to {least / 1e6:,.0f}. The peak assumes the full clock."
        shares, most = time_shares(case), seen.most_clock_hz
        # Kernels that wait for memory gain nothing from a higher clock.
        computing = 0 if is_memory_bound(case) else shares.get("matmul", 0) + shares.get("attention", 0)
        seconds = (timing.median or 0) * computing * (1 - clock / most) if most else 0
        message, weight = f"The chip throttled: {some(seen.throttling)}", max(0.05, 1 - least / clock)
        yield Finding("throttling", message, advice, weight, seconds or None)
    if len(processes_of(timing)) == 1:
        advice = "Add repeats=5 before comparing this run with another."
        yield Finding("one_process", "The times come from one process", advice, 0.02, fix=["repeats=5"])


def _of_a_suite(cases: list[CaseResult]) -> Iterator[Finding]:
    compared = sorted((case.speedup, case.name) for case in cases if case.speedup)
    if slower := sum(speedup < 1 - NOISY for speedup, _ in compared):
        speedup, name = compared[0]
        message = f"{plural(slower, 'case')} of {len(compared):,} ran slower than the eager reference"
        advice = f"The worst is {name}, at {units.times(speedup)}."
        yield Finding("slower_than_eager", message, advice, 1 - speedup, where=name)
    if compared and compared[-1][0] > 1 + NOISY:
        speedup, name = compared[-1]
        advice = f"It is {units.times(speedup)} the reference's speed."
        yield Finding("faster_than_eager", f"{name} gains the most", advice, 0.04, where=name)
    uses = ((max(case.mfu or 0, case.of_ceiling or 0, case.bandwidth_use or 0), case) for case in cases)
    if rated := [(use, case.step_seconds, case.name) for use, case in uses if 0 < use < 1 and case.step_seconds]:
        use, seconds, name = max(rated, key=lambda each: each[1] * (1 - each[0]))
        advice = f"It takes {units.seconds(seconds)}, at {use:.0%} of what the device can do."
        message = f"{name} has the most room to improve"
        yield Finding("slow_operator", message, advice, 0.5 * (1 - use), seconds * (1 - use), name)
