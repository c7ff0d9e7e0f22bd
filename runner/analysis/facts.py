"""Facts of a result that more than one view of it needs."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from runner.results.mappings import lookup
from runner.results.records import Profile
from runner.results.result import CaseResult, Result


@dataclass
class AppliedSetting:
    key: str
    old: Any = None
    new: Any = None
    why: str | None = None
    took_effect: bool | None = None
    note: str | None = None


def applied_settings(result: Result) -> list[AppliedSetting]:
    """From whichever stage lists them: users may rename a stage, or put their own in its place."""
    settings = []
    for stage in result.stages:
        with suppress(msgspec.ValidationError):
            settings += msgspec.convert(lookup(stage.facts, "settings") or [], list[AppliedSetting])
    return settings


def graph_breaks(case: CaseResult) -> Counter[str]:
    """By source line."""
    breaks: Counter[str] = Counter()
    for entry in case.compile.breaks if case.compile else ():
        breaks[entry.where or "an unknown line"] += entry.count or 1
    return breaks


def why_not_compiled(case: CaseResult) -> str | None:
    """An operator's candidate is timed as it is, and that is no fault."""
    if case.compile and case.compile.compiled is False and case.status == "ok" and not case.candidate:
        return case.compile.reason or "no reason recorded"
    return None


def profiled_seconds(profile: Profile) -> float:
    """What a module's time is a share of. The split is of the usual step, which may be the shorter one."""
    return max(sum(profile.split.values()), sum(module.seconds for module in profile.modules.values()))


def time_shares(case: CaseResult) -> dict[str, float]:
    """Of the profiled step: matmul, attention, other, communication and idle."""
    split = case.profile.split if case.profile else {}
    total = sum(split.values())
    return {kind: seconds / total for kind, seconds in split.items()} if total else {}


def input_share(case: CaseResult) -> float:
    """Of the step. It is part of the profile's idle time."""
    if case.job:
        return (case.job.input_wait or 0) / case.rated_seconds if case.rated_seconds else 0.0
    profile = case.profile
    return profile.idle.get("input_wait", 0) / sum(profile.split.values()) if profile and profile.idle else 0.0


def plain_attention_flops(case: CaseResult) -> int:
    """Of attention that the count holds as matmuls. torch's own is counted as attention, however it ran."""
    counted = case.flops.by_operator if case.flops else {}
    plain = case.profile.suspects.get("unfused_attention") if case.profile else None
    batched = sum(count.flops for name, count in counted.items() if re.search("bmm|matmul", name, re.IGNORECASE))
    return min(plain.flops, batched) if plain else 0


def attention_share(case: CaseResult) -> float:
    """Of the model FLOPs."""
    by_operator = case.flops.by_operator if case.flops else {}
    total = sum(count.flops for count in by_operator.values())
    fused = sum(count.flops for name, count in by_operator.items() if "attention" in name)
    return (fused + plain_attention_flops(case)) / total if total else 0.0


def executed_ratio(case: CaseResult) -> float:
    """Hardware FLOPs over model FLOPs."""
    return case.flops.hardware / case.flops.model if case.flops and case.flops.hardware and case.flops.model else 1.0


def short_operator(name: str) -> str:
    return name.removeprefix("aten::").removeprefix("aten.").replace("scaled_dot_product_", "").strip("_")


def flops_by_module(case: CaseResult) -> list[tuple[str, int]]:
    """The largest first, with the copies of a repeated block summed under one name."""
    summed: dict[str, int] = defaultdict(int)
    by_module = case.flops.by_module if case.flops else {}
    has_one_root = len({path.partition(".")[0] for path in by_module if path}) == 1
    for path, flops in by_module.items():
        names = ["*" if name.isdigit() else name for name in path.split(".")]
        # The root's name is left out, unless it tells models apart or nothing but a * would open the path.
        names = names[1:] if has_one_root and names[1:2] not in ([], ["*"]) else names
        summed[".".join(names) or "(outside any module)"] += flops
    return sorted(((name, flops) for name, flops in summed.items() if flops), key=lambda entry: -entry[1])
