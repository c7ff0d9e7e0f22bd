"""The figure by which two cases can be judged. A step that does less is quicker, however slow its code has become."""

from runner import units
from runner.analysis.measures import FLOP_RATE, STEP_TIME, TOKEN_RATE, Measure
from runner.results.records import Size, is_operator
from runner.results.result import CaseResult

# What may differ between two runs of one model.
SHAPE_OF_A_STEP = ("batch", "seq", "new_tokens", "arguments")


def fair_measure(a: CaseResult, b: CaseResult, *, counted_alike: bool) -> Measure | None:
    """The step time for the same amount of work, else a rate. None where the amounts differ and no rate is known.

    Releases count some work differently. Unless `counted_alike`, other FLOPs alone are no sign of other work.
    """
    changed = _changes(a, b)
    if is_operator(a.work) and not changed:
        return STEP_TIME
    if TOKEN_RATE.of(a) and TOKEN_RATE.of(b) and _is_one_model(a, b, changed):
        return STEP_TIME if a.tokens == b.tokens else TOKEN_RATE
    counts_agree = counted_alike and set(a.uncounted) == set(b.uncounted)
    if FLOP_RATE.of(a) and FLOP_RATE.of(b) and (changed or counts_agree):
        return STEP_TIME if a.model_flops == b.model_flops else FLOP_RATE
    return None if changed & {"step", "batch", "seq", "tokens", "parameters", "input_bytes"} else STEP_TIME


def amount_of(case: CaseResult, measure: Measure | None) -> float:
    """The tokens or FLOPs done in the time of the median step; 1 where the measure is no rate."""
    rate = measure.of(case) if measure and measure is not STEP_TIME else None
    return rate * case.step_seconds if rate and case.step_seconds else 1.0


def in_words(ratio: float, measure: Measure) -> str:
    """`ratio` is of the times for equal work."""
    return f"{units.times(ratio)} the time" if measure is STEP_TIME else f"{units.times(1 / ratio)} the {measure.title}"


def _changes(a: CaseResult, b: CaseResult) -> set[str]:
    """What only one side recorded is no change."""
    old, new = _described(a), _described(b)
    changed = {key for key in old.keys() & new.keys() if None not in (old[key], new[key]) and old[key] != new[key]}
    return changed - {"dtype", "input_bytes"} if "dtype" in changed else changed


def _described(case: CaseResult) -> dict[str, object]:
    size = case.size or Size()
    sizes = {"parameters": size.parameters, "input_bytes": size.input_bytes, "tokens": case.tokens}
    return {"arguments": {}, **sizes, **case.work}


def _is_one_model(a: CaseResult, b: CaseResult, changed: set[str]) -> bool:
    """Two names with the same number of parameters are two ways to write one model."""
    names = {"model"} if all(_described(case)["parameters"] for case in (a, b)) else set()
    return changed <= {*SHAPE_OF_A_STEP, *names, "tokens", "input_bytes"}
