"""Join the records of a run's parts into one. Shards concatenate, ranks take the slowest, repeats stay apart."""

from collections.abc import Callable
from itertools import zip_longest
from statistics import median, median_low
from typing import Any

from runner.results.provenance import changed_files

Record = dict[str, Any]

WORST_FIRST = ("crashed", "timeout", "failed", "interrupted", "running", "skipped", "ok")
TIMINGS = ("seconds", "baseline_seconds")
# Work that each rank does on its own share of the batch.
SUMMED_FLOPS = (
    "model",
    "hardware",
    "full_square",
    "by_dtype",
    "hardware_by_dtype",
    "by_phase",
    "by_module",
    "bytes",
    "unavoidable_bytes",
)


def merge_shards(shards: list[Record]) -> Record:
    dealt = zip_longest(*(shard["cases"] for shard in shards))
    return {**_worst(shards), "cases": [case for hand in dealt for case in hand if case]}


def merge_ranks(ranks: list[Record]) -> Record:
    merged = _merge_cases(ranks, _across_ranks)
    return {**merged, "device": {**merged["device"], "count": len(ranks)}}


def merge_repeats(repeats: list[Record]) -> Record:
    return _merge_cases(repeats, _across_repeats)


def _worst(records: list[Record]) -> Record:
    """The first part's record, with the worst outcome of any."""
    worst = min(records, key=lambda record: (WORST_FIRST.index(record["status"]), not record["error"]))
    teardowns = [record["teardown"] for record in records]
    leaks = list(dict.fromkeys(leak for teardown in teardowns for leak in teardown["leaks"]))
    clean = False if leaks else None if any(teardown["clean"] is None for teardown in teardowns) else True
    teardown = {**teardowns[0], "clean": clean, "leaks": leaks}
    sources: dict[str, str | None] = {}
    error = worst["error"]
    for record in records:
        if not error and (changed := changed_files(sources, record.get("sources") or {})):
            message = f"{', '.join(changed)} changed during the run, so its processes ran different code. Run it again."
            error = {"stage": None, "message": message}
        sources = {**(record.get("sources") or {}), **sources}
    return {**records[0], "status": worst["status"], "error": error, "teardown": teardown, "sources": sources}


def _merge_cases(records: list[Record], join: Callable[[list[Record]], Record]) -> Record:
    cases = []
    for twins in zip_longest(*(record["cases"] for record in records)):
        present = [case for case in twins if case]
        failed = next((case for case in present if case["status"] == "failed"), present[0])
        cases.append({**join(present), "status": failed["status"], "reason": failed["reason"]})
    return {**_worst(records), "cases": cases}


def _across_ranks(cases: list[Record]) -> Record:
    merged = dict(cases[0])
    for key in TIMINGS:
        if timings := [case[key] for case in cases if case.get(key)]:
            slowest = [max(step) for step in zip(*(timing["samples"] for timing in timings), strict=False)]
            by_rank = [timing["median"] for timing in timings]
            merged[key] = {**timings[0], "median": median(slowest), "samples": slowest, "by_rank": by_rank}
    if all(case.get("flops") for case in cases):
        sums = {key: _sum([case["flops"].get(key) for case in cases]) for key in SUMMED_FLOPS if key in merged["flops"]}
        merged["flops"] = {**merged["flops"], **sums}
    merged["tokens"] = _sum([case.get("tokens") for case in cases])
    if peaks := [case["peak_memory"] for case in cases if case.get("peak_memory")]:
        merged["peak_memory"] = max(peaks)
    return merged


def _across_repeats(cases: list[Record]) -> Record:
    merged = dict(cases[0])
    for key in TIMINGS:
        if timings := [case[key] for case in cases if case.get(key)]:
            merged[key] = {
                **timings[0],
                "median": median(timing["median"] for timing in timings),
                "samples": [sample for timing in timings for sample in timing["samples"]],
                "repeats": [{"median": timing["median"], "samples": timing["samples"]} for timing in timings],
            }
            if gauges := [timing["gauge"] for timing in timings if timing.get("gauge")]:
                merged[key]["gauge"] = {name: median(gauge[name] for gauge in gauges) for name in gauges[0]}
    if peaks := [case["peak_memory"] for case in cases if case.get("peak_memory")]:
        merged["peak_memory"] = median_low(peaks)
    return merged


def _sum(values: list[Any]) -> Any:
    if any(value is None for value in values):
        return None
    if isinstance(values[0], dict):
        return {key: sum(value.get(key, 0) for value in values) for key in values[0]}
    return sum(values)
