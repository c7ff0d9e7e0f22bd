"""How the time on a device divides between kinds of kernels. Each moment counts once."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from runner.profiles.collectives import NAMES, OTHER, collective_in
from runner.profiles.events import Kernel
from runner.profiles.kinds import KINDS, kind_of

Times = NDArray[np.float64]

COMPUTING = KINDS[:-1]
PARTS = (*COMPUTING, *(f"communication:{name}" for name in (*NAMES, OTHER)))
PART_NUMBERS = {name: number for number, name in enumerate(PARTS)}


def collective_of(kernel: Kernel) -> str:
    return kernel.transfer.collective if kernel.transfer else collective_in(f"{kernel.operator} {kernel.name}")


def part_of(kernel: Kernel) -> int:
    kind = kind_of(kernel)
    return PART_NUMBERS[f"{kind}:{collective_of(kernel)}" if kind == "communication" else kind]


def _without_overlap(starts: Times, ends: Times) -> tuple[Times, Times]:
    """Of intervals in order of start, what no earlier one covers."""
    reached = np.maximum.accumulate(ends)
    return np.maximum(starts, np.concatenate([starts[:1], reached[:-1]])), reached


def covered_until(starts: Times, ends: Times, times: Times) -> Times:
    """How much of the time up to each of `times` lies in these intervals, which are in order and apart."""
    if not len(starts):
        return np.zeros_like(times)
    last = np.maximum(np.searchsorted(starts, times, side="right") - 1, 0)
    before = np.concatenate([[0], np.cumsum(ends - starts)])
    covered: Times = before[last] + np.clip(times - starts[last], 0, (ends - starts)[last])
    return covered


def seconds_by_part(starts: Times, ends: Times, parts: NDArray[np.int64]) -> Counter[str]:
    """Of kernels in order of start. Communication counts where no compute hides it."""
    seconds = np.bincount(parts, own_seconds(starts, ends, parts < len(COMPUTING)), len(PARTS))
    return Counter(dict(zip(PARTS, seconds.tolist(), strict=True)))


def own_seconds(starts: Times, ends: Times, computes: NDArray[np.bool_]) -> Times:
    """Of each kernel, the time that counts for it and for no other."""
    busy = _without_overlap(starts[computes], ends[computes])
    low, high = _without_overlap(starts[~computes], ends[~computes])
    own = np.empty(len(starts))
    own[computes] = busy[1] - busy[0]
    own[~computes] = np.maximum(high - low - (covered_until(*busy, high) - covered_until(*busy, low)), 0)
    return own


def parts_of(kernels: Sequence[Kernel]) -> Counter[str]:
    starts, lengths = np.array([(each.start, each.seconds) for each in kernels], float).reshape(-1, 2).T
    order = np.argsort(starts, kind="stable")
    return seconds_by_part(starts[order], (starts + lengths)[order], np.array([*map(part_of, kernels)], int)[order])


def split_of(parts: Counter[str], step_seconds: float) -> dict[str, float]:
    """The parts sum to the step. Format conversions are named only where there are some."""
    split = {kind: float(parts[kind]) for kind in COMPUTING if parts[kind] or kind != "format_conversion"}
    split["communication"] = float(sum(parts[name] for name in PARTS[len(COMPUTING) :]))
    return {**split, "idle": max(0.0, step_seconds - sum(split.values()))}
