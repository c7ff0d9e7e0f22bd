"""Join the records of a run's parts into one. Shards concatenate, ranks take the slowest, repeats stay apart."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import zip_longest
from statistics import fmean, median, median_low
from typing import Any, get_args

from runner.results.provenance import changed_files
from runner.results.records import Count, Rank, Repeat, StepRecord, Timing, TokenTimes
from runner.results.result import CaseResult, Error, Result, Status
from runner.results.steps import shared_steps, timing_of
from runner.results.sums import summed


def merge_shards(shards: list[Result]) -> Result:
    dealt = zip_longest(*(shard.cases for shard in shards))
    return replace(_worst(shards), cases=[case for hand in dealt for case in hand if case])


def merge_ranks(ranks: list[Result]) -> Result:
    merged = replace(_merge_cases(ranks, _across_ranks), device=replace(ranks[0].device, count=len(ranks)))
    # The first rank to refuse a layout ends the others, which would have refused it too.
    refused = next((rank for rank in ranks if rank.status == "skipped"), None)
    return replace(merged, status=refused.status, error=refused.error) if refused else merged


def merge_repeats(repeats: list[Result]) -> Result:
    return _merge_cases(repeats, _across_repeats)


def _worst(records: list[Result]) -> Result:
    """The first part's record, with the worst outcome of any."""
    worst = min(records, key=lambda record: (get_args(Status).index(record.status), not record.error))
    leaks = list(dict.fromkeys(leak for record in records for leak in record.teardown.leaks))
    clean = False if leaks else None if any(record.teardown.clean is None for record in records) else True
    merged = replace(records[0], status=worst.status, error=worst.error)
    merged.teardown = replace(merged.teardown, clean=clean, leaks=leaks)
    for record in records:
        if not merged.error and (changed := changed_files(merged.sources, record.sources)):
            message = f"{', '.join(changed)} changed during the run, so its processes ran different code. Run it again."
            merged.error = Error(message)
        merged.sources = record.sources | merged.sources
        merged.unavailable = merged.unavailable | record.unavailable
    return merged


def _merge_cases(records: list[Result], join: Callable[[list[CaseResult]], CaseResult]) -> Result:
    cases = []
    for twins in zip_longest(*(record.cases for record in records)):
        present = [case for case in twins if case]
        failed = next((case for case in present if case.status == "failed"), present[0])
        cases.append(replace(join(present), status=failed.status, reason=failed.reason))
    return replace(_worst(records), cases=cases)


def _across_ranks(cases: list[CaseResult]) -> CaseResult:
    counts = [case.flops for case in cases if case.flops]
    merged = replace(
        cases[0],
        seconds=_slowest([case.seconds for case in cases if case.seconds]),
        baseline_seconds=_slowest([case.baseline_seconds for case in cases if case.baseline_seconds]),
        flops=_summed(counts) if len(counts) == len(cases) else cases[0].flops,
        tokens=_sum(case.tokens for case in cases),
        peak_memory=max(case.peak_memory or 0 for case in cases) or None,
        ranks=[rank_of(number, case) for number, case in enumerate(cases)],
    )
    return _of_one_job(merged, cases) if merged.job else merged


def _of_one_job(merged: CaseResult, ranks: list[CaseResult]) -> CaseResult:
    """Only steps that every rank timed: the others wait for a rank that saves a checkpoint or is being counted."""
    jobs, steps = [case.job for case in ranks if case.job], shared_steps([case.steps for case in ranks])
    merged.job = replace(
        jobs[0],
        flops=_sum(job.flops for job in jobs),
        input_wait=fmean(job.input_wait or 0 for job in jobs),
        padding=fmean(job.padding or 0 for job in jobs),
        estimate_error=max(job.estimate_error or 0 for job in jobs),
    )
    merged.ranks = [replace(rank, rank=job.rank) for rank, job in zip(merged.ranks, jobs, strict=True)]
    if not (steps and merged.flops and merged.seconds):
        return replace(merged, steps=[], seconds=None)
    timing = replace(timing_of(steps), by_rank=merged.seconds.by_rank, warmup=merged.seconds.warmup)
    count, tokens = merged.flops, _sum(step.tokens for step in steps)
    if flops := _sum(step.flops for step in steps):
        count = summed([(count, flops / len(steps) / count.model)])
        count = replace(count, model=round(flops / len(steps)), unavoidable_bytes=None)
    return replace(merged, steps=steps, seconds=timing, flops=count, tokens=tokens and round(tokens / len(steps)))


def rank_of(number: int, record: StepRecord) -> Rank:
    """From the record of that rank alone."""
    seconds, count, profile = record.seconds, record.flops, record.profile
    return Rank(
        number, seconds.median if seconds else None, count.model if count else None, profile.split if profile else {}
    )


def _slowest(ranks: list[Timing]) -> Timing | None:
    if not ranks:
        return None
    slowest = [max(step) for step in zip(*(rank.samples for rank in ranks), strict=False)]
    return replace(ranks[0], median=median(slowest), samples=slowest, by_rank=[rank.median or 0 for rank in ranks])


def _summed(ranks: list[Count]) -> Count:
    """Each rank has counted its own share of the job. `by_operator` stays rank 0's, like the profile."""
    return replace(
        ranks[0],
        model=_sum(rank.model for rank in ranks),
        hardware=_sum(rank.hardware for rank in ranks),
        unused=_sum(rank.unused for rank in ranks),
        full_square=_sum(rank.full_square for rank in ranks),
        by_dtype=_sum(rank.by_dtype for rank in ranks),
        hardware_by_dtype=_sum(rank.hardware_by_dtype for rank in ranks),
        by_phase=_sum(rank.by_phase for rank in ranks),
        by_module=_sum(rank.by_module for rank in ranks),
        bytes=_sum(rank.bytes for rank in ranks),
        unavoidable_bytes=_sum(rank.unavoidable_bytes for rank in ranks),
    )


def _sum(amounts: Iterable[Any]) -> Any:
    values = list(amounts)
    if None in values:
        return None
    if isinstance(values[0], dict):
        return {key: sum(value.get(key, 0) for value in values) for key in values[0]}
    return sum(values)


def _across_repeats(cases: list[CaseResult]) -> CaseResult:
    peak_memories = [case.peak_memory for case in cases if case.peak_memory]
    return replace(
        cases[0],
        seconds=_repeated([case.seconds for case in cases if case.seconds]),
        baseline_seconds=_repeated([case.baseline_seconds for case in cases if case.baseline_seconds]),
        token_times=_pooled([case.token_times for case in cases if case.token_times]),
        peak_memory=median_low(peak_memories) if peak_memories else None,
    )


def _pooled(repeats: list[TokenTimes]) -> TokenTimes | None:
    first = [seconds for repeat in repeats for seconds in repeat.first]
    return TokenTimes(first, sorted(seconds for repeat in repeats for seconds in repeat.between)) if first else None


def _repeated(timings: list[Timing]) -> Timing | None:
    if not timings:
        return None
    gauges = [timing.gauge for timing in timings if timing.gauge]
    means = [timing.mean for timing in timings if timing.mean]
    return replace(
        timings[0],
        mean=fmean(means) if means else None,
        median=median(timing.median or 0 for timing in timings),
        samples=[sample for timing in timings for sample in timing.samples],
        repeats=[Repeat(timing.median, timing.samples, timing.meeting, timing.turns) for timing in timings],
        meeting=None,
        turns=[],
        gauge={name: median(gauge[name] for gauge in gauges) for name in gauges[0]} if gauges else None,
    )
