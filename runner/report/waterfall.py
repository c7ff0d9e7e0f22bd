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
    top = case.flops_per_second / achieved

    def bar(name: str, start: float, end: float, style: str, label: str) -> tuple[str, list[Mark]]:
        return name, [Mark(start, f"{name}: {units.flop_rate((end - start) * top)}", style, end, label=label)]

    name, style = ("peak", "bound") if case.mfu else ("measured ceiling", "muted")
    lanes, level = [bar(name, 0, 1, style, units.flop_rate(top))], 1.0
    for loss, seconds in case.losses.items():
        if (share := seconds / step) >= LEAST_SHARE_DRAWN:
            lanes.append(bar(loss.replace("_", " "), level - share, level, "loss", f"-{units.percent(share)}"))
        level -= share
    label = f"{units.percent(achieved)}, {units.flop_rate(case.flops_per_second)}"
    lanes.append(bar("achieved", 0, achieved, "stand_in" if case.role == "stand_in" else "measured", label))
    note = "The ceiling is a large matmul measured on this device. "
    note += "Dashed: the published peak, a bound." if case.mfu else "This chip has no sourced peak."
    return Chart(f"From {name} to achieved", rows(lanes, lambda share: f"{share * 100:g}%"), note)
