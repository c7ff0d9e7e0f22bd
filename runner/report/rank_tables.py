"""Where each rank's time went, and what each collective cost."""

from runner import units
from runner.analysis.ranks import own_seconds
from runner.report.blocks import Table, number, table_of, text
from runner.results.result import CaseResult


def ranks_table(case: CaseResult) -> Table:
    """The slowest first, so that a table that is cut short keeps them."""
    slow = case.straggler.rank if case.straggler else None
    rows = [
        {
            "rank": text(f"{rank.rank}, the straggler", "bad") if rank.rank == slow else text(rank.rank),
            "step": number(rank.seconds, units.seconds),
            "own time": number(own_seconds(rank), units.seconds),
            "exposed communication": number(rank.split.get("communication"), units.seconds),
            "idle": number(rank.split.get("idle"), units.seconds),
            "model FLOPs": number(rank.flops, units.flops),
        }
        for rank in sorted(case.ranks, key=lambda rank: -(own_seconds(rank) or 0))
    ]
    return table_of("Ranks", rows, "Own time is the step time minus communication that compute does not overlap.")


def collectives_table(case: CaseResult) -> Table:
    rows = [
        {
            "collective": text(each.name),
            "dimension": text(each.dimension),
            "calls": number(each.calls, units.digits),
            "time": number(each.seconds, units.seconds),
            "exposed": number(each.exposed_seconds, units.seconds),
            "size": number(each.bytes, units.decimal_size),
            "bandwidth": number(each.bytes_per_second, units.byte_rate),
            "bus bandwidth": number(each.bus_bytes_per_second, units.byte_rate),
        }
        for each in (case.profile.collectives if case.profile else ())
    ]
    return table_of("Communication", rows, "Of one rank, in one step. Exposed time does not overlap with compute.")
