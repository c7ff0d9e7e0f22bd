"""Why two sides differ: in how they were set up, in what they did, and in where their time went."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runner.analysis.comparison import Comparison, Pair
from runner.analysis.facts import applied_settings, graph_breaks
from runner.results.fields import Json, differences, field

SETUP = ("config", "versions", "device", "environment", "git", "sources")
FACTS = (
    ("flops", "model"),
    ("flops", "hardware"),
    ("compile", "compiled"),
    ("compile", "strategy"),
    ("compile", "graphs"),
    ("compile", "kernels"),
    ("compile", "recompiles"),
    ("compile", "cache_hits"),
    ("compile", "cache_misses"),
    ("compile", "fallbacks"),
    ("cpu_fallbacks",),
    ("telemetry", "throttling"),
    ("telemetry", "other_processes"),
)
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
class TimeChange:
    name: str
    a: float | None
    b: float | None

    @property
    def change(self) -> float:
        return (self.b or 0) - (self.a or 0)


def setup_differences(comparison: Comparison) -> list[SetupDifference]:
    found: dict[tuple[str, str, str], SetupDifference] = {}
    for run_a, run_b, side in comparison.runs:
        for key, a, b in differences(_setup(run_a.result), _setup(run_b.result)):
            found.setdefault((side.name, key, repr((a, b))), SetupDifference(key, a, b, side.name, 0)).runs += 1
    return list(found.values())


def _setup(result: Json) -> Json:
    setup = {key: result.get(key) or {} for key in SETUP}
    names = {group: name for group in NAMED_GROUPS if (name := field(setup, "config", group, "name"))}
    applied = {setting["key"]: setting.get("new") for setting in applied_settings(result)}
    return {**setup, "config": {**setup["config"], **names}, "applied": applied}


def fact_differences(pair: Pair) -> list[Difference]:
    a, b = _facts(pair.a.case), _facts(pair.b.case)
    return [Difference(key, a.get(key), b.get(key)) for key in {**a, **b} if a.get(key) != b.get(key)]


def _facts(case: Json) -> Json:
    facts = {".".join(path): field(case, *path) for path in FACTS}
    facts["flops.uncounted"] = [entry["op"] for entry in field(case, "flops", "uncounted") or []]
    if case.get("compile"):
        breaks = graph_breaks(case)
        facts["compile.breaks"] = breaks.total()
        facts |= {f"compile.breaks at {where}": count for where, count in breaks.items()}
    facts["swaps"] = [f"{swap.get('target')} -> {swap.get('op')}" for swap in case.get("swaps") or []]
    return {key: value for key, value in facts.items() if value != []}


def time_changes(pair: Pair, by: str) -> list[TimeChange]:
    """`by` is split, operators or kernels. The largest change comes first; nothing unless both sides have a profile."""
    a, b = (dict(_profiled(side.profile, by)) for side in (pair.a, pair.b))
    changes = [TimeChange(name, a.get(name), b.get(name)) for name in {**a, **b}] if a and b else []
    return sorted((entry for entry in changes if entry.a or entry.b), key=lambda entry: -abs(entry.change))


def _profiled(profile: Json, by: str) -> Iterator[tuple[str, float]]:
    if by == "split":
        yield from (profile.get(by) or {}).items()
    else:
        yield from ((entry["name"], entry["seconds"]) for entry in profile.get(by) or [])
