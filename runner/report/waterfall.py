"""From the chip's peak down to what a step achieved, one loss at a time."""

from runner import units
from runner.report.blocks import Chart
from runner.report.charts import Mark, rows
from runner.results.result import CaseResult

LEAST_SHARE_DRAWN = 0.0005


def waterfall(case: CaseResult) -> Chart | None:
    """A share of the step's time is that share of the top rate."""
    achieved, step = case.mfu or case.of_ceiling, case.rated_seconds
    if not (case.losses and achieved and step and case.flops_per_second):
        return None
    losses, rate = dict(case.losses), case.flops_per_second
    unit: units.Unit = units.flop_rate
    name, style = ("peak", "bound") if case.mfu else ("measured ceiling", "muted")
    note = "The ceiling is a large matmul measured on this device. "
    note = note if case.of_ceiling else "No ceiling was measured, so the peak is used instead. "
    note += "Dashed: the published peak, a bound." if case.mfu else "This chip has no published peak."
    if losses.pop("memory_traffic", None) is not None and case.bandwidth_use and case.bytes_per_second:
        achieved, rate, unit, name = case.bandwidth_use, case.bytes_per_second, units.byte_rate, "peak bandwidth"
        note = "The step is memory-bound, so it is judged by the bytes that it must move. Dashed: a bound."
    top = rate / achieved

    def bar(name: str, start: float, end: float, style: str, label: str) -> tuple[str, list[Mark]]:
        return name, [Mark(start, f"{name}: {unit((end - start) * top)}", style, end, label=label)]

    lanes, level = [bar(name, 0, 1, style, unit(top))], 1.0
    for loss, seconds in losses.items():
        if (share := seconds / step) >= LEAST_SHARE_DRAWN:
            lanes.append(bar(loss.replace("_", " "), level - share, level, "loss", f"-{units.percent(share)}"))
        level -= share
    label = f"{units.percent(achieved)}, {unit(rate)}"
    lanes.append(bar("achieved", 0, achieved, "stand_in" if case.role == "stand_in" else "measured", label))
    return Chart(f"From {name} to achieved", rows(lanes, units.exact_percent), note)
