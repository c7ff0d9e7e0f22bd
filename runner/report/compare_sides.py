"""Both sides of a comparison: what each ran on, what it reached, and where its own report is."""

from collections.abc import Sequence

from runner.analysis.comparison import Pair, Timed
from runner.analysis.measures import FLOP_RATE, METRICS, MFU, OF_INFERENCE, TOKEN_RATE
from runner.report.blocks import Cell, Table, table_of, text
from runner.report.headline import measure_cell
from runner.report.links import Links

MEASURES = (MFU, TOKEN_RATE, FLOP_RATE, METRICS["peak_memory"])


def sides_table(pairs: Sequence[Pair], links: Links) -> Table:
    rows = {}
    for pair in pairs:
        for timed in (pair.a, pair.b):
            place = {
                "run": text(timed.side.name, link=links.to_run(timed.run)),
                "point": text(pair.point or None),
                "case": text(timed.case.name),
            }
            rows[timed.side, timed.run, id(timed.case)] = place | _figures(timed)
    return table_of("Throughput of each side", list(rows.values()))


def _figures(timed: Timed) -> dict[str, Cell]:
    measures = (*MEASURES, *OF_INFERENCE) if timed.case.decoding else MEASURES
    figures = {measure.title: measure_cell(timed.case, measure) for measure in measures}
    return {"device": text(timed.run.record.device.label), **figures}
