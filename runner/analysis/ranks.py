"""Which rank the others wait for."""

from collections.abc import Iterator, Sequence
from statistics import median

from runner import units
from runner.results.records import Rank
from runner.results.result import CaseResult, Finding, Straggler

LEAST_LAG = 0.05
"""Of the step."""


def own_seconds(rank: Rank) -> float | None:
    """Of a step, outside communication. Collectives make all ranks' steps equally long, but not this part."""
    profiled = sum(rank.split.values())
    if not profiled or not rank.seconds:
        return None
    return rank.seconds * (1 - rank.split.get("communication", 0) / profiled)


def straggler_of(ranks: Sequence[Rank]) -> Straggler | None:
    own = {rank.rank: seconds for rank in ranks if (seconds := own_seconds(rank)) is not None}
    if len(own) < 2:
        return None
    slowest = max(own, key=own.__getitem__)
    lag = own.pop(slowest) - median(own.values())
    return Straggler(slowest, lag) if lag > LEAST_LAG * max(rank.seconds or 0 for rank in ranks) else None


def rank_findings(case: CaseResult) -> Iterator[Finding]:
    if not (slow := case.straggler) or not case.step_seconds:
        return
    splits = {rank.rank: rank.split for rank in case.ranks if rank.split}
    own = splits.pop(slow.rank, {})
    extra = {kind: own[kind] - median(split.get(kind, 0) for split in splits.values()) for kind in own if splits}
    is_idle = max(extra, key=extra.__getitem__, default=None) == "idle"
    advice = (
        "Its device is idle for longer. Look at its data loader and its host."
        if is_idle
        else "Its kernels take longer. Look at its share of the work and at its chip's clock."
    )
    message = f"The other ranks wait {units.seconds(slow.seconds)} a step for rank {slow.rank}"
    share = min(slow.seconds / case.step_seconds, 0.99)
    yield Finding("straggler", message, advice, share, slow.seconds, f"rank {slow.rank}")
