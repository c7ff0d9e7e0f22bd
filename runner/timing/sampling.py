"""When to stop warming up, and when to stop sampling."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, takewhile
from statistics import median

from runner.devices.base import Budget
from runner.results.records import Warmup
from runner.timing.turns import Take, Turns

Agree = Callable[[bool], bool]
"""From this rank's wish to stop, whether any rank wants to."""

CONFIDENCE = 0.95
STEADY_WITHIN = 0.03
WINDOWS_IN_A_WARM_UP = 10
LEAST_SAMPLES = 3
FIRST_BATCH = 20
FIRST_BATCH_SHARE = 0.5
MOST_GROWTH = 4
WIDE = 2
LARGEST_BATCH = 1000
MOST_SAMPLES = 5000


@cache
def _rank_of_lower_end(count: int) -> int:
    """How many of the smallest samples may all lie above the true median, with a chance of at most 2.5%."""
    log_ways = (math.lgamma(count + 1) - math.lgamma(k + 1) - math.lgamma(count - k + 1) for k in range(count))
    # The binomial distribution. Importing scipy for it would take longer than timing a small suite.
    chances = accumulate(math.exp(each - count * math.log(2)) for each in log_ways)
    return sum(1 for _ in takewhile(lambda chance: chance <= (1 - CONFIDENCE) / 2, chances))


def median_interval(samples: Sequence[float]) -> list[float] | None:
    """The 95% confidence interval from order statistics, which assumes no distribution. It needs six samples."""
    rank = _rank_of_lower_end(len(samples))
    ordered = sorted(samples)
    return [ordered[rank - 1], ordered[-rank]] if rank else None


def _reach(samples: Sequence[float]) -> float:
    """How far the interval goes from the median, as a share of it."""
    interval, middle = median_interval(samples), median(samples)
    if interval is None:
        return math.inf
    return max(middle - interval[0], interval[1] - middle) / middle if middle else 0.0


@dataclass
class Sampler:
    budget: Budget
    precision: float = 0.01
    warmup: int | None = None
    iters: int | None = None
    agree: Agree | None = None
    """For several ranks. Their clocks differ, so each round is then agreed on."""
    now: Callable[[], float] = time.perf_counter
    turns: Turns | None = None
    """With other processes. Its clock must be `now`."""
    began: float = field(default=0.0, init=False)
    """When the first sample was taken."""
    _round_seconds: float = field(default=math.inf, init=False)
    """What a sample of every step costs, as the warm-up found. It sizes the first batch."""

    def warm_up(self, take: Take, calls: int) -> Warmup:
        """Call until two windows in a row agree. `calls` were made already, and count towards a fixed number."""
        started = self.now()
        if self.warmup is not None:
            if self.warmup > calls:
                take(self.warmup - calls)
                self._round_seconds = (self.now() - started) / (self.warmup - calls)
            return Warmup(max(calls, self.warmup), "count")
        window, typical = min(self.budget.warmup / WINDOWS_IN_A_WARM_UP, self.budget.sustain / 4 or 1), math.inf
        while True:
            opened, rounds = self.now(), [take(1)]
            while not self._any(self.now() >= opened + window):
                rounds.append(take(1))
            calls += len(rounds)
            self._round_seconds = min(self._round_seconds, (self.now() - opened) / len(rounds))
            before, typical = typical, median(sum(samples[0] for samples in taken) for taken in rounds)
            elapsed = self.now() - started
            steady = abs(typical - before) <= STEADY_WITHIN * typical
            if self._all(steady and elapsed >= self.budget.sustain):
                return Warmup(calls, "steady")
            if self._any(elapsed >= self.budget.warmup):
                return Warmup(calls, "budget")

    def sample(self, take: Take, steps: int) -> tuple[list[list[float]], str]:
        """The samples of each step, and what ended them."""
        series: list[list[float]] = [[] for _ in range(steps)]
        take = self.turns.around(take) if self.turns else take
        self.began = self.now()

        def extend(count: int) -> int:
            for samples, more in zip(series, take(count), strict=True):
                samples += more
            return len(series[0])

        if self.iters is not None:
            for done in range(0, self.iters, LARGEST_BATCH):
                extend(min(LARGEST_BATCH, self.iters - done))
            return series, "count"

        allowed = self.budget.sampling * steps
        first = min(FIRST_BATCH, max(LEAST_SAMPLES, int(allowed * FIRST_BATCH_SHARE / self._round_seconds)))
        taken = extend(LEAST_SAMPLES if self.agree else first)
        while True:
            elapsed = self.now() - self.began
            excess = max(map(_reach, series)) / self.precision
            precise, overtime = excess <= 1, self.budget.overtime * steps if excess > WIDE else 0
            until = min(self.budget.sustain, allowed) if precise else allowed + overtime
            affordable = min(int((until - elapsed) * taken / elapsed), MOST_SAMPLES - taken)
            # A batch has a fixed cost, such as starting the profiler, so a small last one is not worth it.
            spent = affordable < max(1, taken // 4)
            if self._all(precise and spent):
                return series, "precision"
            if self._any(spent and not precise):
                return series, "budget"
            # An interval narrows with the root of the count.
            growth = (excess / WIDE if overtime else excess) ** 2 - 1 if taken >= FIRST_BATCH else 1
            wanted = taken * min(max(1, growth), MOST_GROWTH)
            taken = extend(1 if self.agree else min(affordable, int(wanted), LARGEST_BATCH))

    def _any(self, vote: bool) -> bool:
        return self.agree(vote) if self.agree else vote

    def _all(self, vote: bool) -> bool:
        return not self._any(not vote)
