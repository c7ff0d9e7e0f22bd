"""The work of many calls, and the count of a mean step."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from runner.results.records import Count, OperatorCount
from runner.traces.calls import Call

MOST_UNCOUNTED = 20


@dataclass
class Sums:
    amounts: Counter[Any] = field(default_factory=Counter)
    """By what is summed, and the calls' name, format and pass."""
    uncounted: Counter[str] = field(default_factory=Counter)
    assumptions: dict[str, None] = field(default_factory=dict)
    """Each makes the count an upper bound."""

    def add(self, call: Call, dtype: str) -> None:
        amounts, work, key = self.amounts, call.work, (call.name, dtype, call.phase)
        amounts["calls", key] += 1
        amounts["flops", key] += work.flops
        amounts["square", key] += work.square
        if work.recomputed:
            amounts["recomputed", key] += work.recomputed
        if work.note:
            self.assumptions[work.note] = None

    def update(self, other: "Sums", times: Fraction | int = 1) -> None:
        self.amounts.update({key: amount * times for key, amount in other.amounts.items()})
        self.uncounted.update({name: calls * times for name, calls in other.uncounted.items()})
        self.assumptions |= other.assumptions

    def count(self, ranks: int = 1) -> Count:
        """`by_operator` is of one rank, like a profile."""
        needed, done, phases, squares = (Counter[str]() for _ in range(4))
        operators: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for (what, (name, dtype, phase)), amount in self.amounts.items():
            is_needed = phase != "recompute" and what != "recomputed"
            if what == "calls":
                operators[name][what] += amount
            elif what == "square":
                squares[dtype] += amount * is_needed
            else:
                done[dtype] += amount
                needed[dtype] += amount * is_needed
                phases[phase if is_needed else "recompute"] += amount
                operators[name].update(hardware=amount, flops=amount * is_needed)
        by_dtype, hardware = _whole(needed), _whole(done)
        return Count(
            model=sum(by_dtype.values()),
            hardware=sum(hardware.values()),
            full_square=sum(_whole(squares).values()),
            uncounted=[
                {"op": op, "calls": max(1, round(calls))} for op, calls in self.uncounted.most_common(MOST_UNCOUNTED)
            ],
            by_dtype=by_dtype,
            hardware_by_dtype=hardware,
            by_phase=_whole(phases),
            by_operator={name: OperatorCount(**_whole(each, ranks)) for name, each in operators.items()},
            notes=list(self.assumptions),
            is_upper_bound=bool(self.assumptions),
            counted_on="trace",
        )


def _whole(amounts: Counter[str], over: int = 1) -> dict[str, int]:
    return {name: round(Fraction(amount) / over) for name, amount in amounts.items() if amount}
