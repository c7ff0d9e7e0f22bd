"""Where the step's time went, beyond what its model FLOPs need at the peak."""

from collections import Counter

from runner.analysis.facts import attention_share, executed_ratio, input_share, time_shares
from runner.analysis.rooflines import is_memory_bound
from runner.results.result import CaseResult

NOT_OF_KERNELS = ("input_wait", "idle", "communication", "memory_traffic")
OF_ARITHMETIC = ("peak_not_sustained", "recomputation", "attention_below_ceiling")


def losses_of(case: CaseResult) -> dict[str, float] | None:
    """In seconds. Where the chip has no sourced peak, the measured ceiling takes its place."""
    achieved, step = case.mfu or case.of_ceiling, case.rated_seconds
    if not achieved or not step or not case.model_flops or achieved > 1:
        return None
    shares, executed, in_attention = time_shares(case), max(1, executed_ratio(case)), attention_share(case)
    at_ceiling = case.of_ceiling or achieved
    # Matmuls with rests between them can beat the ceiling, which is measured flat out. Their own rate then stands in.
    if case.mfu and shares.get("matmul") and executed > in_attention:
        at_ceiling = max(achieved, min(at_ceiling, shares["matmul"] / (executed - in_attention)))
    waiting = {"input_wait": input_share(case)} if case.job or input_share(case) else {}
    claims = {
        **waiting,
        "peak_not_sustained": executed * (at_ceiling - achieved),
        "idle": shares.get("idle", 0) - input_share(case),
        "communication": shares.get("communication", 0),
        "other_kernels": shares.get("other", 0),
        **{kind: shares[kind] for kind in ("format_conversion",) if kind in shares},
        "recomputation": (executed - 1) * achieved,
        "attention_below_ceiling": shares.get("attention", 0) - at_ceiling * in_attention,
    }
    left, rest = 1 - achieved, "matmul_below_ceiling"
    if is_memory_bound(case):
        claims, rest = _by_bandwidth(case, achieved, claims), "matmul_below_bandwidth"
    # The profile is of one step and the ceiling of one shape, so together they may claim more than was lost.
    for name in sorted(claims, key=lambda name: name in ("peak_not_sustained", "attention_below_ceiling")):
        claims[name] = min(max(claims[name], 0), left)
        left -= claims[name]
    claims[rest if shares else "not_profiled"] = left
    if case.job and case.job.padding:
        # The model FLOPs include those of padded tokens, so this is their share of what the kernels lose.
        of_kernels = {name: share * case.job.padding for name, share in claims.items() if name not in NOT_OF_KERNELS}
        claims = {name: share - of_kernels.get(name, 0) for name, share in claims.items()}
        claims["padding"] = sum(of_kernels.values())
    return {name: share * step for name, share in claims.items()}


def _by_bandwidth(case: CaseResult, achieved: float, claims: dict[str, float]) -> dict[str, float]:
    """A step that waits for memory loses nothing by slow arithmetic. Each kind of kernel is owed its bytes' time."""
    kept = {name: share for name, share in claims.items() if name not in OF_ARITHMETIC}
    if not (case.bandwidth_use and case.mfu and case.flops):
        return kept
    owed: Counter[str] = Counter()
    for name, count in case.flops.by_operator.items():
        owed["attention" if "attention" in name else "matmul" if count.flops else "other"] += count.unavoidable_bytes
    a_byte = case.bandwidth_use / (owed.total() or 1)
    return {
        "memory_traffic": case.bandwidth_use - achieved,
        **kept,
        "other_kernels": kept["other_kernels"] - a_byte * owed["other"],
        "attention_below_bandwidth": time_shares(case).get("attention", 0) - a_byte * owed["attention"],
    }
