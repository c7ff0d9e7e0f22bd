"""Facts of a result that more than one view of it needs."""

from collections import Counter, defaultdict

from runner.results.fields import Json, field


def applied_settings(result: Json) -> list[Json]:
    """From whichever stage lists them: users may rename a stage, or put their own in its place."""
    lists = (field(stage, "facts", "settings") for stage in result["stages"])
    settings = (entry for each in lists if isinstance(each, list) for entry in each)
    return [entry for entry in settings if isinstance(field(entry, "key"), str)]


def graph_breaks(case: Json) -> Counter[str]:
    """By source line."""
    breaks: Counter[str] = Counter()
    for entry in field(case, "compile", "breaks") or []:
        breaks[entry.get("where") or "an unknown line"] += entry.get("count") or 1
    return breaks


def time_shares(case: Json) -> dict[str, float]:
    """Of the profiled step: matmul, attention, other, communication and idle."""
    split = field(case, "profile", "split") or {}
    total = sum(split.values())
    return {kind: seconds / total for kind, seconds in split.items()} if total else {}


def attention_flops(case: Json) -> float:
    by_operator = field(case, "flops", "by_operator") or {}
    return float(sum(count.get("flops") or 0 for name, count in by_operator.items() if "attention" in name))


def short_operator(name: str) -> str:
    return name.removeprefix("aten::").removeprefix("aten.").replace("scaled_dot_product_", "").strip("_")


def flops_by_module(case: Json) -> list[tuple[str, float]]:
    """The largest first, with the copies of a repeated block summed under one name."""
    summed: dict[str, float] = defaultdict(float)
    for path, flops in (field(case, "flops", "by_module") or {}).items():
        names = ["*" if name.isdigit() else name for name in path.split(".")]
        summed[".".join(names[1:] or names) or "(outside any module)"] += flops
    return sorted(((name, flops) for name, flops in summed.items() if flops), key=lambda entry: -entry[1])
