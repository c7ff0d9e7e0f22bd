"""Which run and case of one side answers to which of another: by what they are, never by position."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from runner.errors import InputError, unknown
from runner.results.mappings import as_label, lookup
from runner.results.reader import Stored, StoredRun
from runner.results.records import is_operator
from runner.results.result import CaseResult

Item = TypeVar("Item")


@dataclass(eq=False)
class Side:
    name: str
    runs: list[StoredRun]


def sides_along(stored: Stored, axis: str) -> list[Side]:
    """`dtype` takes every value of that axis, in the sweep's order; `dtype=fp16,bf16` takes those, in that order."""
    key, _, chosen = axis.lstrip("+").partition("=")
    if not stored.axes:
        raise InputError(f"--axis needs a sweep, and {stored.files.path} has no swept key.")
    if key not in stored.axes:
        raise unknown("axis", key, stored.axes)
    runs_with: dict[str, list[StoredRun]] = defaultdict(list)
    for run in stored.runs:
        if key in run.swept:
            runs_with[run.swept[key]].append(run)
    values = chosen.split(",") if chosen else list(runs_with)
    for value in values:
        if value not in runs_with:
            raise unknown(f"value of {key}", value, runs_with)
    if len(set(values)) < 2:
        raise InputError(f"--axis needs two values of {key} to compare. The sweep ran: {', '.join(runs_with)}.")
    return [Side(f"{key}={value}", runs_with[value]) for value in dict.fromkeys(values)]


def varying_axes(sides: Iterable[Side]) -> list[str]:
    """The keys that tell the runs of a side apart. One that is fixed on each side is what is being compared."""
    axes: dict[str, None] = {}
    for side in sides:
        for key in dict.fromkeys(key for run in side.runs for key in run.swept):
            if len({run.swept.get(key) for run in side.runs}) > 1:
                axes[key] = None
    return list(axes)


def _as_typed(run: StoredRun, key: str) -> str | None:
    typed = run.record.overridden.get(key)
    return run.swept[key] if key in run.swept else typed and as_label(typed)


def _as_resolved(run: StoredRun, key: str) -> str | None:
    """So that `dtype=bfloat16` meets `dtype=bf16`, and a swept value meets the same value left at its default."""
    value = lookup(run.record.config, key)
    if isinstance(value, dict):
        return value.get("name") or _as_typed(run, key)
    return _as_typed(run, key) if value is None else str(value)


def pair_runs(a: Side, b: Side, axes: list[str]) -> list[tuple[StoredRun | None, StoredRun | None]]:
    return _match(
        a.runs,
        b.runs,
        lambda run: tuple(_as_typed(run, key) for key in axes),
        lambda run: tuple(_as_resolved(run, key) for key in axes),
    )


def pair_cases(a: StoredRun, b: StoredRun) -> list[tuple[CaseResult | None, CaseResult | None]]:
    """A stand-in never pairs with the model that it stands in for: the role is part of every identity."""
    return _match(
        a.record.cases,
        b.record.cases,
        lambda case: (case.name, _work(case)),
        _work,
        lambda case: _work(case, without="dtype"),
        lambda case: (case.role, case.name),
        # Two runs of one model each are meant to be compared, even where the model changed.
        lambda case: (case.role, case.name if is_operator(case.work) else None),
    )


def _work(case: CaseResult, without: str = "") -> Hashable:
    work = {key: value for key, value in case.work.items() if key != without}
    return case.role, json.dumps(work, sort_keys=True) if work else case.name


def _match(
    left: Sequence[Item], right: Sequence[Item], *identities: Callable[[Item], Hashable]
) -> list[tuple[Item | None, Item | None]]:
    """Exact twins pair off in order. Each looser identity then pairs only what it singles out on both sides."""
    partner: dict[int, int] = {}
    for loose, identity in enumerate(identities):
        if len(partner) == min(len(left), len(right)):
            break
        taken, on_right = set(partner.values()), _positions(right, identity)
        for key, ours in _positions(left, identity).items():
            theirs = on_right.get(key, [])
            if not loose or (len(ours) == len(theirs) == 1 and ours[0] not in partner and theirs[0] not in taken):
                partner.update(zip(ours, theirs, strict=False))
    taken = set(partner.values())
    return [
        *((item, right[partner[index]] if index in partner else None) for index, item in enumerate(left)),
        *((None, item) for index, item in enumerate(right) if index not in taken),
    ]


def _positions(items: Sequence[Item], identity: Callable[[Item], Hashable]) -> dict[Hashable, list[int]]:
    positions = defaultdict(list)
    for index, item in enumerate(items):
        positions[identity(item)].append(index)
    return positions
