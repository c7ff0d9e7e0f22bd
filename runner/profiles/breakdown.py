"""Where the time of one profiled step went."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from runner.profiles.events import Kernel
from runner.profiles.kinds import kind_of
from runner.results.records import KernelTime, OperatorCount, OperatorTime, Profile

Row = TypeVar("Row", KernelTime, OperatorTime)

MOST_ROWS = 30
# The operators that `scaled_dot_product_attention` comes down to. A custom op keeps its own row, whatever its name.
ATTENTION_KERNELS = re.compile(r"aten::_(scaled_dot_product|flash|efficient|cudnn)\w*attention\w*|npu::\w*attention\w*")


def split_time(kernels: Sequence[Kernel], step_seconds: float) -> dict[str, float]:
    """Each moment counts once, so the parts sum to the step. Communication counts where no compute hides it."""
    split = dict.fromkeys(("matmul", "attention", "other", "communication"), 0.0)
    computing = [kernel for kernel in kernels if kind_of(kernel) != "communication"]
    for kernel, seconds in _without_overlap(computing):
        split[kind_of(kernel)] += seconds
    busy = sum(seconds for _, seconds in _without_overlap(kernels))
    if len(computing) < len(kernels):
        split["communication"] = max(0.0, busy - sum(split.values()))
    return {**split, "idle": max(0.0, step_seconds - busy)}


def _without_overlap(kernels: Sequence[Kernel]) -> Iterable[tuple[Kernel, float]]:
    reached = float("-inf")
    for kernel in kernels:
        end = kernel.start + kernel.seconds
        yield kernel, max(0.0, end - max(reached, kernel.start))
        reached = max(reached, end)


def break_down(kernels: Sequence[Kernel], step_seconds: float, counted: Mapping[str, OperatorCount]) -> Profile:
    by_name: dict[str, list[Kernel]] = defaultdict(list)
    by_operator: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        by_name[kernel.name].append(kernel)
        by_operator[_as_counted(kernel.operator, counted) if kernel.operator else kernel.name].append(kernel)
    # Compiling may merge, split or rename operators. The count then describes other work than this time does.
    renamed = {kind_of(kernel) for name in by_operator.keys() - counted.keys() for kernel in by_operator[name]}

    def operator_row(name: str, group: list[Kernel]) -> OperatorTime:
        row = OperatorTime(name, _total(group), len({kernel.call for kernel in group} - {None}) or len(group))
        shares_its_work = any(kind_of(kernel) in renamed - {"other"} for kernel in group)
        if name in counted and counted[name].calls == row.calls and not shares_its_work:
            row.flops, row.bytes = counted[name].flops, counted[name].bytes
        return row

    split = split_time(kernels, step_seconds)
    operators = _longest(operator_row(name, group) for name, group in by_operator.items())
    rows = (KernelTime(name, _total(group), len(group), kind_of(group[0])) for name, group in by_name.items())
    return Profile(sum(split.values()), split, operators, _longest(rows))


def _as_counted(operator: str, counted: Mapping[str, OperatorCount]) -> str:
    """The count has one name for attention, whichever kernel serves it."""
    if operator in counted or not ATTENTION_KERNELS.fullmatch(operator):
        return operator
    name = "aten::scaled_dot_product_attention" + ("_backward" if re.search("backward|grad", operator) else "")
    return name if name in counted else operator


def _total(kernels: list[Kernel]) -> float:
    return sum(kernel.seconds for kernel in kernels)


def _longest(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.seconds)[:MOST_ROWS]
