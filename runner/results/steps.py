"""A job's steps as a record, whether they were watched in a script or read from a trace."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import TypeVar

from runner.results.records import Step, Timing

Item = TypeVar("Item")

MOST_STEPS = 2000


def thinned(items: Sequence[Item], most: int = MOST_STEPS) -> list[Item]:
    return list(items) if len(items) <= most else [items[place * len(items) // most] for place in range(most)]


def timing_of(steps: Sequence[Step]) -> Timing:
    """Of all the steps, before they are thinned. With the mean FLOPs of a step, MFU is the sum over the sum."""
    seconds = [step.seconds for step in steps]
    return Timing(median(seconds), thinned(seconds), mean=fmean(seconds), count=len(seconds))
