"""The one comparison behind every check: of a step, a custom op, a compiled piece and an operator."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from runner.accuracy.finite import why_not_finite
from runner.accuracy.norms import Norm, sketch_l2, sketch_max
from runner.accuracy.sketch import Sketch
from runner.results.records import Check

Sketches = Mapping[str, Sketch]
GRADIENT = "the gradient of "
"""The name of a gradient starts so. Any other result is an output."""

# The largest error finds a few wrong elements among many, but varies more from run to run than the total does.
SLACK_OF_NORM: dict[Norm, float] = {sketch_l2: 1.0, sketch_max: 4.0}
# Some gradients are zero in exact arithmetic, such as that of attention's key bias. Both sides then hold only noise.
SLACK_OF_NOISE = 10.0
# Where eager itself is off by this share of a tensor's size, a tensor of zeros would pass.
NOISY_FROM = 0.5


@dataclass(frozen=True)
class Rule:
    """In each norm, error <= its slack * (factor * eager's own error + rtol * size + atol)."""

    norms: Mapping[Norm, float]
    rtol: float
    atol: float = 0.0
    factor: float = 0.0


class _Difference(NamedTuple):
    tensor: str
    excess: float
    """The error over what is allowed. Above 1 is wrong."""
    problem: str
    error: float | None = None
    eager_error: float | None = None
    allowed: float | None = None


def compare(
    actual: Mapping[str, Any],
    truth: Mapping[str, Any],
    rule: Rule,
    eager_runs: Sequence[Mapping[str, Any]] = (),
    noisy: Sequence[str] = (),
) -> Check:
    """The results are tensors or sketches by name, as the rule's norms take them. Integers get no `rtol` or `atol`."""
    found = [
        difference
        for name, exact in truth.items()
        for difference in _differences(name, actual.get(name), exact, [run[name] for run in eager_runs], rule)
    ]
    if not found:
        return Check(reason="the step gives no tensor to compare")
    worst = max(found, key=lambda each: (each.excess > 1, each.tensor not in noisy, each.excess))
    return Check(
        passed=worst.excess <= 1,
        reason=None if worst.excess <= 1 else f"{worst.tensor} {worst.problem}",
        tensors=len(truth),
        noisy=list(noisy),
        worst=worst.tensor,
        error=worst.error,
        eager_error=worst.eager_error,
        tolerance=worst.allowed,
    )


def _differences(name: str, got: Any, truth: Any, eager: list[Any], rule: Rule) -> Iterator[_Difference]:
    if problem := _why_not_comparable(got, truth, eager):
        yield _Difference(name, math.inf, problem)
        return
    is_rounded = truth.is_rounded if isinstance(truth, Sketch) else truth.is_floating_point() or truth.is_complex()
    for norm, slack in rule.norms.items():
        error, size = norm(got, truth)
        if not math.isfinite(error):
            yield _Difference(name, math.inf, "differs in an integer, or in a value that is not finite")
            return
        own = max((norm(each, truth)[0] for each in eager), default=0.0)
        noise = SLACK_OF_NOISE if own > size else 1.0
        allowed = slack * (rule.factor * own * noise + (rule.rtol * size + rule.atol) * is_rounded)
        excess = error / allowed if allowed else math.inf if error else 0.0
        error, own, allowed = (value / (size or 1.0) for value in (error, own, allowed))
        beside = f"eager is off by {own:.3g} and " if eager else ""
        problem = f"is off by a relative error of {error:.3g}, where {beside}{allowed:.3g} is allowed"
        yield _Difference(name, excess, problem, error, own if eager else None, allowed)


def _why_not_comparable(got: Any, truth: Any, eager: list[Any]) -> str | None:
    if got is None:
        return "is missing"
    if got.shape != truth.shape:
        return f"has shape {list(got.shape)}, not {list(truth.shape)}"
    if not isinstance(got, Sketch):
        return None
    if count := got.special.invalid:
        return f"has {count:,} values that are not finite, where eager has none"
    masked = [sketch.special.masked for sketch in (*eager, truth)]
    is_alike = min(masked) <= got.special.masked <= max(masked)
    return None if is_alike else f"has -inf in {got.special.masked:,} places, and eager in {masked[0]:,}"


def compare_sketches(
    actual: Sketches, eager_runs: Sequence[Sketches], truth: Sketches, factor: float, rtol: float
) -> Check:
    """`truth` is from a higher precision. With none to be had, pass eager: only `rtol` is then allowed."""
    eager, omitted = eager_runs[0], [name for name in truth if name not in actual]
    truth = {name: sketch for name, sketch in truth.items() if name in actual}
    noisy = [name for name in truth if _eager_error([name], eager, truth) >= NOISY_FROM]
    if reason := _why_not_finite(eager, truth) or _why_only_noise(noisy, eager, truth):
        return Check(passed=False, conclusive=False, reason=reason)
    rule = Rule(SLACK_OF_NORM, rtol, factor=factor)
    return replace(compare(actual, truth, rule, eager_runs, noisy), not_compared=omitted)


def is_sound(truth: Sketches, eager: Sketches) -> bool:
    """Whether a run in a higher precision can serve as the truth.

    Masks can spoil it: fp64's lowest number gives NaN once cast to fp32, and fp16's is an ordinary number there.
    """
    pairs = [(eager[name].special, sketch.special) for name, sketch in truth.items() if name in eager]
    return not any(
        (wide.invalid and not own.invalid) or (own.lowest and own.masked != wide.masked) for own, wide in pairs
    )


def output_error(eager: Sketches, truth: Sketches) -> float:
    """Of all outputs together, over their size."""
    return _eager_error([name for name in truth if not name.startswith(GRADIENT)], eager, truth)


def _why_not_finite(eager: Sketches, truth: Sketches) -> str | None:
    for name, exact in truth.items():
        special, count = eager[name].special, math.prod(eager[name].shape)
        # A mask hides some of an output, and the same elements in any precision.
        may_mask = special.masked == exact.special.masked < count and not name.startswith(GRADIENT)
        if problem := why_not_finite(special, count, may_mask=may_mask):
            cause = "" if any(exact.special) else ", and finite in a higher precision: the dtype overflows"
            return f"{name} {problem}{cause}"
    return None


def _why_only_noise(noisy: list[str], eager: Sketches, truth: Sketches) -> str | None:
    """Sound models have some noisy gradients, such as those far below a batch norm in bf16."""
    outputs = [name for name in truth if not name.startswith(GRADIENT)]
    gradients = [name for name in truth if name.startswith(GRADIENT) and (name in noisy or truth[name].values.any())]
    for what, group, is_lost in (
        ("the outputs", outputs, output_error(eager, truth) >= NOISY_FROM),
        ("all gradients", gradients, bool(gradients) and set(gradients) <= set(noisy)),
    ):
        if is_lost:
            return f"{what} are off by {_eager_error(group, eager, truth):.3g} of their size against a higher precision"
    return None


def _eager_error(names: list[str], eager: Sketches, truth: Sketches) -> float:
    """Of these tensors together, over their size. An index is left out, since one rounding can change it freely."""
    measured = [sketch_l2(eager[name], truth[name]) for name in names if truth[name].is_rounded]
    error, size = (math.hypot(*(pair[index] for pair in measured)) for index in (0, 1))
    return error / size if size else math.inf if error else 0.0
