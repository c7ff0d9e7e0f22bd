"""The ranks side by side, so that the one that the others wait for stands out."""

from collections.abc import Iterator

from runner import units
from runner.analysis.ranks import own_seconds
from runner.report.blocks import Chart
from runner.report.charts import Mark, rows, series
from runner.results.records import Rank
from runner.results.result import CaseResult

MOST_ROWS = 12
MOST_DOTS = 1024
# In the order of drawing. Communication is last, so it starts where a rank's own time ends.
KINDS = {
    "matmul": ("measured", "matmul"),
    "attention": ("attention", "attention"),
    "other": ("muted", "other kernels"),
    "format_conversion": ("stand_in", "format conversion"),
    "idle": ("loss", "idle"),
    "communication": ("communication", "exposed communication"),
}


def rank_charts(case: CaseResult) -> Iterator[Chart]:
    ranks = sorted((rank for rank in case.ranks if rank.seconds), key=_time, reverse=True)
    if len(ranks) < 2:
        return
    slow = case.straggler.rank if case.straggler else None
    yield _splits(ranks, slow)
    if len(ranks) > MOST_ROWS:
        yield _all_ranks(ranks, slow)


def _time(rank: Rank) -> float:
    return own_seconds(rank) or rank.seconds or 0


def _splits(slowest_first: list[Rank], slow: int | None) -> Chart:
    shown, note = sorted(slowest_first, key=lambda rank: rank.rank), "Each bar is one rank's median step."
    if len(shown) > MOST_ROWS:
        shown = [*slowest_first[: MOST_ROWS - 2], slowest_first[max(len(shown) // 2, MOST_ROWS - 2)], slowest_first[-1]]
        note += f" These are the {MOST_ROWS - 2} slowest of {len(slowest_first):,}, one of the rest and the fastest."
    lanes = [(f"rank {rank.rank}" + ", straggler" * (rank.rank == slow), _bars(rank)) for rank in shown]
    plot = rows(lanes, units.exact_seconds)
    plot.legend = dict(KINDS[kind] for kind in KINDS if any(rank.split.get(kind) for rank in shown))
    if slow is not None:
        note += " The others wait for the straggler in their collectives, which shows as communication."
    return Chart("Time by rank", plot, note)


def _bars(rank: Rank) -> list[Mark]:
    step, profiled = rank.seconds or 0, sum(rank.split.values())
    if not profiled:
        return [Mark(0, f"rank {rank.rank}: not profiled", "measured faint", step, label=units.seconds(step))]
    bars, start = [], 0.0
    for kind, (style, name) in KINDS.items():
        if seconds := step * rank.split.get(kind, 0) / profiled:
            bars.append(Mark(start, f"rank {rank.rank}, {name}: {units.seconds(seconds)}", style, start + seconds))
            start += seconds
    return bars or [Mark(0, f"rank {rank.rank}", "muted", step)]


def _all_ranks(slowest_first: list[Rank], slow: int | None) -> Chart:
    marks = [
        Mark(rank.rank, f"rank {rank.rank}: {units.seconds(_time(rank))}", y=_time(rank))
        for rank in reversed(slowest_first[:MOST_DOTS])
    ]
    for mark in marks:
        if mark.x == slow:
            mark.style, mark.label = "bad", f"rank {slow}"
    is_split = any(rank.split for rank in slowest_first)
    note = "Own time is the step time minus communication that compute does not overlap." if is_split else ""
    if len(slowest_first) > MOST_DOTS:
        note += f" These are the {MOST_DOTS:,} slowest."
    plot = series(marks, [], "rank", units.count, units.exact_seconds)
    return Chart(f"{'Own' if is_split else 'Step'} time of every rank", plot, note)
