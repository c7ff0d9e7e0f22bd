"""The MFU and the losses of a predicted step, and how far a prediction was from the measurement."""

from collections.abc import Iterator

from runner import units
from runner.analysis.losses import losses_of
from runner.analysis.peaks import at_peak
from runner.results.presets import Preset
from runner.results.records import Count, Prediction, Profile, Timing
from runner.results.result import CaseResult, Finding, Result

BUBBLE = "pipeline_bubble"
LEAST_SHARE = 0.15
TO_PLAN = "`python -m runner plan` with the same settings and predict.chips=N searches the layouts."
TO_COMPILE = "Compiling fuses them. Predict that with predict.compiled=true, and our kernels with predict.fused=true."
# By the part of the split: the cause, what takes the time, and the advice.
CAUSES = {
    "communication": ("communication", "waiting for collectives", f"Give each chip more tokens. {TO_PLAN}"),
    BUBBLE: (BUBBLE, "the pipeline's bubble", "Raise workload.accumulation or predict.virtual_stages."),
    "idle": ("host_bound", "waiting for the host", "Use a larger batch, or replay the step as a device graph."),
    "other": ("memory_bound_kernels", "non-matmul kernels", TO_COMPILE),
}


def rate_prediction(
    prediction: Prediction, count: Count, batches: float, preset: Preset, ceiling: float | None
) -> None:
    """The step does `batches` times the work of `count`. `ceiling` is the chip's FLOP/s in a large matmul."""
    prediction.flops, seconds = round(count.model * batches), prediction.seconds
    if not (seconds and (ideal := at_peak(count.by_dtype, preset))):
        return
    rate = prediction.flops / seconds / prediction.chips
    prediction.mfu = min(1.0, rate / ideal.peak)
    split = dict(prediction.split)
    split["idle"] = split.get("idle", 0) + (bubble := split.pop(BUBBLE, 0))
    as_if_measured = CaseResult(name="", status="ok", role="measured", flops=count, mfu=prediction.mfu)
    as_if_measured.seconds, as_if_measured.profile = Timing(seconds), Profile(split=split)
    as_if_measured.of_ceiling = min(1.0, rate / ceiling) if ceiling else None
    if prediction.chips == 1 and count.unavoidable_bytes and preset.bandwidth:
        as_if_measured.bandwidth_use = min(1.0, count.unavoidable_bytes * batches / seconds / preset.bandwidth.value)
    prediction.losses = losses = losses_of(as_if_measured)
    if losses and bubble:
        losses[BUBBLE] = min(bubble, losses["idle"])
        losses["idle"] -= losses[BUBBLE]


def judge_prediction(case: CaseResult, result: Result) -> None:
    """Only where the very job that was predicted was also measured."""
    prediction = case.prediction
    if not (prediction and prediction.is_of_this_run and case.role == "measured" and result.soc.present):
        return
    if prediction.seconds and case.step_seconds and not case.is_one_rank:
        prediction.error = prediction.seconds / case.step_seconds - 1
    if prediction.peak_memory and case.peak_memory:
        prediction.memory_error = prediction.peak_memory / case.peak_memory - 1


def prediction_findings(case: CaseResult) -> Iterator[Finding]:
    """A measurement of the same job says all this better."""
    prediction = case.prediction
    if not prediction or prediction.is_of_this_run:
        return
    where = prediction.label
    if prediction.fits is False:
        needs = f"A chip needs {units.size(prediction.needed_memory or 0)}."
        message = f"Predicted: {case.name} does not fit on {where}"
        if batch := prediction.largest_batch:
            yield Finding("does_not_fit", message, f"{needs} workload.batch={batch} would fit.", 0.95)
        else:
            yield Finding("does_not_fit", message, f"{needs} Use more chips, or checkpointing. {TO_PLAN}", 0.95)
    for kind, (cause, what, advice) in CAUSES.items():
        share = prediction.split.get(kind, 0) / (prediction.seconds or 1)
        if share >= LEAST_SHARE and not (case.step_seconds or (kind == "other" and prediction.compiled)):
            yield Finding(cause, f"Predicted: on {where}, {share:.0%} of the step goes to {what}", advice, share)
