"""From the chip's peak down to what a step achieved, one loss at a time."""

from dataclasses import dataclass

from runner import units
from runner.analysis.facts import attention_flops, time_shares
from runner.report.blocks import Chart
from runner.report.charts import Mark, rows
from runner.results.fields import Json, field


@dataclass
class Waterfall:
    top: float
    """FLOP/s: the peak where the chip has one, else the measured ceiling."""
    from_peak: bool
    losses: dict[str, float]
    """Shares of the top. With `achieved` they sum to 1."""
    achieved: float


def waterfall(case: Json) -> Waterfall | None:
    """A share of the step's time is that share of the top rate, so the losses add up."""
    achieved, rate = case.get("mfu") or case.get("of_ceiling"), case.get("flops_per_second")
    model = field(case, "flops", "model")
    if not achieved or not rate or not model or achieved > 1:
        return None
    shares = time_shares(case)
    executed = max(1, (field(case, "flops", "hardware") or model) / model)
    in_attention = attention_flops(case) / model
    at_ceiling = case.get("of_ceiling") or achieved
    # Matmuls with rests between them can beat the ceiling, which is measured flat out. Their own rate then stands in.
    if case.get("mfu") and shares.get("matmul") and executed > in_attention:
        at_ceiling = max(achieved, min(at_ceiling, shares["matmul"] / (executed - in_attention)))
    claims = {
        "peak not sustained": executed * (at_ceiling - achieved),
        "idle": shares.get("idle", 0),
        "communication": shares.get("communication", 0),
        "other kernels": shares.get("other", 0),
        "recomputation": (executed - 1) * achieved,
        "attention below ceiling": shares.get("attention", 0) - at_ceiling * in_attention,
    }
    losses, left = {}, 1 - achieved
    # The profile is of one step and the ceiling of one shape, so together they may claim more than was lost.
    for name in sorted(claims, key=lambda name: "peak" in name or "ceiling" in name):
        losses[name] = min(max(claims[name], 0), left)
        left -= losses[name]
    ordered = {name: losses[name] for name in claims} | {"matmul below ceiling" if shares else "not profiled": left}
    return Waterfall(rate / achieved, bool(case.get("mfu")), ordered, achieved)


def waterfall_chart(case: Json) -> Chart | None:
    if not (fall := waterfall(case)):
        return None

    def bar(name: str, start: float, end: float, style: str, label: str) -> tuple[str, list[Mark]]:
        return name, [Mark(start, f"{name}: {units.flop_rate((end - start) * fall.top)}", style, end, label=label)]

    name, style = ("peak", "bound") if fall.from_peak else ("measured ceiling", "muted")
    lanes, level = [bar(name, 0, 1, style, units.flop_rate(fall.top))], 1.0
    for loss, share in fall.losses.items():
        if share >= 0.0005:
            lanes.append(bar(loss, level - share, level, "loss", f"-{units.percent(share)}"))
        level -= share
    label = f"{units.percent(fall.achieved)}, {units.flop_rate(fall.achieved * fall.top)}"
    lanes.append(bar("achieved", 0, fall.achieved, "stand_in" if case["role"] == "stand_in" else "measured", label))
    note = "The ceiling is a large matmul measured on this device. "
    note += "Dashed: the published peak, a bound." if fall.from_peak else "This chip has no sourced peak."
    return Chart(f"From {name} to achieved", rows(lanes, lambda share: f"{share * 100:g}%"), note)
