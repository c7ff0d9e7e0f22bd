"""From the facts that stages recorded to the answers, with whichever facts there are."""

from typing import Any

from runner.analysis.bound import roofline
from runner.analysis.memory import memory_needed
from runner.analysis.peaks import Ideal, at_peak, unsourced
from runner.errors import LIKELY_CAUSES
from runner.results.fields import field

Record = dict[str, Any]

ANSWERS = (
    *("mfu", "hfu", "mfu_full_square", "mfu_is_lower_bound", "peak_flops", "of_ceiling", "bound"),
    *("flops_per_second", "bytes_per_second", "bandwidth_use", "tokens_per_second", "speedup"),
)


def derive(result: Record) -> None:
    """Fill in `peak` and each case's answers. It can be called again as facts come in."""
    detected, asked = field(result, "presets", "detected"), field(result, "presets", "asked")
    chips = field(result, "device", "count") or 1
    for case in result["cases"]:
        case.update(dict.fromkeys(ANSWERS), notes=list(field(case, "flops", "notes") or []))
        if case.get("flops") and asked and case.get("role") != "stand_in":
            _bound(case, result, asked, chips)
        seconds = field(case, "seconds", "median")
        if seconds and case.get("status", "ok") == "ok" and case.get("role") != "bound_only":
            case["speedup"] = (field(case, "baseline_seconds", "median") or 0) / seconds or None
            if why := _why_no_rates(case):
                case["notes"].append(why)
            elif why := _why_above_peak(case, seconds, detected, chips):
                _fail(result, case, why)
            else:
                _rates(case, seconds, chips)
                if case.get("flops"):
                    _utilisation(case, seconds, detected, chips)
                    _withdraw_if_beaten(case, seconds, detected)
    result["peak"] = _peak(result, detected)


def _bound(case: Record, result: Record, soc: Record, chips: int) -> None:
    bound = roofline(case, soc, chips)
    case["bound"] = bound and bound | memory_needed(case, result, field(soc, "memory", "value"))
    if missing := unsourced(case["flops"]["by_dtype"], soc):
        case["notes"].append(f"No bound: {soc['name']} has no sourced peak for {', '.join(missing)}.")


def _withdraw_if_beaten(case: Record, seconds: float, chip: Record | None) -> None:
    bound = case["bound"]
    if bound and chip and bound["soc"] == chip["name"] and seconds < bound["min_seconds"]:
        case["bound"] = None
        case["notes"].append(
            f"No bound: the step took {seconds:.3g} s, and the count allows {chip['name']} no less than "
            f"{bound['min_seconds']:.3g} s for its {bound['limit']} work. The count or the preset is wrong."
        )


def _why_no_rates(case: Record) -> str | None:
    if by_call := field(case, "flops", "by_call"):
        return (
            f"No MFU and no rates: the work changes between calls, from {min(by_call):,} to {max(by_call):,} FLOPs in "
            f"{len(by_call)} calls. Make each call do the same work, for example by resetting its cache."
        )
    if field(case, "seconds", "mode") == "wrapper" and not field(case, "seconds", "equivalent"):
        return "No MFU and no rates: wrapper mode times the launch, and does not wait for the work."
    return None


def _executed(case: Record) -> dict[str, int] | None:
    """Hardware FLOPs by format. A compiler leaves out the work that reaches no result."""
    shares: dict[str, int] | None = field(case, "flops", "hardware_by_dtype")
    if shares and (unused := case["flops"].get("unused")) and field(case, "compile", "graphs"):
        total = sum(shares.values())
        return {name: flops * (total - unused) // total for name, flops in shares.items()}
    return shares


def _why_above_peak(case: Record, seconds: float, chip: Record | None, chips: int) -> str | None:
    for what, shares in (("model", field(case, "flops", "by_dtype")), ("hardware", _executed(case))):
        if chip and (ideal := at_peak(shares, chip)) and ideal.seconds > seconds * chips:
            return (
                f"{ideal.flops:,} {what} FLOPs in {seconds:.3g} s is {ideal.flops / seconds / chips / 1e12:,.4g} "
                f"TFLOP/s a chip, above the peak of {ideal.peak / 1e12:,.4g} TFLOP/s of {chip['name']} "
                f"({_source(ideal)}). {LIKELY_CAUSES} Or the preset's peak is too low."
            )
    return None


def _fail(result: Record, case: Record, reason: str) -> None:
    case.update(status="failed", reason=reason, speedup=None)
    if result.get("status") == "ok":
        result.update(status="failed", error={"stage": "benchmark", "message": f"{case['name']}: {reason}"})


def _rates(case: Record, seconds: float, chips: int) -> None:
    def per_second(amount: float | None) -> float | None:
        return amount / seconds if amount else None

    case["tokens_per_second"] = per_second(case.get("tokens"))
    case["flops_per_second"] = per_second(field(case, "flops", "model"))
    case["bytes_per_second"] = per_second(field(case, "flops", "unavoidable_bytes")) if chips == 1 else None
    if case["flops_per_second"] and (ceiling := field(case, "ceiling", "flops")):
        case["of_ceiling"] = case["flops_per_second"] / (ceiling * chips)


def _utilisation(case: Record, seconds: float, chip: Record | None, chips: int) -> None:
    flops, notes = case["flops"], case["notes"]
    case["mfu_is_lower_bound"] = bool(flops["uncounted"])
    if flops["uncounted"]:
        names = ", ".join(entry["op"] for entry in flops["uncounted"])
        notes.append(f"FLOPs and what follows from them are lower bounds. Uncounted: {names}.")
    if not chip:
        return
    _bandwidth_use(case, chip)
    if missing := unsourced(flops["by_dtype"], chip):
        notes.append(f"No MFU: {chip['name']} has no sourced peak for {', '.join(missing)}.")
    if not (ideal := at_peak(flops["by_dtype"], chip)):
        return
    case["peak_flops"] = ideal.peak
    mfu = ideal.seconds / (seconds * chips)
    case["mfu"] = mfu
    # Work that was never done can take this one past 1.
    as_in_papers = mfu * (flops.get("full_square") or flops["model"]) / flops["model"]
    case["mfu_full_square"] = as_in_papers if as_in_papers <= 1 else None
    if hardware := at_peak(_executed(case), chip):
        case["hfu"] = hardware.seconds / (seconds * chips)


def _bandwidth_use(case: Record, chip: Record) -> None:
    rate, bandwidth = case["bytes_per_second"], field(chip, "bandwidth", "value")
    if rate and bandwidth and rate <= bandwidth:
        case["bandwidth_use"] = rate / bandwidth
    elif rate and bandwidth:
        case["notes"].append(
            f"No bandwidth use: {rate / 1e9:,.0f} GB/s is above the {bandwidth / 1e9:,.0f} GB/s of {chip['name']}'s "
            "memory, so the data came from a cache."
        )


def _source(ideal: Ideal) -> str:
    return "; ".join(dict.fromkeys(figure["source"] for figure in ideal.sources.values()))


def _peak(result: Record, chip: Record | None) -> Record | None:
    """For the first case that has an MFU, else for the run's dtype. Each case's own is its `peak_flops`."""
    mixes = [case["flops"]["by_dtype"] for case in result["cases"] if case["peak_flops"]]
    ideal = at_peak(mixes[0] if mixes else {field(result, "dtype", "math"): 1}, chip)
    if not ideal or not chip:
        return None
    by_dtype = {name: figure["value"] for name, figure in ideal.sources.items()}
    flops = ideal.peak if len(by_dtype) > 1 else next(iter(by_dtype.values()))
    return {"soc": chip["name"], "flops": flops, "source": _source(ideal), "by_dtype": by_dtype}
