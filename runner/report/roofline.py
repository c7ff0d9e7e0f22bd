"""Operators, or a suite's cases, by their FLOPs a byte, under the roof of a chip."""

from collections.abc import Iterator

from runner import units
from runner.analysis.facts import plain_attention_flops, short_operator
from runner.report.blocks import Chart
from runner.report.charts import Mark, Roof, log_plot
from runner.results.presets import Preset
from runner.results.records import Count, Profile
from runner.results.result import CaseResult, Result

MOST_LABELS = 4
LEAST_JOINED = 0.98


def _highest_peak(preset: Preset, cases: list[CaseResult]) -> float:
    """Among the formats in use; 0 where it has none of them."""
    formats = {name for case in cases if case.flops for name in case.flops.by_dtype}
    return max((figure.value for name, figure in preset.peak.items() if name in formats), default=0)


def _corners(peak: float, bandwidth: float | None, marks: list[Mark]) -> list[tuple[float, float]]:
    intensities = [mark.x for mark in marks] + ([peak / bandwidth] if bandwidth else [])
    left, right = min(intensities) / 3, max(intensities) * 3
    if not bandwidth:
        return [(left, peak), (right, peak)]
    return [(left, left * bandwidth), (peak / bandwidth, peak), (right, peak)]


def _dot(name: str, flops: float, moved: float, seconds: float | None, style: str = "measured") -> Iterator[Mark]:
    if flops and moved and seconds:
        reached = ("at most " if style == "bound" else "") + units.flop_rate(flops / seconds)
        tooltip = f"{name}: {units.digits(flops / moved)} FLOP/byte, {reached}"
        yield Mark(flops / moved, tooltip, style, y=flops / seconds, label=short_operator(name))


def measured_roofline(result: Result, cases: list[CaseResult]) -> Chart | None:
    chips, preset = result.device.count, result.presets.detected
    marks: list[Mark] = []
    for case in cases:
        count, name = case.flops or Count(), case.name if len(cases) > 1 else "whole step"
        marks += _dot(name, count.model / chips, count.bytes / chips, case.step_seconds)
        if len(cases) == 1 and case.profile:
            marks += _timed_operators(count, case.profile, plain_attention_flops(case))
    if not marks:
        return None
    roofs = []
    ceiling = max((case.ceiling.flops or 0 for case in cases if case.ceiling), default=0)
    under_ceiling = _corners(ceiling, None, marks)
    if preset and (peak := _highest_peak(preset, cases)):
        bandwidth = preset.bandwidth.value if preset.bandwidth else None
        roofs.append(Roof(f"bound: {preset.name}", _corners(peak, bandwidth, marks), "bound"))
        if bandwidth:
            under_ceiling = [(min(ceiling, peak) / bandwidth, ceiling), (roofs[0].corners[-1][0], ceiling)]
    if ceiling:
        roofs.append(Roof("measured ceiling", under_ceiling, "measured"))
    note = "Dots are measured times. Bytes are those of eager operators' inputs and outputs."
    return _chart("Roofline", roofs, marks, note)


def _timed_operators(count: Count, profile: Profile, plain_attention: int) -> Iterator[Mark]:
    for kind, is_attention in (("matmul", False), ("attention", True)):
        timed = [each for each in profile.operators if each.flops and ("attention" in each.name) == is_attention]
        seconds = profile.split.get(kind)
        if sum(each.seconds for each in timed) >= LEAST_JOINED * (seconds or 0):
            for each in timed:
                yield from _dot(each.name, each.flops or 0, each.bytes or 0, each.seconds)
            continue
        # Compiling renames and regroups operators. Then only the time of a whole kind can be set against its FLOPs.
        group = [
            each for name, each in count.by_operator.items() if each.flops and ("attention" in name) == is_attention
        ]
        flops = sum(each.flops for each in group) + (plain_attention if is_attention else -plain_attention)
        yield from _dot(f"all {kind}", flops, sum(each.bytes for each in group), seconds)


def bound_roofline(result: Result, case: CaseResult) -> Chart | None:
    """Nothing was timed on this chip, so each operator stands on the roof."""
    if not case.flops or not (preset := result.presets.asked) or not (peak := _highest_peak(preset, [case])):
        return None
    bandwidth = preset.bandwidth.value if preset.bandwidth else None
    marks: list[Mark] = []
    for name, count in case.flops.by_operator.items():
        least_seconds = max(count.flops / peak, count.bytes / bandwidth if bandwidth else 0)
        marks += _dot(name, count.flops, count.bytes, least_seconds, "bound")
    if not marks:
        return None
    roof = Roof(f"bound: {preset.name}", _corners(peak, bandwidth, marks), "bound")
    note = "Hollow dots are counted, not measured: the most that each operator could reach on its own."
    return _chart(f"Roofline BOUND on {preset.name}", [roof], marks, note)


def _chart(title: str, roofs: list[Roof], marks: list[Mark], note: str) -> Chart:
    if len(marks) > 2 * MOST_LABELS:
        for mark in marks[MOST_LABELS:]:
            mark.label = ""
    return Chart(title, log_plot(roofs, marks, "FLOPs a byte", "{:,g}".format, units.flop_rate), note)


def bandwidth_roofline(result: Result, cases: list[CaseResult]) -> Chart | None:
    """For operators with no matrix work, whose only roof is the memory's."""
    marks = [
        Mark(moved, f"{case.name}: {units.byte_rate(rate)}", y=rate)
        for case in cases
        if case.flops and (moved := case.flops.unavoidable_bytes) and (rate := case.bytes_per_second)
        if not case.flops.model
    ]
    if not marks:
        return None
    roofs = []
    if (preset := result.presets.detected) and preset.bandwidth:
        roofs.append(Roof(f"bound: {preset.name}", _corners(preset.bandwidth.value, None, marks), "bound"))
    plot = log_plot(roofs, marks, "bytes that must move", units.decimal_size, units.byte_rate)
    return Chart("Operators with no matrix work", plot, "Dots are measured times. Point at one for its name.")
