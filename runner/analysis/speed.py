"""The findings about one model's speed. Each rule weighs its finding by the share of the step at stake."""

from collections.abc import Iterator

from runner import units
from runner.analysis.attention import has_dense_mask
from runner.analysis.facts import (
    attention_share,
    executed_ratio,
    flops_by_module,
    graph_breaks,
    input_share,
    time_shares,
)
from runner.analysis.jobs import job_findings
from runner.analysis.memory import has_no_room_to_grow
from runner.analysis.ranks import rank_findings
from runner.results.files import RunFiles
from runner.results.mappings import lookup
from runner.results.result import CaseResult, Finding, Result
from runner.units import clipped, plural

LEAST_SHARE = 0.03


def speed_findings(case: CaseResult, result: Result, files: RunFiles) -> Iterator[Finding]:
    shares = {kind: share for kind, share in time_shares(case).items() if share >= LEAST_SHARE}
    yield from _of_matrix_kernels(case, shares, result, files)
    yield from _of_the_rest(case, shares, result)
    yield from rank_findings(case)
    yield from job_findings(case, LEAST_SHARE)
    yield from _of_compiling(case)
    yield from _of_the_count(case, result)
    yield from _of_the_bound(case, result)


def _seconds(case: CaseResult, share: float) -> float | None:
    return case.rated_seconds * share if case.rated_seconds and share > 0 else None


def _of_matrix_kernels(
    case: CaseResult, shares: dict[str, float], result: Result, files: RunFiles
) -> Iterator[Finding]:
    at_ceiling, of_flops = case.of_ceiling or 0, attention_share(case)
    if share := shares.get("attention"):
        takes, waste = f"Attention takes {share:.0%} of the step", share - at_ceiling * of_flops
        if has_dense_mask(case, result, files):
            fix = ["compile.strategy=regional"] if case.compile and case.compile.strategy != "regional" else None
            advice = "Its kernel cannot skip what the mask hides. Pass no mask where it is only causal"
            advice += f", or try {fix[0]}." if fix else "."
            message = f"{takes} and runs with a dense mask"
            yield Finding("dense_mask", message, advice, share + 0.1, _seconds(case, waste), fix=fix)
        elif of_flops:
            message = f"{takes} for {of_flops:.0%} of its FLOPs"
            choice = "back end of attention" if case.steps else "workload.attention"
            advice = f"Try another {choice}, or swap in a fused kernel."
            yield Finding("slow_attention", message, advice, waste, _seconds(case, waste))
    if (share := shares.get("matmul")) and 0 < (
        reached := at_ceiling * (executed_ratio(case) - of_flops) / share
    ) < 0.9:
        message, waste = f"Matmuls reach {reached:.0%} of the measured ceiling", share * (1 - reached)
        advice = f"They take {share:.0%} of the step. Larger or merged matmuls, or max-autotune, may do better."
        yield Finding("slow_matmul", message, advice, waste, _seconds(case, waste))


def _of_the_rest(case: CaseResult, shares: dict[str, float], result: Result) -> Iterator[Finding]:
    if case.profile and (share := shares.get("other")):
        advice = (
            "Fused custom ops may shorten them." if case.compile and case.compile.compiled else "Compiling fuses them."
        )
        if longest := next((kernel for kernel in case.profile.kernels if kernel.kind == "other"), None):
            advice = f"The longest is {clipped(longest.name, 44)}, {units.seconds(longest.seconds)}. {advice}"
        message, where = f"Kernels with no matrix work take {share:.0%} of the step", longest.name if longest else None
        yield Finding("memory_bound_kernels", message, advice, share, _seconds(case, share), where)
    if share := shares.get("format_conversion"):
        advice = "Kernels copy tensors into the layout that the matrix units need, and back. " + (
            "Try torch_npu.npu.config.allow_internal_format = True, which keeps them in it."
            if result.device.kind == "npu"
            else "Try torch.channels_last for the model and its inputs."
        )
        message = f"Format conversions take {share:.0%} of the step"
        yield Finding("format_conversion", message, advice, share, _seconds(case, share))
    may_grow = not has_no_room_to_grow(case, result)
    if (share := shares.get("idle", 0) - input_share(case)) >= LEAST_SHARE:
        what = "Python between operators takes" if result.device.kind == "cpu" else "The device waits for the host for"
        advice = "Raise the batch size, or compile or capture more." if may_grow else "Compile or capture more."
        yield Finding("host_bound", f"{what} {share:.0%} of the step", advice, share, _seconds(case, share))
    if share := shares.get("communication"):
        message = f"Communication takes {share:.0%} of the step"
        advice = "No compute hides it. " + ("Give each rank a larger batch." if may_grow else "Use a faster link.")
        yield Finding("communication", message, advice, share, _seconds(case, share))


def _of_compiling(case: CaseResult) -> Iterator[Finding]:
    if not (compiled := case.compile):
        return
    if breaks := graph_breaks(case):
        where, count = breaks.most_common(1)[0]
        reason = next((entry.reason for entry in compiled.breaks if entry.where == where), None)
        elsewhere = f", and {breaks.total() - count:,} elsewhere" if len(breaks) > 1 else ""
        message = f"{plural(count, 'graph break')} at {where.rpartition('/')[2]}{elsewhere}"
        advice = clipped(reason or "", 200) or "Each one ends a fused region and returns to Python."
        yield Finding("graph_break", message, advice, min(0.9, 0.3 + 0.05 * breaks.total()), where=where)
    if compiled.recompiles:
        advice = "The timeline names the guard that failed each time."
        yield Finding("recompile", plural(compiled.recompiles, "recompile"), advice, 0.15)
    if compiled.first_step_seconds and compiled.cache_misses:
        message = f"The first step took {units.seconds(compiled.first_step_seconds)}, on a cache miss"
        advice = "With compile.cache=shared, the next run loads what this one compiled."
        fix = None if compiled.cache == "shared" else ["compile.cache=shared"]
        yield Finding("cache_miss", message, advice, 0.025, fix=fix)


def _of_the_count(case: CaseResult, result: Result) -> Iterator[Finding]:
    if not (count := case.flops) or not count.model:
        return
    extra = 1 - 1 / max(1, executed_ratio(case))
    in_matmuls = time_shares(case).get("matmul")
    if (count.by_phase or {}).get("recompute") and extra >= LEAST_SHARE:
        advice = "If the activations fit in memory, "
        advice += "turn checkpointing off." if case.steps else "set workload.checkpointing=false."
        fix = ["workload.checkpointing=false"] if lookup(result.config, "workload.checkpointing") else None
        message = f"{extra:.0%} of the FLOPs are recomputed"
        yield Finding("recompute", message, advice, extra, _seconds(case, extra), fix=fix)
    peaks = result.presets.detected.peak if result.presets.detected else {}
    gain = peaks["bf16"].value / peaks["fp32"].value if {"bf16", "fp32"} <= peaks.keys() else 1
    if (share := count.by_dtype.get("fp32", 0) / count.model) > 0.5 and gain > 2:
        message = f"{share:.0%} of the FLOPs are in fp32"
        advice = f"This chip's bf16 peak is {gain:.0f} times its fp32 peak. "
        advice += "Try torch.autocast with bfloat16." if case.steps else "Try dtype=bf16 or dtype=amp_bf16."
        fix = ["dtype=amp_bf16"] if result.dtype and result.dtype.math == "fp32" else None
        yield Finding("wide_dtype", message, advice, in_matmuls or 0.5, _seconds(case, in_matmuls or 0), fix=fix)
    for name, flops in flops_by_module(case)[:1]:
        message = f"{name} holds {flops / count.model:.0%} of the FLOPs"
        yield Finding("largest_module", message, "It has the most matrix work to speed up.", 0.01, where=name)


def _of_the_bound(case: CaseResult, result: Result) -> Iterator[Finding]:
    if not (bound := case.bound):
        return
    if case.does_not_fit:
        if (bound.state_bytes or 0) > (bound.memory_bytes or 0):
            advice = "Its weights, gradients and optimizer state alone exceed the memory. Shard it with "
            advice += "distributed.strategy=fsdp2 over more chips, or shrink it."
        else:
            advice = "Its state, KV cache, inputs and outputs exceed the memory. Use a smaller batch or sequence."
        yield Finding("does_not_fit", f"Bound: {case.name} does not fit on one {bound.soc}", advice, 0.95)
    if bound.limit == "memory":
        message = f"Bound: on {bound.soc}, memory traffic holds the MFU to at most {bound.max_mfu:.1%}"
        advice = "Narrower dtypes for the weights and the KV cache mean fewer bytes to read."
        if not has_no_room_to_grow(case, result):
            advice = "A larger batch, if it has room, does more work for each byte read."
        yield Finding("bandwidth_bound", message, advice, 0.5 * (1 - bound.max_mfu))
