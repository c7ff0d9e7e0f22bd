"""A predicted step. It is drawn in the style of a bound, and never as a measurement is."""

from collections import Counter
from collections.abc import Iterator

from runner import units
from runner.layout import SIZES
from runner.report.blocks import Block, Cell, Figure, Figures, number, text
from runner.report.module_charts import shares_chart
from runner.results.records import Prediction
from runner.results.result import CaseResult

ABOUT = "~"
LEAST_SHARE_NAMED = 0.005


def prediction_figures(case: CaseResult, prediction: Prediction, work: str) -> Figures:
    sizes = {name: getattr(prediction.layout, name, 1) for name in ("pipeline", *SIZES)}
    how = [work, "compiled" if prediction.compiled else "eager", "fused" * prediction.fused]
    how += [f"{name} {size}" for name, size in sizes.items() if size > 1]
    note = f"{', '.join(filter(None, how))}. {prediction.basis or ''}"
    title = f"PREDICTED on {prediction.label}, not measured: {case.name}"
    counted = [Figure("model FLOPs", units.flops(prediction.flops), "a step")] if prediction.flops else []
    figures = [*_of_time(prediction), *_of_memory(prediction), *counted * (not case.seconds), *_of_the_bound(case)]
    return Figures(title, figures, "bound", note)


def _about(label: str, value: float | None, unit: units.Unit, note: str = "") -> Iterator[Figure]:
    if value is not None:
        yield Figure(label, ABOUT + unit(value), note)


def _error(label: str, error: float | None) -> Iterator[Figure]:
    if error is not None:
        yield Figure(label, units.signed(units.percent)(error), "against the measurement")


def _of_time(prediction: Prediction) -> Iterator[Figure]:
    seconds, low, high = prediction.seconds, prediction.low, prediction.high
    span = f"90% interval: {units.seconds(low)} to {units.seconds(high)}" if low and high else ""
    yield from _about("step time", seconds, units.seconds, span)
    yield from _error("error of the time", prediction.error)
    if not seconds or prediction.error is not None:
        return
    yield from _about("time to first token", prediction.first_token_seconds, units.seconds)
    yield from _about("tokens/s", prediction.tokens_per_second, units.count)
    lost = [f"{_words(name)} {part / seconds:.0%}" for name, part in _largest(prediction.losses or {}, seconds)[:3]]
    yield from _about("MFU", prediction.mfu, units.percent, f"lost to {', '.join(lost)}" if lost else "")


def _of_memory(prediction: Prediction) -> Iterator[Figure]:
    peak, room, parts = prediction.peak_memory, prediction.chip_memory, prediction.memory and prediction.memory.parts
    held = [f"{name} {size / peak:.0%}" for name, size in _largest(parts, peak)[:3]] if parts and peak else []
    yield from _about("peak memory" + " of one chip" * (prediction.chips > 1), peak, units.size, ", ".join(held))
    yield from _error("error of the memory", prediction.memory_error)
    if room and prediction.needed_memory and prediction.memory_error is None:
        needs = (
            f"needs {units.size(prediction.needed_memory)} of {units.size(room)}, with allocator and runtime overhead"
        )
        yield Figure("fits", "yes" if prediction.fits else "NO", needs)
    if prediction.largest_batch is not None:
        yield Figure(
            "largest batch", ABOUT + units.count(prediction.largest_batch) if prediction.largest_batch else "none"
        )


def _of_the_bound(case: CaseResult) -> Iterator[Figure]:
    if case.bound and case.prediction and case.prediction.chips == max(1, len(case.ranks)):
        yield Figure("BOUND on the step", f"≥ {units.seconds(case.bound.min_seconds)}", "no run can be faster")


def _words(name: str) -> str:
    return name.replace("_", " ")


def _largest(amounts: dict[str, float] | dict[str, int], whole: float) -> list[tuple[str, float]]:
    return [(name, part) for name, part in Counter(amounts).most_common() if part >= LEAST_SHARE_NAMED * whole]


def prediction_charts(prediction: Prediction | None) -> Iterator[Block]:
    if not prediction:
        return
    where = f"PREDICTED on {prediction.label}"
    if (seconds := prediction.seconds) and (shares := prediction.losses or prediction.split):
        useful = {"useful work": prediction.mfu * seconds} if prediction.mfu and prediction.losses else {}
        if parts := [(_words(name), part) for name, part in _largest(useful | shares, seconds)]:
            yield shares_chart(f"{where}: the step", parts, seconds, units.seconds, "bound", "It was not measured.")
    peak, picture = prediction.peak_memory, prediction.memory
    if peak and picture and (held := _largest(picture.parts, peak)):
        note = f"One chip's peak of {units.size(peak)}, in the {picture.phase} phase. It was not measured."
        yield shares_chart(f"{where}: memory", held, peak, units.size, "bound", note)


def prediction_columns(prediction: Prediction) -> dict[str, Cell]:
    return {
        "predicted on": text(prediction.label, "bound"),
        "step time": number(prediction.seconds, units.seconds, "bound", ABOUT),
        "tokens/s": number(prediction.tokens_per_second, units.count, "bound", ABOUT),
        "MFU": number(prediction.mfu, units.percent, "bound", ABOUT),
        "peak memory": number(prediction.peak_memory, units.size, "bound", ABOUT),
        "memory": text("does not fit" if prediction.fits is False else None, "bound"),
        "error": number(prediction.error, units.signed(units.percent)),
    }


def prediction_cell(prediction: Prediction | None) -> Cell:
    """For a table that has one column for it."""
    if not (prediction and prediction.seconds):
        return text(None)
    figures = [f"{ABOUT}{units.seconds(prediction.seconds)} on {prediction.label}"]
    figures += [f"MFU {ABOUT}{units.percent(prediction.mfu)}"] if prediction.mfu else []
    return text(", ".join([*figures, *["does not fit"] * (prediction.fits is False)]), "bound")
