"""Why two sides differ: in how they were set up, in what they did, and in where their time went."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from runner import units
from runner.analysis.comparison import Comparison, Pair
from runner.analysis.facts import applied_settings, graph_breaks
from runner.results.mappings import differences, lookup
from runner.results.records import Compilation, Profile, Telemetry
from runner.results.result import CaseResult, Result
from runner.results.store import as_json

Breakdown = Literal["split", "modules", "operators", "kernels"]
BREAKDOWNS: tuple[Breakdown, ...] = ("split", "modules", "operators", "kernels")
LONGEST_VALUE = 200
DIGEST, SHORT_DIGEST = re.compile(r"[\da-f]{40}|[\da-f]{64}"), 12
"""A commit, or the hash of a file."""
# A chip's preset follows from its name, and would bury the other differences.
NAMED_GROUPS = ("soc", "dtype")


@dataclass
class Difference:
    key: str
    a: Any
    b: Any


@dataclass
class SetupDifference(Difference):
    side: str
    runs: int
    """How many pairs of runs differ in just this way."""


@dataclass
class TimeDifference:
    name: str
    a: float | None
    b: float | None

    @property
    def change(self) -> float:
        return (self.b or 0) - (self.a or 0)


def shown(value: object) -> str:
    """One side of a difference."""
    if type(value) is int:
        return f"{value:,}"
    if isinstance(value, str) and DIGEST.fullmatch(value):
        return value[:SHORT_DIGEST]
    return "(none)" if value is None else units.clipped(units.as_typed(value), LONGEST_VALUE)


def setup_differences(comparison: Comparison) -> list[SetupDifference]:
    found: dict[tuple[str, str, str], SetupDifference] = {}
    for run_a, run_b, side in comparison.runs:
        for key, a, b in differences(_setup(run_a.record), _setup(run_b.record)):
            found.setdefault((side.name, key, repr((a, b))), SetupDifference(key, a, b, side.name, 0)).runs += 1
    return list(found.values())


def _setup(result: Result) -> dict[str, Any]:
    names = {group: name for group in NAMED_GROUPS if (name := lookup(result.config, f"{group}.name"))}
    return {
        "config": result.config | names,
        "versions": result.versions,
        "device": result.device.properties(),
        "environment": result.environment,
        "git": as_json(result.git),
        "sources": result.sources,
        "unavailable": result.unavailable,
        "applied": {setting.key: setting.new for setting in applied_settings(result)},
    }


def fact_differences(pair: Pair) -> list[Difference]:
    a, b = _facts(pair.a.case), _facts(pair.b.case)
    return [Difference(key, a.get(key), b.get(key)) for key in {**a, **b} if a.get(key) != b.get(key)]


def _facts(case: CaseResult) -> dict[str, object]:
    compiled, telemetry, breaks = case.compile or Compilation(), case.telemetry or Telemetry(), graph_breaks(case)
    facts = {
        "flops.model": case.model_flops,
        "flops.hardware": case.flops and case.flops.hardware,
        "compile.compiled": compiled.compiled,
        "compile.strategy": compiled.strategy,
        "compile.graphs": compiled.graphs,
        "compile.kernels": compiled.kernels,
        "compile.recompiles": compiled.recompiles,
        "compile.cache_hits": compiled.cache_hits,
        "compile.cache_misses": compiled.cache_misses,
        "compile.fallbacks": compiled.fallbacks,
        "decoding.path": case.decoding and case.decoding.path,
        "cpu_fallbacks": case.cpu_fallbacks,
        "telemetry.throttling": telemetry.throttling,
        "telemetry.other_processes": telemetry.other_processes,
        "flops.uncounted": case.uncounted,
        "compile.breaks": case.compile and breaks.total(),
        **{f"compile.breaks at {where}": count for where, count in breaks.items()},
        "swaps": [f"{swap.target} -> {swap.op}" for swap in case.swaps],
    }
    return {key: None if value == [] else value for key, value in facts.items()}


def time_differences(pair: Pair, by: Breakdown) -> list[TimeDifference]:
    """The largest change comes first; nothing unless both sides have a profile."""
    a, b = (_profiled(side.profile, by) for side in (pair.a, pair.b))
    changes = [TimeDifference(name, a.get(name), b.get(name)) for name in {**a, **b}] if a and b else []
    return sorted((entry for entry in changes if entry.a or entry.b), key=lambda entry: -abs(entry.change))


def _profiled(profile: Profile, by: Breakdown) -> dict[str, float]:
    if by == "split":
        return profile.split
    if by == "modules":
        return {name: module.seconds for name, module in profile.modules.items()}
    return {entry.name: entry.seconds for entry in (profile.operators if by == "operators" else profile.kernels)}
