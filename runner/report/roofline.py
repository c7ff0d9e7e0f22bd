"""Operators, or a suite's cases, by their FLOPs a byte, under the roof of a chip."""

from collections.abc import Iterator

from runner import units
from runner.analysis.facts import short_operator
from runner.report.blocks import Chart
from runner.report.charts import Mark, Roof, log_plot
from runner.results.fields import Json, field

MOST_LABELS = 4
LEAST_JOINED = 0.98


def _preset_roof(result: Json, which: str, cases: list[Json]) -> tuple[str, float, float | None] | None:
    """The preset's name, its highest peak among the formats in use, and its bandwidth."""
    preset = field(result, "presets", which)
    formats = {name for case in cases for name in field(case, "flops", "by_dtype") or {}}
    peaks = [peak for name in formats if (peak := field(preset, "peak", name, "value"))]
    return (preset["name"], max(peaks), field(preset, "bandwidth", "value")) if peaks else None


def _corners(peak: float, bandwidth: float | None, marks: list[Mark]) -> list[tuple[float, float]]:
    intensities = [mark.x for mark in marks] + ([peak / bandwidth] if bandwidth else [])
    left, right = min(intensities) / 3, max(intensities) * 3
    if not bandwidth:
        return [(left, peak), (right, peak)]
    return [(left, left * bandwidth), (peak / bandwidth, peak), (right, peak)]


def _dot(name: str, work: Json, seconds: float | None, style: str = "measured") -> Iterator[Mark]:
    if work.get("flops") and work.get("bytes") and seconds:
        intensity, rate = work["flops"] / work["bytes"], work["flops"] / seconds
        reached = ("at most " if style == "bound" else "") + units.flop_rate(rate)
        tooltip = f"{name}: {units.digits(intensity)} FLOP/byte, {reached}"
        yield Mark(intensity, tooltip, style, y=rate, label=short_operator(name))


def _whole(case: Json, chips: int) -> Json:
    flops, moved = (field(case, "flops", key) or 0 for key in ("model", "bytes"))
    return {"flops": flops / chips, "bytes": moved / chips}


def measured_roofline(result: Json, cases: list[Json]) -> Chart | None:
    chips = field(result, "device", "count") or 1
    marks = [
        mark
        for case in cases
        for mark in _dot(
            case["name"] if len(cases) > 1 else "whole step", _whole(case, chips), field(case, "seconds", "median")
        )
    ]
    if len(cases) == 1:
        marks += (mark for name, work, seconds in _timed_operators(cases[0]) for mark in _dot(name, work, seconds))
    if not marks:
        return None
    roofs = []
    if preset := _preset_roof(result, "detected", cases):
        roofs.append(Roof(f"bound: {preset[0]}", _corners(preset[1], preset[2], marks), is_bound=True))
    if ceiling := max(field(case, "ceiling", "flops") or 0 for case in cases):
        corners = _corners(ceiling, None, marks)
        if preset and preset[2]:
            corners = [(min(ceiling, preset[1]) / preset[2], ceiling), (roofs[0].corners[-1][0], ceiling)]
        roofs.append(Roof("measured ceiling", corners, is_bound=False))
    note = "Dots are measured times. Bytes are those of eager operators' inputs and outputs."
    return _chart("Roofline", roofs, marks, note)


def _timed_operators(case: Json) -> Iterator[tuple[str, Json, float | None]]:
    joined = [operator for operator in field(case, "profile", "operators") or [] if operator.get("flops")]
    counted = (field(case, "flops", "by_operator") or {}).items()
    for kind, is_attention in (("matmul", False), ("attention", True)):
        timed = [operator for operator in joined if ("attention" in operator["name"]) == is_attention]
        seconds = field(case, "profile", "split", kind)
        if sum(operator["seconds"] for operator in timed) >= LEAST_JOINED * (seconds or 0):
            yield from ((operator["name"], operator, operator["seconds"]) for operator in timed)
            continue
        # Compiling renames and regroups operators. Then only the time of a whole kind can be set against its FLOPs.
        group = [count for name, count in counted if count.get("flops") and ("attention" in name) == is_attention]
        yield f"all {kind}", {key: sum(count.get(key) or 0 for count in group) for key in ("flops", "bytes")}, seconds


def bound_roofline(result: Json, case: Json) -> Chart | None:
    """Nothing was timed on this chip, so each operator stands on the roof."""
    if not (preset := _preset_roof(result, "asked", [case])):
        return None
    name, peak, bandwidth = preset
    marks: list[Mark] = []
    for operator, count in (field(case, "flops", "by_operator") or {}).items():
        least_seconds = max((count.get("flops") or 0) / peak, (count.get("bytes") or 0) / bandwidth if bandwidth else 0)
        marks += _dot(operator, count, least_seconds, "bound")
    if not marks:
        return None
    roof = Roof(f"bound: {name}", _corners(peak, bandwidth, marks), is_bound=True)
    note = "Hollow dots are counted, not measured: the most that each operator could reach on its own."
    return _chart(f"Roofline BOUND on {name}", [roof], marks, note)


def _chart(title: str, roofs: list[Roof], marks: list[Mark], note: str) -> Chart:
    if len(marks) > 2 * MOST_LABELS:
        for mark in marks[MOST_LABELS:]:
            mark.label = ""
    return Chart(title, log_plot(roofs, marks, "FLOPs a byte", "{:,g}".format, units.flop_rate), note)


def bandwidth_roofline(result: Json, cases: list[Json]) -> Chart | None:
    """For operators with no matrix work, whose only roof is the memory's."""
    marks = [
        Mark(moved, f"{case['name']}: {units.byte_rate(rate)}", y=rate)
        for case in cases
        if (moved := field(case, "flops", "unavoidable_bytes")) and (rate := case.get("bytes_per_second"))
        if not field(case, "flops", "model")
    ]
    if not marks:
        return None
    preset, roofs = field(result, "presets", "detected"), []
    if bandwidth := field(preset, "bandwidth", "value"):
        roofs.append(Roof(f"bound: {preset['name']}", _corners(bandwidth, None, marks), is_bound=True))
    svg = log_plot(roofs, marks, "bytes that must move", units.decimal_size, units.byte_rate)
    return Chart("Operators with no matrix work", svg, "Dots are measured times. Point at one for its name.")
