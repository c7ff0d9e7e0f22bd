"""A count, and the tally that builds it."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from runner.dtypes import short_name
from runner.flops.dataflow import Dataflow
from runner.flops.location import Locator
from runner.flops.traffic import Traffic
from runner.flops.work import DENSE_MASK, Entry, Work
from runner.results.records import Count, OperatorCount, Shapes, Uncounted
from runner.tensors import stored_format, tensors_in

MOST_SHAPES_LISTED = 5
FAMILIES = {"float8": "fp8", "float4": "fp4", "complex64": "fp32", "complex128": "fp64"}
FAMILIES |= dict.fromkeys(("uint8", "qint8", "quint8"), "int8")
RESULTS = "(results)"
"""Stands among the operators for writing what the step leaves behind."""


def format_of(tensors: list[torch.Tensor]) -> str:
    """The name that presets give to the format of a call's multiplications."""
    for tensor in tensors:
        if (stored := stored_format(tensor)) and stored.math:
            return stored.math
    for tensor in tensors:
        if tensor.is_floating_point() or tensor.is_quantized or tensor.is_complex():
            return format_name(tensor.dtype)
    return format_name(tensors[0].dtype) if tensors else "unknown"


@cache
def format_name(dtype: torch.dtype) -> str:
    name = short_name(dtype)
    return FAMILIES.get(name.partition("_")[0], name)


class Tally:
    def __init__(self, outer: Tally | None = None, tokens: int | None = None) -> None:
        self.outer = outer
        """The count that this one is nested in, which gets everything too."""
        self.traffic = Traffic(tokens)
        self.flow: Dataflow = outer.flow if outer else Dataflow()
        self.notes: dict[str, None] = {}
        self.entries = 0
        """Counted and uncounted calls so far."""
        self.locator = Locator()
        self.guard: Callable[..., Any] | None = None
        """In a user's job, it makes each whole call, and keeps our faults from reaching the caller."""
        self._lock = threading.Lock()
        self._operators: defaultdict[str, OperatorCount] = defaultdict(OperatorCount)
        self._entries: list[Entry] = []
        self._uncounted: dict[str, Uncounted] = {}

    def ran(self, name: str, moved: int) -> None:
        with self._lock:
            operator = self._operators[name]
            operator.calls += 1
            operator.bytes += moved
        if self.outer:
            self.outer.ran(name, moved)

    def add(self, name: str, work: Work, dtype: str) -> Entry:
        entry = self.locator.locate(name, work, work.dtype or dtype)
        self._keep(entry)
        return entry

    def _keep(self, entry: Entry) -> None:
        with self._lock:
            self.entries += entry.phase != "recompute"
            self._entries.append(entry)
        if self.outer:
            self.outer._keep(entry)

    def sibling(self) -> Tally:
        """For later work of the same step, such as the backward pass of what this one has seen."""
        later = Tally()
        later.flow, later.locator, later.guard = self.flow, self.locator, self.guard
        return later

    @property
    def counted(self) -> list[Entry]:
        return self._entries

    def add_uncounted(self, name: str, shapes: Shapes) -> None:
        with self._lock:
            self.entries += 1
            entry = self._uncounted.setdefault(name, {"op": name, "calls": 0, "shapes": []})
            entry["calls"] += 1
            if shapes not in entry["shapes"] and len(entry["shapes"]) < MOST_SHAPES_LISTED:
                entry["shapes"].append(shapes)
        if self.outer:
            self.outer.add_uncounted(name, shapes)

    def close(self, results: list[torch.Tensor]) -> Count:
        shares, unread = self.flow.needs(results)
        unused = full_square = 0
        operators = defaultdict(OperatorCount, {name: replace(each) for name, each in self._operators.items()})
        needed, done, phases, modules = (Counter[str]() for _ in range(4))
        for entry in self._entries:
            work, source = entry.work, entry.forward or entry
            share = shares.get(entry, 1) and shares.get(source, 1)
            done[entry.dtype] += work.flops + work.recomputed
            operators[entry.name].hardware += work.flops + work.recomputed
            phases[entry.phase] += work.flops
            phases["recompute"] += work.recomputed
            unused += 0 if share else work.flops + work.recomputed
            if entry.phase != "recompute":
                flops = round(work.flops * share * source.visible)
                needed[entry.dtype] += flops
                modules[entry.module] += flops
                operators[entry.name].flops += flops
                full_square += round(work.square * share)
        self.traffic.leave_unchosen(self.flow.shares_by_storage(shares) if shares else {})
        unavoidable = self.traffic.unavoidable(unread) + Counter({RESULTS: self.traffic.new_bytes(results)})
        for name, moved in unavoidable.items():
            operators[name].unavoidable_bytes = moved
        notes = [*self.notes, *self.flow.notes, *self.traffic.notes]
        notes += [entry.work.note for entry in self._entries if entry.work.note]
        return Count(
            unused=unused,
            full_square=full_square,
            uncounted=[entry.copy() for entry in self._uncounted.values()],
            has_dense_mask=DENSE_MASK in notes,
            model=needed.total(),
            hardware=done.total(),
            by_dtype=dict(+needed),
            hardware_by_dtype=dict(+done),
            by_phase=dict(+phases),
            by_module=dict(+modules),
            by_operator=dict(operators),
            bytes=sum(operator.bytes for operator in operators.values()),
            unavoidable_bytes=unavoidable.total(),
            notes=list(dict.fromkeys(notes)),
            saw_raw_memory=not self.flow.sees_everything,
        )


def shapes_of(args: Any) -> Shapes:
    return [_shape(tensor) for tensor in tensors_in(args)]


def _shape(tensor: torch.Tensor) -> list[int | None]:
    if tensor.is_nested:
        return [tensor.size(0), *[None] * (tensor.dim() - 1)]
    return [int(length) for length in tensor.shape]
