"""The findings about one model's speed. Each rule weighs its finding by the share of the step at stake."""

from collections.abc import Iterator
from dataclasses import replace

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
from runner.analysis.predictions import prediction_findings
from runner.analysis.ranks import rank_findings
from runner.analysis.remedies import Remedies, Remedy
from runner.analysis.rooflines import is_memory_bound
from runner.results.files import RunFiles
from runner.results.records import Count, ModuleTime, Profile, Suspect
from runner.results.result import CaseResult, Finding, Result
from runner.units import clipped, plural

LEAST_SHARE = 0.03
FUSED_ATTENTION_RATE = 0.5
"""What a fused attention is taken to reach, of the rate of the step's matmuls."""
FUSED_OPTIMIZER_SAVES = 13 / 20
"""torch's unfused AdamW reads or writes 20 tensors of a weight's size, and its fused one 7."""
FUSING_SAVES, OUR_KERNELS_SAVE = 0.75, 0.5
"""Of the time of eager kernels with no matrix work, and of that of generated ones."""
GOOD_BANDWIDTH = 0.7
LARGE_OPTIMIZER = 0.15
GOOD_MATMULS = {"measured ceiling": 0.9, "peak": 0.6}


def speed_findings(case: CaseResult, result: Result, files: RunFiles) -> Iterator[Finding]:
    step = _Step(case, result)
    of_the_step = (*step.of_attention(files), *step.of_matmuls(), *step.of_other_kernels(), *step.of_idling())
    yield from filter(None, of_the_step)
    yield from rank_findings(case)
    yield from job_findings(case, step.remedies, LEAST_SHARE)
    yield from filter(None, [step.of_graph_breaks()])
    yield from _of_compiling(case)
    for name, flops in flops_by_module(case)[: bool(case.model_flops)]:
        message = f"{name} holds {flops / (case.model_flops or flops):.0%} of the FLOPs"
        yield Finding("largest_module", message, "Speeding up its matmuls helps most.", 0.01, where=name)
    yield from prediction_findings(case) if case.prediction else _of_the_bound(case, step.remedies)


class _Step:
    """Times are shares of the step. A general cause leaves out what a specific one has claimed."""

    def __init__(self, case: CaseResult, result: Result) -> None:
        self.case, self.result, self.remedies = case, result, Remedies(case, result)
        self.profile, self.count, self.shares = case.profile or Profile(), case.flops or Count(), time_shares(case)
        self._whole = sum(self.profile.split.values()) or 1
        self.achieved, self.roof = (case.of_ceiling, "measured ceiling") if case.of_ceiling else (case.mfu or 0, "peak")

    def shown(self, cause: str) -> Suspect:
        found = self.profile.suspects.get(cause, Suspect())
        return replace(found, seconds=found.seconds / self._whole)

    def idle(self, activity: str) -> float:
        return self.profile.idle.get(activity, 0) / self._whole

    def at_matmul_rate(self, flops: float, without: Suspect | None = None) -> float | None:
        """The share that so much work would take at the rate of the step's own matmuls."""
        every, without = self.shown("slow_matmul"), without or Suspect()
        if every.flops > without.flops and every.seconds > without.seconds:
            return flops * (every.seconds - without.seconds) / (every.flops - without.flops)
        return self.achieved * flops * self.result.device.count / self.count.model if self.achieved else None

    def finding(
        self, cause: str, message: str, remedy: Remedy, stake: float, shown: Suspect | None = None
    ) -> Finding | None:
        if stake < LEAST_SHARE:
            return None
        advice, where, step = remedy.advice, (shown.where or shown.example) if shown else None, self.case.rated_seconds
        if shown and shown.example:
            advice = f"The longest is {clipped(shown.example, 90)}. {advice}"
        advice, line = (self._place_of(shown) + advice, shown.line) if shown else (advice, None)
        seconds = step * stake if step else None
        return Finding(cause, message, advice, min(stake, 0.99), seconds, where, remedy.fix, line)

    def _place_of(self, shown: Suspect) -> str:
        forward = self.profile.modules.get(shown.where or "", ModuleTime()).source or ""
        line = (shown.line or ("" if "torch/nn/" in forward else forward)).rpartition("/")[2]
        if shown.where and not shown.where.startswith("("):
            return f"The largest part is in {shown.where}{f' ({line})' if line else ''}. "
        return f"The largest part is at {line}. " if line else ""

    def of_attention(self, files: RunFiles) -> Iterator[Finding | None]:
        def beyond_fused(shown: Suspect) -> float:
            return shown.seconds - (self.at_matmul_rate(shown.flops) or 0) / FUSED_ATTENTION_RATE

        if (plain := self.shown("unfused_attention")).seconds:
            message = f"Attention takes {plain.seconds:.0%} of the step, as separate matmuls and a softmax"
            yield self.finding(
                "unfused_attention", message, self.remedies.unfused_attention(), beyond_fused(plain), plain
            )
        if (share := self.shares.get("attention", 0) - plain.seconds) < LEAST_SHARE:
            return
        fused, masked = self.shown("slow_attention"), self.shown("dense_mask")
        of_flops = attention_share(self.case) * (fused.flops / (fused.flops + plain.flops) if plain.flops else 1)
        takes, waste = f"Attention takes {share:.0%} of the step", share - self.achieved * of_flops
        if masked.seconds or (not self.profile.shapes and has_dense_mask(self.case, self.result, files)):
            if masked.flops:
                hidden = max(0, (self.count.full_square or 0) - self.count.model) / self.result.device.count
                waste = max(beyond_fused(masked), masked.seconds * hidden / (hidden + fused.flops + plain.flops))
            message = f"{takes} and runs with a dense mask"
            yield self.finding("dense_mask", message, self.remedies.dense_mask(), waste, masked)
        elif of_flops and self.achieved and not is_memory_bound(self.case):
            waste = beyond_fused(fused) if fused.flops else waste
            message = f"{takes} for {of_flops:.0%} of its FLOPs"
            yield self.finding("slow_attention", message, self.remedies.slow_attention(), waste, fused)

    def of_matmuls(self) -> Iterator[Finding | None]:
        share, case = self.shares.get("matmul", 0), self.case
        unaligned, wide = self._unaligned(), self._wide_dtype()
        yield from (unaligned, wide, self._recompute())
        if is_memory_bound(case):
            yield self._bandwidth()
        elif share and self.achieved:
            reached = self.achieved * (executed_ratio(case) - attention_share(case)) / share
            if 0 < reached < GOOD_MATMULS[self.roof]:
                stake = share * (1 - reached / GOOD_MATMULS[self.roof]) - sum(
                    each.weight for each in (unaligned, wide) if each
                )
                message = f"Matmuls reach {reached:.0%} of the {self.roof}"
                yield self.finding("slow_matmul", message, self.remedies.slow_matmul(), stake, self._worst_matmul())

    def _worst_matmul(self) -> Suspect:
        rated = [each for each in self.profile.shapes if each.kind == "matmul" and each.lost_seconds]
        if not (worst := max(rated, key=lambda each: each.lost_seconds or 0, default=None)):
            return self.shown("slow_matmul")
        return Suspect(where=worst.where, example=f"{worst.operator} {worst.shapes}", line=worst.line)

    def _unaligned(self) -> Finding | None:
        shown = self.shown("unaligned_matmul")
        if not shown.flops or is_memory_bound(self.case) or not (least := self.at_matmul_rate(shown.flops, shown)):
            return None
        message = f"Matmuls of unaligned sizes take {shown.seconds:.0%} of the step"
        remedy = self.remedies.unaligned_matmul(shown.example or "")
        return self.finding("unaligned_matmul", message, remedy, shown.seconds - least, shown)

    def _wide_dtype(self) -> Finding | None:
        peaks, shown = (
            self.result.presets.detected.peak if self.result.presets.detected else {},
            self.shown("wide_dtype"),
        )
        gain = peaks["bf16"].value / peaks["fp32"].value if {"bf16", "fp32"} <= peaks.keys() else 1
        of_flops = self.count.by_dtype.get("fp32", 0) / (self.count.model or 1)
        if gain <= 2 or not (shown.seconds or of_flops > 0.5):
            return None
        share = shown.seconds or self.shares.get("matmul", 0)
        message = (
            f"Matmuls in fp32 take {share:.0%} of the step" if share else f"{of_flops:.0%} of the FLOPs are in fp32"
        )
        # Half the bytes are all that a step gains whose limit is memory.
        stake = (share or 0.5) * (0.5 if is_memory_bound(self.case) else 1 - 1 / gain)
        found = self.finding("wide_dtype", message, self.remedies.wide_dtype(gain), stake, shown)
        return found if share or not found else replace(found, seconds=None)

    def _recompute(self) -> Finding | None:
        shown, extra = self.shown("recompute"), 1 - 1 / max(1, executed_ratio(self.case))
        # A fused attention's backward pass works out its scores again. That is in the count, and cannot be turned off.
        attention = (each for name, each in self.count.by_operator.items() if "attention" in name)
        unavoidable = sum(max(0, each.hardware - each.flops) for each in attention) * self.result.device.count
        if (self.count.by_phase or {}).get("recompute", 0) <= unavoidable:
            return None
        if shown.flops:
            message = f"Recomputation takes {shown.seconds:.0%} of the step"
            return self.finding(
                "recompute", message, self.remedies.recompute(), shown.seconds + self.idle("launching_recompute"), shown
            )
        busy = 1 - self.shares.get("idle", 0) - self.shares.get("communication", 0)
        message = f"{extra:.0%} of the FLOPs are recomputed"
        return self.finding("recompute", message, self.remedies.recompute(), extra * busy)

    def _bandwidth(self) -> Finding | None:
        case, in_kernels = self.case, self.shares.get("matmul", 0) + self.shares.get("attention", 0)
        message = f"The step is memory-bound, and moves {units.byte_rate(case.bytes_per_second or 0)}"
        if case.bandwidth_use:
            message += f", {case.bandwidth_use:.0%} of the chip's bandwidth"
        stake = max(in_kernels, case.bandwidth_use or 0) - min(self.achieved, in_kernels)
        found = self.finding("bandwidth_bound", message, self.remedies.bandwidth_bound(), stake)
        # It ranks by what a larger batch would share out. This very step cannot save the time that its bytes need.
        beyond = max(0, in_kernels - max(self.achieved, case.bandwidth_use or 0))
        return found and replace(found, seconds=found.seconds and found.seconds * beyond / stake)

    def _memory_bound_kernels(self) -> Finding | None:
        every, eager, generated = map(self.shown, ("memory_bound_kernels", "eager_kernels", "generated_kernels"))
        if not self.profile.suspects:
            longest = next((kernel.name for kernel in self.profile.kernels if kernel.kind == "other"), None)
            every = Suspect(self.shares.get("other", 0), example=longest)
        unfused = FUSING_SAVES * (eager.seconds - self.shown("graph_break").seconds)
        bandwidth = self.result.presets.detected and self.result.presets.detected.bandwidth
        least = generated.bytes / (GOOD_BANDWIDTH * bandwidth.value * self._whole) if bandwidth else generated.seconds
        stake, shown = (
            unfused + max(0, generated.seconds - least),
            eager if unfused >= generated.seconds - least else generated,
        )
        remedy = self.remedies.memory_bound_kernels(are_eager=shown is eager and bool(eager.seconds))
        if not self.profile.suspects:
            stake, shown = every.seconds, every
        elif remedy.fix:
            stake = max(stake, unfused + OUR_KERNELS_SAVE * (every.seconds - eager.seconds))
        message = f"Elementwise and other non-matmul kernels take {every.seconds:.0%} of the step"
        return self.finding("memory_bound_kernels", message, remedy, stake, shown if shown.seconds else every)

    def of_other_kernels(self) -> Iterator[Finding | None]:
        remedies, shown = self.remedies, self.shown("host_copies")
        yield self._memory_bound_kernels()
        message = f"Copies between host and device take {shown.seconds:.0%} of the step"
        yield self.finding("host_copies", message, remedies.host_copies(), shown.seconds, shown)
        share, shown = self.shares.get("format_conversion", 0), self.shown("format_conversion")
        message = f"Format conversions take {share:.0%} of the step"
        yield self.finding("format_conversion", message, remedies.format_conversion(), share, shown)
        shown = self.shown("cpu_fallback")
        message = f"Kernels on the AI CPU take {shown.seconds:.0%} of the step"
        yield self.finding("cpu_fallback", message, remedies.cpu_fallback(), shown.seconds, shown)
        if unfused := self.shown("optimizer").seconds:
            message = f"An unfused optimizer takes {unfused + self.idle('launching_optimizer'):.0%} of the step"
            stake = FUSED_OPTIMIZER_SAVES * unfused + self.idle("launching_optimizer")
            yield self.finding("optimizer", message, remedies.optimizer(), stake, Suspect(where="(optimizer)"))
        elif (share := self.profile.phases.get("optimizer", 0) / self._whole) >= LARGE_OPTIMIZER:
            # Twice the tokens would halve it.
            yield self.finding(
                "small_step", f"The optimizer takes {share:.0%} of the step", remedies.small_step(), share / 2
            )
        share = self.shares.get("communication", 0)
        message = f"Communication takes {share:.0%} of the step"
        yield self.finding("communication", message, remedies.communication(), share)

    def of_idling(self) -> Iterator[Finding | None]:
        remedies, waiting, on_cpu = self.remedies, input_share(self.case), self.result.device.kind == "cpu"
        message = f"The step waits for input for {waiting:.0%} of its time"
        yield self.finding("input_wait", message, remedies.input_wait(), waiting, Suspect(where="(data loader)"))
        compiling, syncing, shown = self.idle("recompile"), self.idle("synchronisation"), self.shown("synchronisation")
        yield self.finding("recompile", f"Compiling takes {compiling:.0%} of the step", remedies.recompile(), compiling)
        message = f"The host waits for the device {plural(max(1, round(shown.calls)), 'time')} a step"
        yield self.finding("synchronisation", message, remedies.synchronisation(), syncing, shown)
        share = self.shares.get("idle", 0) - waiting - compiling - syncing - self.idle("graph_break")
        share -= self.idle("launching_optimizer") if "optimizer" in self.profile.suspects else 0
        what = "Python between operators takes" if on_cpu else "The device waits for the host for"
        yield self.finding("host_bound", f"{what} {share:.0%} of the step", remedies.host_bound(), share)

    def of_graph_breaks(self) -> Finding | None:
        """With no profile of Inductor's code, they rank by their number."""
        shown, compiled = self.shown("graph_break"), self.case.compile
        stake, step = FUSING_SAVES * shown.seconds + self.idle("graph_break"), self.case.rated_seconds
        if not (compiled and (breaks := graph_breaks(self.case))):
            message = f"The step has {plural(round(shown.calls), 'graph break')}"
            return self.finding("graph_break", message, self.remedies.graph_break(), stake, shown)
        where, count = breaks.most_common(1)[0]
        reason = next((entry.reason for entry in compiled.breaks if entry.where == where), None)
        elsewhere = f", and {breaks.total() - count:,} elsewhere" if len(breaks) > 1 else ""
        message = f"{plural(count, 'graph break')} at {where.rpartition('/')[2]}{elsewhere}"
        advice = clipped(reason or "", 200) or "Each one ends a fused region and returns to Python."
        if shown.calls and step:
            return Finding("graph_break", message, advice, max(stake, LEAST_SHARE), step * stake, where, line=where)
        return Finding("graph_break", message, advice, min(0.9, 0.3 + 0.05 * breaks.total()), where=where)


def _of_compiling(case: CaseResult) -> Iterator[Finding]:
    if not (compiled := case.compile):
        return
    if compiled.recompiles:
        advice = "The report's compile timeline shows the reason for each."
        yield Finding("recompile", plural(compiled.recompiles, "recompile"), advice, 0.15)
    if compiled.first_step_seconds and compiled.cache_misses:
        message = f"The first step took {units.seconds(compiled.first_step_seconds)}, on a cache miss"
        fix = None if compiled.cache == "shared" else ["compile.cache=shared"]
        advice = f"With {fix[0]}, later runs load what the first compiled." if fix else "The next run loads the code."
        yield Finding("cache_miss", message, advice, 0.025, fix=fix)


def _of_the_bound(case: CaseResult, remedies: Remedies) -> Iterator[Finding]:
    if not (bound := case.bound):
        return
    if case.does_not_fit:
        advice = remedies.does_not_fit((bound.state_bytes or 0) > (bound.memory_bytes or 0)).advice
        yield Finding("does_not_fit", f"Bound: {case.name} does not fit on one {bound.soc}", advice, 0.95)
    if bound.limit == "memory" and not is_memory_bound(case):
        message = f"Bound: on {bound.soc}, memory traffic holds the MFU to at most {bound.max_mfu:.1%}"
        yield Finding("bandwidth_bound", message, remedies.bandwidth_bound().advice, 0.5 * (1 - bound.max_mfu))
