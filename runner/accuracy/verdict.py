"""Judges compiled results by their error against a higher-precision run, relative to eager's own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runner.accuracy.sketch import Sketch
from runner.pipeline import Facts

Results = Mapping[str, Sketch]
GRADIENT = "the gradient of "
"""The name of a gradient starts so. Any other result is an output."""

# Allowed on top of eager's error, which can be zero by luck: one rounding step, and for the wide formats the
# difference that another order of summation or a fast exponential makes.
ROUNDING = {"bf16": 2.0**-7, "fp16": 2.0**-10, "tf32": 2.0**-10, "fp32": 2e-5, "fp64": 1e-12}
# The largest error finds a few wrong elements among many, but varies more from run to run than the total does.
SLACK_OF_NORM = {2.0: 1.0, math.inf: 4.0}
# Some gradients are zero in exact arithmetic, such as that of attention's key bias. Both sides then hold only noise.
SLACK_OF_NOISE = 10.0
# Where eager itself is off by this share of a tensor's size, a tensor of zeros would pass.
NOISY_FROM = 0.5


@dataclass(frozen=True)
class Finding:
    tensor: str
    excess: float
    """The error over what is allowed. Above 1 is wrong."""
    problem: str
    error: float | None = None
    eager_error: float | None = None
    allowed: float | None = None


def judge(compiled: Results, eager_runs: Sequence[Results], truth: Results, factor: float, floor: float) -> Facts:
    """With no higher precision to be had, pass eager as `truth`: only `floor` is then allowed.

    `conclusive` is false where the check fails because eager's own results give nothing to compare with.
    """
    eager = eager_runs[0]
    names = [name for name in truth if name in compiled]
    noisy = [name for name in names if _eager_error([name], eager, truth) >= NOISY_FROM]
    if reason := _why_not_finite(names, eager, truth) or _why_only_noise(names, noisy, eager, truth):
        return {"passed": False, "conclusive": False, "reason": reason}
    findings = [
        finding
        for name in names
        for finding in _compare(name, compiled[name], [run[name] for run in eager_runs], truth[name], factor, floor)
    ]
    if not findings:
        return {"passed": None, "reason": "the step gives no tensor to compare"}
    worst = max(findings, key=lambda each: (each.excess > 1, each.tensor not in noisy, each.excess))
    return {
        "passed": worst.excess <= 1,
        "conclusive": True,
        "reason": None if worst.excess <= 1 else f"{worst.tensor} {worst.problem}",
        "tensors": len(names),
        "not_compared": [name for name in truth if name not in compiled],
        "noisy": noisy,
        "worst": worst.tensor,
        "error": worst.error,
        "eager_error": worst.eager_error,
        "tolerance": worst.allowed,
    }


def is_sound(truth: Results, eager: Results) -> bool:
    """Whether a run in a higher precision can serve as the truth.

    Masks can spoil it: fp64's lowest number gives NaN once cast to fp32, and fp16's is an ordinary number there.
    """
    pairs = [(eager[name].special, sketch.special) for name, sketch in truth.items() if name in eager]
    return not any(
        (wide.invalid and not own.invalid) or (own.lowest and own.masked != wide.masked) for own, wide in pairs
    )


def _why_not_finite(names: list[str], eager: Results, truth: Results) -> str | None:
    for name in names:
        special, elements = eager[name].special, math.prod(eager[name].shape)
        # A mask hides some of an output, and the same elements in any precision.
        is_mask = special.masked == truth[name].special.masked < elements and not name.startswith(GRADIENT)
        counts = {"NaN": special.nan, "+inf": special.plus_inf, "-inf": 0 if is_mask else special.minus_inf}
        if found := " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count):
            cause = "" if any(truth[name].special) else ", and none in a higher precision: the dtype overflows"
            return f"{name} is not finite, with {found} among {elements:,} values{cause}"
    return None


def _why_only_noise(names: list[str], noisy: list[str], eager: Results, truth: Results) -> str | None:
    """Sound models have some noisy gradients, such as those far below a batch norm in bf16."""
    outputs = [name for name in names if not name.startswith(GRADIENT)]
    gradients = [name for name in names if name.startswith(GRADIENT) and (name in noisy or truth[name].size(2))]
    for what, group, is_lost in (
        ("the outputs", outputs, _eager_error(outputs, eager, truth) >= NOISY_FROM),
        ("all gradients", gradients, bool(gradients) and set(gradients) <= set(noisy)),
    ):
        if is_lost:
            return f"{what} are off by {_eager_error(group, eager, truth):.3g} of their size against a higher precision"
    return None


def _eager_error(names: list[str], eager: Results, truth: Results) -> float:
    """Of these tensors together, over their size. An index is left out, since one rounding can change it freely."""
    pairs = [(eager[name], truth[name]) for name in names if truth[name].is_rounded]
    error = math.hypot(*(own.distance(exact, 2) for own, exact in pairs))
    size = math.hypot(*(exact.size(2) for _, exact in pairs))
    return error / size if size else math.inf if error else 0.0


def _compare(name: str, got: Sketch, eager: list[Sketch], truth: Sketch, factor: float, floor: float) -> list[Finding]:
    if got.shape != truth.shape:
        return [Finding(name, math.inf, f"has shape {list(got.shape)}, not {list(truth.shape)}")]
    if count := got.special.invalid:
        return [Finding(name, math.inf, f"has {count:,} values that are not finite, where eager has none")]
    masked = [sketch.special.masked for sketch in (truth, *eager)]
    if not min(masked) <= got.special.masked <= max(masked):
        return [Finding(name, math.inf, f"has -inf in {got.special.masked:,} places, and eager in {masked[1]:,}")]
    findings = []
    for order, slack in SLACK_OF_NORM.items():
        size, error = truth.size(order), got.distance(truth, order)
        own = max(sketch.distance(truth, order) for sketch in eager)
        allowed = slack * (factor * own * (SLACK_OF_NOISE if own > size else 1.0) + floor * size * truth.is_rounded)
        excess = error / allowed if allowed else math.inf if error else 0.0
        error, own, allowed = (value / (size or 1.0) for value in (error, own, allowed))
        problem = f"is off by {error:.3g} of its size, where eager is off by {own:.3g} and {allowed:.3g} is allowed"
        findings.append(Finding(name, excess, problem, error, own, allowed))
    return findings
