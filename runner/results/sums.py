"""The count of several pieces of work together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields

from runner.results.records import Count, OperatorCount, Uncounted


def summed(parts: Sequence[tuple[Count, float]]) -> Count:
    """Each part is taken that many times. Parts may read the same weights, so only the most bytes are unavoidable."""

    def total(name: str) -> int:
        return round(sum((getattr(count, name) or 0) * times for count, times in parts))

    def totals(name: str) -> dict[str, int]:
        return _added((getattr(count, name) or {}, times) for count, times in parts)

    uncounted: dict[str, Uncounted] = {entry["op"]: entry for count, _ in parts for entry in count.uncounted}
    figures = {
        figure.name: _added(
            ({name: getattr(each, figure.name) for name, each in count.by_operator.items()}, times)
            for count, times in parts
        )
        for figure in fields(OperatorCount)
    }
    return Count(
        model=total("model"),
        hardware=total("hardware"),
        unused=total("unused"),
        full_square=total("full_square"),
        uncounted=list(uncounted.values()),
        by_dtype=totals("by_dtype"),
        hardware_by_dtype=totals("hardware_by_dtype"),
        by_phase=totals("by_phase"),
        by_module=totals("by_module"),
        by_operator={name: OperatorCount(*(each[name] for each in figures.values())) for name in figures["calls"]},
        bytes=total("bytes"),
        unavoidable_bytes=max((round((c.unavoidable_bytes or 0) * min(times, 1)) for c, times in parts), default=0),
        notes=list(dict.fromkeys(note for count, _ in parts for note in count.notes)),
        has_dense_mask=any(count.has_dense_mask for count, _ in parts),
        saw_raw_memory=any(count.saw_raw_memory for count, _ in parts),
    )


def _added(parts: Iterable[tuple[Mapping[str, int], float]]) -> dict[str, int]:
    sums: dict[str, float] = defaultdict(int)
    for amounts, times in parts:
        for name, amount in amounts.items():
            sums[name] += amount * times
    return {name: round(amount) for name, amount in sums.items()}
