"""A job's steps as a record, whether they were watched in a script or read from a trace."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import TypeVar

from runner.results.records import Step, Timing

Item = TypeVar("Item")

MOST_STEPS = 2000


def thinned(items: Sequence[Item], most: int = MOST_STEPS) -> list[Item]:
    return list(items) if len(items) <= most else [items[place * len(items) // most] for place in range(most)]


def shared_steps(ranks: Sequence[Sequence[Step]]) -> list[Step]:
    """Those that all ranks have, with their work summed, and the times of the rank that took longest over them."""
    by_number = [{step.number: step for step in steps} for steps in ranks]
    numbers = [number for number in by_number[0] if all(number in rank for rank in by_number)]
    slowest = max(by_number, key=lambda rank: sum(rank[number].seconds for number in numbers))

    def total(amounts: list[int | None]) -> int | None:
        return None if None in amounts else sum(filter(None, amounts))

    def joined(number: int | None) -> Step:
        steps = [rank[number] for rank in by_number]
        flops, tokens = total([step.flops for step in steps]), total([step.tokens for step in steps])
        return Step(slowest[number].seconds, flops, tokens, any(step.estimated for step in steps), number)

    return list(map(joined, numbers))


def timing_of(steps: Sequence[Step]) -> Timing:
    """Of all the steps, before they are thinned. With the mean FLOPs of a step, MFU is the sum over the sum."""
    seconds = [step.seconds for step in steps]
    return Timing(median(seconds), thinned(seconds), mean=fmean(seconds), count=len(seconds))
