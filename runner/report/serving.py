"""The chart of throughput against latency, and the table of the largest batches."""

from collections.abc import Iterator, Sequence

from runner import units
from runner.analysis.serving import MEASURED, Curve
from runner.report.blocks import Block, Chart, Table, Tone, number, table_of, text
from runner.report.charts import Mark, Roof, log_plot
from runner.report.links import Links
from runner.report.predictions import ABOUT

MOST_CURVES_DRAWN = 12


def serving_blocks(curves: Sequence[Curve], links: Links) -> Iterator[Block]:
    for source in dict.fromkeys(curve.source for curve in curves):
        own = [curve for curve in curves if curve.source == source]
        if drawn := [curve for curve in own if curve.points][:MOST_CURVES_DRAWN]:
            yield _chart(drawn, links)
    yield from batch_tables(curves)


def _kind(curves: Sequence[Curve]) -> str:
    chips = " and ".join(dict.fromkeys(curve.chip for curve in curves))
    return f"MEASURED on {chips}" if curves[0].source == MEASURED else f"PREDICTED for {chips}, not measured"


def _short(curve: Curve) -> str:
    return curve.label.replace("workload.", "")


def _chart(curves: Sequence[Curve], links: Links) -> Chart:
    style = "measured" if curves[0].source == MEASURED else "bound"
    lines = [Roof("", [(each.latency, each.tokens_per_second) for each in curve.points], style) for curve in curves]
    marks = []
    for curve in curves:
        for point in curve.points:
            name, is_best = f"batch {point.batch:,} {_short(curve)}".strip(), point is curve.best
            tooltip = f"{name}: {units.seconds(point.latency)}, {units.count(point.tokens_per_second)} tokens/s"
            label = name if is_best or (not curve.best and point is curve.points[0]) else ""
            mark = Mark(point.latency, tooltip, "good" if is_best else style, y=point.tokens_per_second, label=label)
            mark.link = links.to_run(point.run) or ""
            marks.append(mark)
    if most := curves[0].most_latency:
        heights = [extreme(mark.y for mark in marks) for extreme in (min, max)]
        lines.append(Roof(f"the limit, {units.seconds(most)}", [(most, height) for height in heights], "level"))
    plot = log_plot(lines, marks, "latency of a token", units.seconds, units.count)
    plot.legend = {"good": "the largest batch that fits" + " and meets the limit" * bool(most)}
    note = "A line joins the batches of one setting. The latency is the median time between tokens, or to the first."
    return Chart(f"{_kind(curves)}: tokens/s against latency", plot, note, wide=True)


def batch_tables(curves: Sequence[Curve]) -> Iterator[Table]:
    for source in dict.fromkeys(curve.source for curve in curves):
        own = [curve for curve in curves if curve.source == source]
        tone: Tone = "plain" if source == MEASURED else "bound"
        about = ABOUT * (source != MEASURED)
        rows = [
            {
                "setting": text(_short(curve) or None),
                "batch": number(best.batch, units.count, tone) if (best := curve.best) else text("none", "bad"),
                "latency": number(best.latency if best else None, units.seconds, tone, about),
                "tokens/s": number(best.tokens_per_second if best else None, units.count, tone, about),
                "why no more": text(curve.limit),
            }
            for curve in own
        ]
        within = f" within {units.seconds(most)} a token" if (most := own[0].most_latency) else ""
        yield table_of(f"{_kind(own)}: the largest batch that fits{within}", rows)
