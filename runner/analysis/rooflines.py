"""Whether compute or memory limits a step, and each operator in it."""

from runner.results.presets import Preset
from runner.results.result import CaseResult

FEWEST_FLOPS_A_BYTE = 4
"""Below this any chip waits for its memory, so it serves where the bandwidth is unknown."""


def is_memory_bound(case: CaseResult) -> bool:
    """Whether the bytes that the timed step must move need longer than its FLOPs do."""
    if case.mfu and case.bandwidth_use:
        return case.bandwidth_use > case.mfu
    flops, moved = case.flops_per_second, case.bytes_per_second
    return bool(flops and moved and flops < FEWEST_FLOPS_A_BYTE * moved)


def rate_shapes(case: CaseResult, preset: Preset | None) -> None:
    """Against the chip's peaks and bandwidth. With no sourced peak, against the measured ceiling alone."""
    peaks = {case.ceiling.dtype: case.ceiling.flops} if case.ceiling and not preset else {}
    peaks |= {name: figure.value for name, figure in preset.peak.items()} if preset else {}
    bandwidth = preset.bandwidth.value if preset and preset.bandwidth else None
    for each in case.profile.shapes if case.profile else ():
        flops, moved, peak = each.flops or 0, each.bytes or 0, peaks.get(each.dtype)
        if bandwidth and (peak or not flops):
            compute, memory = flops / peak if peak else 0, moved / bandwidth
        elif flops and flops >= FEWEST_FLOPS_A_BYTE * moved and peak:
            compute, memory = flops / peak, 0
        else:
            each.limit = "memory" if flops < FEWEST_FLOPS_A_BYTE * moved else None
            continue
        if least := max(compute, memory):
            # Data that stays in a cache beats the memory's roof.
            each.limit, each.lost_seconds = "compute" if least == compute else "memory", max(0, each.seconds - least)
