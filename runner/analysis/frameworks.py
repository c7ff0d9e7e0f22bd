"""The MFU that training frameworks print, from their own peak and their own count of a step."""

from runner.results.presets import Preset
from runner.results.records import Count, is_operator
from runner.results.result import CaseResult, FrameworkMfu

SAME_PEAK_WITHIN = 0.005
COUNTS_MASKED_ATTENTION = {"verl": False, "MindSpeed-LLM": True}


def framework_mfus(case: CaseResult, count: Count, chip_seconds: float, preset: Preset) -> dict[str, FrameworkMfu]:
    found = {}
    for name, peak in preset.framework_peaks.items():
        if case.peak_flops and abs(peak.value / case.peak_flops - 1) > SAME_PEAK_WITHIN and not is_operator(case.work):
            flops = _as_counted_by(name, case, count)
            found[name] = FrameworkMfu(flops / chip_seconds / peak.value, flops, peak.value)
    return found


def _as_counted_by(framework: str, case: CaseResult, count: Count) -> int:
    """Both known ones take the look-up of input tokens for a matmul. Any other gets our count."""
    if framework not in COUNTS_MASKED_ATTENTION:
        return count.model
    passes = 3 if case.work.get("step") in ("backward", "train") else 1
    look_up = 2 * passes * (case.tokens or 0) * ((case.size and case.size.embedding_parameters) or 0)
    return look_up + ((count.full_square or count.model) if COUNTS_MASKED_ATTENTION[framework] else count.model)
