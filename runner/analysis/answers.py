"""From the records that stages filled to the answers, with whichever records there are."""

from runner.analysis.bound import roofline
from runner.analysis.frameworks import framework_mfus
from runner.analysis.latency import add_latencies
from runner.analysis.losses import losses_of
from runner.analysis.memory import with_memory_needed
from runner.analysis.peaks import at_clock, at_peak, unsourced
from runner.analysis.predictions import judge_prediction
from runner.analysis.ranks import straggler_of
from runner.analysis.rooflines import rate_shapes
from runner.errors import LIKELY_CAUSES
from runner.results.presets import Preset
from runner.results.records import Count
from runner.results.result import CaseResult, Error, Peak, Presets, Result


def derive(result: Result) -> None:
    """Fill in `peak` and each case's answers, in a result that has none yet."""
    _take_profiled_clock(result)
    detected, asked, chips = result.presets.detected, result.presets.asked, result.device.count
    for case in result.cases:
        case.notes = list(dict.fromkeys([*case.notes, *(case.flops.notes if case.flops else ())]))
        if case.layout and case.is_one_rank and case.seconds:
            case.notes.append(
                f"This is one rank of {case.layout.ranks}, run alone. Its times leave out communication, so the "
                "real job is slower. Its tokens and FLOPs are this rank's share."
            )
        if (weights := case.quantisation) and case.seconds and weights.format != weights.timed_as:
            case.notes.append(
                f"The FLOPs, bytes and sizes are of {weights.format}. The time is of {weights.timed_as}, the nearest "
                "format that we can run."
            )
        if case.flops and asked and case.role != "stand_in" and not case.flops.is_upper_bound:
            bound = roofline(case.flops, asked, chips, case.is_one_rank)
            case.bound = bound and with_memory_needed(bound, case, result)
            if missing := unsourced(case.flops.by_dtype, asked):
                case.notes.append(f"No bound: {asked.name} has no published peak for {', '.join(missing)}.")
        if (seconds := case.rated_seconds) and case.status == "ok" and case.role != "bound_only":
            case.speedup = (case.baseline_step_seconds or 0) / seconds or None
            case.straggler = straggler_of(case.ranks)
            if why := _why_no_rates(case):
                case.notes.append(why)
            elif why := _why_above_peak(case, seconds, detected, chips):
                if case.flops and case.flops.is_upper_bound:
                    case.notes.append("No MFU: the FLOPs are an upper bound, and more than the chip can do in a step.")
                else:
                    _fail(result, case, why)
            else:
                _rates(case, seconds, chips)
                if case.flops and detected:
                    _bandwidth_use(case, detected)
                    _utilisation(case, case.flops, seconds * chips, detected)
                    _withdraw_if_beaten(case, seconds, detected)
                add_latencies(case, detected)
                case.losses = losses_of(case)
                rate_shapes(case, detected)
            judge_prediction(case, result)
    result.peak = _peak(result, detected) if detected else None


def _take_profiled_clock(result: Result) -> None:
    """Chips of one name come with several clocks. Where the driver told none, the profiler may have."""
    clock = max((case.profile.clock_hz or 0 for case in result.cases if case.profile), default=0)
    if (chip := result.presets.detected) and clock and not result.device.extra.get("rated_clock_hz"):
        chip = at_clock(chip, clock, "the profile")
        result.presets = Presets(chip if result.soc.present else result.presets.asked, chip)


def _withdraw_if_beaten(case: CaseResult, seconds: float, preset: Preset) -> None:
    if (bound := case.bound) and bound.soc == preset.name and seconds < bound.min_seconds:
        case.bound = None
        case.notes.append(
            f"No bound: the step took {seconds:.3g} s, and the count allows {preset.name} no less than "
            f"{bound.min_seconds:.3g} s for its {bound.limit} work. The count or the preset is wrong."
        )


def _why_no_rates(case: CaseResult) -> str | None:
    if case.flops and (by_call := case.flops.by_call):
        return (
            f"No MFU and no rates: the work changes between calls, from {min(by_call):,} to {max(by_call):,} FLOPs in "
            f"{len(by_call)} calls. Make each call do the same work, for example by resetting its cache."
        )
    if case.seconds and case.seconds.mode == "wrapper" and not case.seconds.equivalent:
        return "No MFU and no rates: wrapper mode times the launch, and does not wait for the work."
    return None


def _executed(case: CaseResult, count: Count) -> dict[str, int] | None:
    """Hardware FLOPs by format. A compiler leaves out the work that reaches no result."""
    shares = count.hardware_by_dtype
    if shares and count.unused and case.compile and case.compile.graphs:
        total = sum(shares.values())
        return {name: flops * (total - count.unused) // total for name, flops in shares.items()}
    return shares


def _why_above_peak(case: CaseResult, seconds: float, preset: Preset | None, chips: int) -> str | None:
    if not case.flops or not preset:
        return None
    for what, shares in (("model", case.flops.by_dtype), ("hardware", _executed(case, case.flops))):
        if (ideal := at_peak(shares, preset)) and ideal.seconds > seconds * chips:
            return (
                f"{ideal.flops:,} {what} FLOPs in {seconds:.3g} s is {ideal.flops / seconds / chips / 1e12:,.4g} "
                f"TFLOP/s a chip, above the peak of {ideal.peak / 1e12:,.4g} TFLOP/s of {preset.name} "
                f"({ideal.source}). {LIKELY_CAUSES} Or the preset's peak is too low."
            )
    return None


def _fail(result: Result, case: CaseResult, reason: str) -> None:
    case.status, case.reason, case.speedup = "failed", reason, None
    if result.status == "ok":
        result.status, result.error = "failed", Error(f"{case.name}: {reason}", "benchmark")


def _rates(case: CaseResult, seconds: float, chips: int) -> None:
    def per_second(amount: float | None) -> float | None:
        return amount / seconds if amount else None

    case.tokens_per_second = per_second(case.tokens)
    if not case.flops:
        return
    case.flops_per_second = per_second(case.flops.model)
    case.bytes_per_second = per_second(case.flops.unavoidable_bytes) if chips == 1 and not case.is_one_rank else None
    if case.flops_per_second and case.ceiling and case.ceiling.flops:
        case.of_ceiling = case.flops_per_second / (case.ceiling.flops * chips)
    case.mfu_is_lower_bound, case.mfu_is_upper_bound = bool(case.uncounted), case.flops.is_upper_bound
    if names := ", ".join(case.uncounted):
        verdict = "may be too high or too low" if case.flops.is_upper_bound else "are lower bounds"
        case.notes.append(f"FLOPs and MFU {verdict}. Uncounted: {names}.")


def _utilisation(case: CaseResult, count: Count, chip_seconds: float, preset: Preset) -> None:
    if missing := unsourced(count.by_dtype, preset):
        case.notes.append(f"No MFU: {preset.name} has no published peak for {', '.join(missing)}.")
    if not (ideal := at_peak(count.by_dtype, preset)):
        return
    case.peak_flops, case.mfu = ideal.peak, ideal.seconds / chip_seconds
    if case.job and case.job.flops and case.job.seconds and case.rated_seconds:
        case.wall_mfu = case.mfu * case.job.flops / count.model * case.rated_seconds / case.job.seconds
    # Work that was never done can take this one past 1.
    as_in_papers = case.mfu * (count.full_square or count.model) / count.model
    case.mfu_full_square = as_in_papers if as_in_papers <= 1 else None
    case.mfu_by_framework = framework_mfus(case, count, chip_seconds, preset)
    if hardware := at_peak(_executed(case, count), preset):
        case.hfu = hardware.seconds / chip_seconds


def _bandwidth_use(case: CaseResult, preset: Preset) -> None:
    if not (rate := case.bytes_per_second) or not preset.bandwidth:
        return
    if rate <= (bandwidth := preset.bandwidth.value):
        case.bandwidth_use = rate / bandwidth
    else:
        case.notes.append(
            f"No bandwidth use: {rate / 1e9:,.0f} GB/s is above the {bandwidth / 1e9:,.0f} GB/s of {preset.name}'s "
            "memory, so the data came from a cache."
        )


def _peak(result: Result, preset: Preset) -> Peak | None:
    """For the first case that has an MFU, else for the run's dtype. Each case's own is its `peak_flops`."""
    mixes = (case.flops.by_dtype for case in result.cases if case.flops and case.peak_flops)
    if not (ideal := at_peak(next(mixes, {result.dtype.math: 1} if result.dtype else None), preset)):
        return None
    by_dtype = {name: figure.value for name, figure in ideal.figures.items()}
    return Peak(preset.name, ideal.peak if len(by_dtype) > 1 else max(by_dtype.values()), ideal.source, by_dtype)
