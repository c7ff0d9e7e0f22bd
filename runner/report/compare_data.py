"""A comparison for other programs: JSON and CSV."""

import json
from typing import Any, TextIO

from runner.analysis.causes import BREAKDOWNS, fact_differences, setup_differences, time_differences
from runner.analysis.code_diff import code_difference
from runner.analysis.comparison import Comparison, Pair
from runner.analysis.gate import gate_failures, ratio_limit, why_it_fails
from runner.analysis.measures import BANDWIDTH_USE, FIRST_TOKEN, NEXT_TOKEN, NEXT_TOKEN_P99
from runner.report.spreadsheet import write_csv
from runner.results.store import FORMAT

UNPAIRED = ("side", "point", "case", "reason", "is_regression")
RATES = ("mfu", "tokens_per_second", "flops_per_second")
OF_INFERENCE = {
    "time_to_first_token": FIRST_TOKEN,
    "time_between_tokens": NEXT_TOKEN,
    "time_between_tokens_p99": NEXT_TOKEN_P99,
    "bandwidth_use": BANDWIDTH_USE,
}
COLUMNS = (
    *("a", "b", "point", "case", "a_seconds", "b_seconds", "a_processes", "b_processes"),
    *("ratio", "low", "high", "verdict", "notes"),
    *("a_peak_memory", "b_peak_memory", "memory_ratio", "memory_verdict", "fails"),
    *("judged_by", "throughput_ratio", "throughput_low", "throughput_high"),
    *(f"{side}_{name}" for name in (*RATES, "device") for side in "ab"),
    *(f"{side}_{name}" for name in OF_INFERENCE for side in "ab"),
    "paired_processes",
)


def _row(pair: Pair, limit: float) -> dict[str, Any]:
    row = {"case": pair.b.case.name, "point": pair.point, **vars(pair.time), "verdict": pair.change.verdict}
    row["paired_processes"] = pair.paired
    row["judged_by"] = pair.rate.title if pair.rate else "time"
    for name, time in (("ratio", pair.change.ratio), ("low", pair.change.high), ("high", pair.change.low)):
        row[f"throughput_{name}"] = 1 / time if pair.measure else None
    for name, side in (("a", pair.a), ("b", pair.b)):
        row |= {name: side.side.name, f"{name}_peak_memory": side.case.peak_memory}
        row |= {f"{name}_seconds": side.estimate.seconds, f"{name}_processes": side.estimate.processes}
        row |= {f"{name}_{rate}": getattr(side.case, rate) for rate in RATES}
        row |= {f"{name}_{key}": measure.of(side.case) for key, measure in OF_INFERENCE.items()}
        row[f"{name}_device"] = side.run.record.device.label if side.run.record.device.name else None
    row |= {"memory_ratio": pair.memory and pair.memory.ratio, "memory_verdict": pair.memory and pair.memory.verdict}
    return row | {"notes": pair.caveats, "fails": why_it_fails(pair, limit) or None}


def write_json(comparison: Comparison, explained: int, file: TextIO) -> None:
    in_depth = {id(pair) for pair in comparison.by_change()[:explained]}
    limit, failures = ratio_limit(comparison), gate_failures(comparison)
    document = {
        "format": FORMAT,
        "sides": [side.name for side in comparison.sides],
        "rule": vars(comparison.rule),
        "regressions": len(failures),
        "failures": [vars(failure) for failure in failures],
        "advice": comparison.advice,
        "pairs": [{**_row(pair, limit), "why": _why(pair, in_depth=id(pair) in in_depth)} for pair in comparison.pairs],
        "unpaired": [{key: getattr(entry, key) for key in UNPAIRED} for entry in comparison.unpaired],
        "differences": [vars(entry) for entry in setup_differences(comparison)],
    }
    file.write(json.dumps(document, indent=1) + "\n")


def _why(pair: Pair, *, in_depth: bool) -> dict[str, Any]:
    why: dict[str, Any] = {"facts": [vars(entry) for entry in fact_differences(pair)]}
    if in_depth:
        for by in BREAKDOWNS:
            why[by] = [{**vars(entry), "change": entry.change} for entry in time_differences(pair, by)]
        code = code_difference(pair)
        why["code"] = code and vars(code)
    return why


def write_rows(comparison: Comparison, file: TextIO) -> None:
    limit = ratio_limit(comparison)
    rows = [{**_row(pair, limit), "notes": "; ".join(pair.caveats)} for pair in comparison.pairs]
    first = comparison.sides[0].name
    for entry in comparison.unpaired:
        side = "a" if entry.side == first else "b"
        fails = entry.reason if entry.is_regression else None
        rows.append({side: entry.side, "point": entry.point, "case": entry.case, "notes": entry.reason, "fails": fails})
    write_csv(file, COLUMNS, rows)
