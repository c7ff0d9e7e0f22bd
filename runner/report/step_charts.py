"""A script or a trace, step by step."""

from runner import units
from runner.analysis.measures import MFU, STEP_TIME
from runner.analysis.steps import step_measure, stretches
from runner.report.blocks import Chart
from runner.report.charts import Mark, Roof, rows, series
from runner.report.headline import measure_cell
from runner.results.result import CaseResult

MOST_DOTS = 200
LEAST_DIP = 1.25


def wall_time_chart(case: CaseResult) -> Chart | None:
    if not (job := case.job) or not job.seconds:
        return None
    lanes = []
    for part, seconds in job.parts.items():
        name, share, style = part.replace("_", "-"), seconds / job.seconds, "measured" if part == "steps" else "loss"
        if seconds:
            lanes.append(
                (name, [Mark(0, f"{name}: {units.percent(share)}", style, share, label=units.seconds(seconds))])
            )
    note = f"The script ran for {units.seconds(job.seconds)}."
    return Chart("Wall time", rows(lanes, units.exact_percent), note) if lanes else None


def steps_chart(case: CaseResult) -> Chart | None:
    measure = step_measure(case)
    parts = stretches(case, measure, MOST_DOTS)
    if len(parts) < 2:
        return None
    marks, legend = [], {}
    for part in parts:
        steps = f"step {part.first:,}" if part.first == part.last else f"steps {part.first:,} to {part.last:,}"
        style = "measured hollow" if part.estimated else "measured"
        legend[style] = "FLOPs estimated from other steps" if part.estimated else "FLOPs counted"
        marks.append(Mark(part.first, f"{steps}: {measure.unit(part.value)}", style, y=part.value))
        if max(part.value, part.worst) > LEAST_DIP * min(part.value, part.worst):
            marks.append(Mark(part.first, f"the slowest of {steps}: {measure.unit(part.worst)}", "loss", y=part.worst))
            legend["loss"] = "a step far slower than its neighbours"
    whole = measure.of(case)
    name = f"{'median' if measure is STEP_TIME else 'all steps'}: {measure_cell(case, measure).text}"
    lines = [Roof(name, [(parts[0].first, whole), (parts[-1].first, whole)], "level")] if whole else []
    plot = series(marks, lines, "step", units.count, units.exact_percent if measure is MFU else measure.unit)
    plot.legend = {} if legend.keys() == {"measured"} else legend
    note = "Every time is measured." if "measured hollow" in legend else ""
    if len(parts) < len(case.steps):
        note += " Each dot stands for several neighbouring steps."
    if case.seconds and (case.seconds.count or 0) > len(case.steps):
        note += f" {len(case.steps):,} of the {case.seconds.count:,} timed steps were stored."
    return Chart(f"{measure.title[0].upper()}{measure.title[1:]} over the steps", plot, note.strip(), wide=True)
