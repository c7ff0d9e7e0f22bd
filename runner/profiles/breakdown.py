"""Where the time of profiled steps went."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from runner.profiles.collectives import bus_bytes
from runner.profiles.events import Kernel, Transfer
from runner.profiles.kinds import kind_of
from runner.profiles.split import PARTS, part_of, parts_of, split_of
from runner.results.records import Collective, KernelTime, OperatorCount, OperatorTime, Profile

Row = TypeVar("Row", KernelTime, OperatorTime)

MOST_ROWS = 30
# The operators that `scaled_dot_product_attention` comes down to. A custom op keeps its own row, whatever its name.
ATTENTION_KERNELS = re.compile(r"aten::_(scaled_dot_product|flash|efficient|cudnn)\w*attention\w*|npu::\w*attention\w*")


@dataclass(slots=True)
class Group:
    """The kernels of one name that one operator launched."""

    example: Kernel
    part: int
    seconds: float = 0.0
    kernels: int = 0
    calls: int = 0
    """Of the operator, that began with such a kernel."""


@dataclass
class Breakdown:
    """Sums over any number of kernels, in the order of their launches or of their starts."""

    groups: dict[tuple[str, str | None, Transfer | None], Group] = field(default_factory=dict)
    parts: Counter[str] = field(default_factory=Counter)
    """Seconds by `split.PARTS`, which the caller works out."""
    _last_calls: dict[str | None, float | None] = field(default_factory=dict)

    def add(self, kernel: Kernel) -> int:
        """It gives the number of the kernel's part."""
        if (group := self.groups.get(key := (kernel.name, kernel.operator, kernel.transfer))) is None:
            example = Kernel(kernel.name, 0, 0, kernel.operator, None, kernel.kind, kernel.transfer)
            group = self.groups[key] = Group(example, part_of(kernel))
        group.seconds += kernel.seconds
        group.kernels += 1
        if kernel.call is None or kernel.call != self._last_calls.get(kernel.operator):
            self._last_calls[kernel.operator] = kernel.call
            group.calls += 1
        return group.part

    def update(self, other: "Breakdown") -> None:
        self.parts.update(other.parts)
        for key, group in other.groups.items():
            ours = self.groups.setdefault(key, Group(group.example, group.part))
            ours.seconds += group.seconds
            ours.kernels += group.kernels
            ours.calls += group.calls

    def profile(self, seconds: float, counted: Mapping[str, OperatorCount], steps: int = 1) -> Profile:
        """Of the mean step. `seconds` are of all the steps, and `counted` of one."""
        split = {kind: total / steps for kind, total in split_of(self.parts, seconds).items()}
        by_name: dict[str, list[Group]] = {}
        by_operator: dict[str, list[Group]] = {}
        for (name, operator, _), group in self.groups.items():
            by_name.setdefault(name, []).append(group)
            by_operator.setdefault(_as_counted(operator, counted) if operator else name, []).append(group)
        # Compiling may merge, split or rename operators. The count then describes other work than this time does.
        renamed = {kind_of(each.example) for name in by_operator.keys() - counted.keys() for each in by_operator[name]}

        def operator_row(name: str, groups: list[Group]) -> OperatorTime:
            row = OperatorTime(name, _total(groups) / steps, round(sum(group.calls for group in groups) / steps))
            shares_its_work = any(kind_of(group.example) in renamed & {"matmul", "attention"} for group in groups)
            if name in counted and counted[name].calls == row.calls and not shares_its_work:
                row.flops, row.bytes = counted[name].flops, counted[name].bytes or None
            return row

        def kernel_row(name: str, groups: list[Group]) -> KernelTime:
            calls = round(sum(group.kernels for group in groups) / steps)
            return KernelTime(name, _total(groups) / steps, calls, kind_of(groups[0].example))

        operators = _longest(operator_row(*each) for each in by_operator.items())
        kernels = _longest(kernel_row(*each) for each in by_name.items())
        return Profile(sum(split.values()), split, operators, kernels, collectives=self._collectives(steps))

    def _collectives(self, steps: int) -> list[Collective]:
        found = []
        for number, part in enumerate(PARTS):
            groups = [group for group in self.groups.values() if group.part == number]
            if groups and (name := part.partition(":")[2]):
                # The operator that starts a collective, and its copies, are no calls of their own.
                calls = [(group, group.example.transfer) for group in groups if group.example.transfer]
                count = sum(group.kernels for group, _ in calls)
                each = Collective(name, count / steps, _total(groups) / steps, self.parts[part] / steps)
                moved, each.bytes_per_second = _moved((group, transfer.bytes) for group, transfer in calls)
                _, each.bus_bytes_per_second = _moved((group, bus_bytes(transfer)) for group, transfer in calls)
                each.bytes = moved and moved / steps
                found.append(each)
        return sorted(found, key=lambda each: -(each.exposed_seconds or 0))


def _moved(sizes: Iterable[tuple[Group, float | None]]) -> tuple[float | None, float | None]:
    """The bytes of the calls that tell theirs, and their rate."""
    known = [(group, size) for group, size in sizes if size and group.seconds]
    moved = sum(size * group.kernels for group, size in known)
    return (moved, moved / _total(group for group, _ in known)) if known else (None, None)


def break_down(kernels: Sequence[Kernel], step_seconds: float, counted: Mapping[str, OperatorCount]) -> Profile:
    breakdown = Breakdown(parts=parts_of(kernels))
    for kernel in kernels:
        breakdown.add(kernel)
    return breakdown.profile(step_seconds, counted)


def _as_counted(operator: str, counted: Mapping[str, OperatorCount]) -> str:
    """The count has one name for attention, whichever kernel serves it."""
    if operator in counted or not ATTENTION_KERNELS.fullmatch(operator):
        return operator
    name = "aten::scaled_dot_product_attention" + ("_backward" if re.search("backward|grad", operator) else "")
    return name if name in counted else operator


def _total(groups: Iterable[Group]) -> float:
    return sum(group.seconds for group in groups)


def _longest(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.seconds)[:MOST_ROWS]
