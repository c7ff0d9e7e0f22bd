"""The one pass over a timeline: it nests the host's events, and gives each kernel its launcher."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from runner.errors import InputError
from runner.profiles.events import HostEvent, Kernel, Label, Phase
from runner.profiles.kinds import CPP_KERNEL
from runner.profiles.spill import Rows, windows
from runner.profiles.timeline import OPTIMIZER_STEP, Timeline

MOST_NESTED = 2000
OPERATOR_NAME = re.compile(r"[a-z_]\w*::\w+")
BACKWARD_NODE = "autograd::engine::evaluate_function"
COMPILED_CALL = "## Call CompiledFxGraph"
GENERATED_CODE = "generated code"
INFINITY = float("inf")
# Gradients are off in a backward pass and in an optimizer. An operator that has them on is a forward pass's.
WITH_GRADIENTS_ON: dict[Phase, Phase] = {"backward": "recompute", "optimizer": "forward"}

Progress = Callable[[float], None]
"""Takes the share that is done."""


class Traits(NamedTuple):
    label: Label
    is_operator: bool
    phase: Phase | None
    """The one that it begins."""
    is_compiled: bool


def walk(timeline: Timeline, progress: Progress = lambda share: None) -> Iterator[HostEvent | Kernel]:
    """Each host event at its start and each kernel at its launch, in order of time. Nothing is kept but open events."""
    items = _nested(timeline, progress)
    return _with_host_kernels(items) if timeline.facts.kind == "cpu" else items


def is_generated_cpp(kernel: str) -> bool:
    """It has no shapes. Only where the lines were marked has it a name."""
    return kernel == GENERATED_CODE or bool(CPP_KERNEL.match(kernel))


def _is_operator(name: str, kind: str) -> bool:
    if not OPERATOR_NAME.fullmatch(name):
        return False
    # torch_npu has kernels for operators that only call others elsewhere, such as aten::matmul.
    if kind == "npu" or not name.startswith("aten::"):
        return True
    from runner.torch_private.profiler import has_own_kernel

    return has_own_kernel(name)


def _traits(label: Label, kind: str) -> Traits:
    name = label.name
    phase: Phase | None = (
        "backward" if name.startswith(BACKWARD_NODE) else "optimizer" if name.startswith(OPTIMIZER_STEP) else None
    )
    is_operator = label.category == "operator" and _is_operator(name, kind)
    return Traits(label, is_operator, phase, name.startswith(("CompiledFunction", COMPILED_CALL)))


def _in_order(timeline: Timeline, progress: Progress) -> Iterator[Iterator[tuple[Any, ...]]]:
    """Windows of rows: start, end, traits, thread, sequence number and forward thread.

    A kernel's row has its launch, start, traits, thread, nanoseconds and -1.
    """
    hosts, kernels = timeline.hosts, timeline.launched_kernels()
    done = 0
    for low, high in windows(hosts, kernels):
        events, launched = hosts.between(low, high), kernels.between(low, high)
        # Of two events that start together the longer holds the other, and both hold a launch at that time.
        ties = np.concatenate([-events[:, 1], np.full(len(launched), np.iinfo(np.int64).max)])
        times = np.concatenate([events[:, 0], launched[:, 0]])
        order = np.lexsort((ties, times))

        def column(of_events: Rows, of_kernels: Rows, order: Rows = order) -> Rows:
            return np.concatenate([of_events, of_kernels])[order]

        numbers, places = np.unique(column(events[:, 2], launched[:, 4]), return_inverse=True)
        traits = [_traits(timeline.labels.get(number), timeline.facts.kind) for number in numbers.tolist()]
        yield zip(
            ((times[order] - timeline.origin) / 1e9).tolist(),
            ((column(events[:, 1], launched[:, 2]) - timeline.origin) / 1e9).tolist(),
            map(traits.__getitem__, places.tolist()),
            column(events[:, 3], launched[:, 1]).tolist(),
            column(events[:, 4], launched[:, 3] - launched[:, 2]).tolist(),
            column(events[:, 5], np.full(len(launched), -1)).tolist(),
            strict=True,
        )
        done += len(order)
        progress(done / max(1, hosts.rows + kernels.rows))


def _nested(timeline: Timeline, progress: Progress) -> Iterator[HostEvent | Kernel]:
    """One flat loop, since it runs for each of many millions of events."""
    stacks: defaultdict[int, list[HostEvent]] = defaultdict(list)
    takes_innermost = timeline.facts.kind == "npu"
    for window in _in_order(timeline, progress):
        for time, end, (label, is_operator, phase, is_compiled), thread, sequence, forward_thread in window:
            stack = stacks[thread]
            if forward_thread < 0:
                while stack and stack[-1].end < time:
                    stack.pop()
                yield _launched(label, end, sequence / 1e9, time, stack[-1] if stack else None)
                continue
            # A range outlives the Python call that opens it.
            while stack and (stack[-1].end <= time or (stack[-1].end < end and stack[-1].label.category == "python")):
                stack.pop()
            if not stack:
                event = HostEvent(
                    label, time, end, thread, sequence, None, None, is_operator, phase or "forward", is_compiled
                )
            else:
                if len(stack) >= MOST_NESTED:
                    raise InputError(f"The trace's events are nested over {MOST_NESTED:,} deep, which is the limit.")
                parent = stack[-1]
                operator = parent if parent.is_operator else parent.operator
                if operator is not None and is_operator:
                    operator, is_operator = (None, True) if takes_innermost else (operator, False)
                if phase is None:
                    phase = parent.phase
                    if sequence >= 0 and not forward_thread:
                        phase = WITH_GRADIENTS_ON.get(phase, phase)
                end, is_compiled = end if end < parent.end else parent.end, is_compiled or parent.is_compiled
                event = HostEvent(label, time, end, thread, sequence, parent, operator, is_operator, phase, is_compiled)
            stack.append(event)
            yield event


def _launched(label: Label, start: float, seconds: float, launched: float, launcher: HostEvent | None) -> Kernel:
    transfer, name, call = label.transfer, None, None
    if launcher and (operator := launcher if launcher.is_operator else launcher.operator):
        name, call = operator.label.name, operator.start
    around = launcher
    # Where the kernel does not tell its size, an event around its launch may.
    while transfer and not (transfer.bytes and transfer.ranks) and around and around.label.category != "python":
        if around.label.transfer and (around.label.transfer.bytes or not transfer.bytes):
            transfer = around.label.transfer
        around = around.parent
    return Kernel(label.name, start, seconds, name, call, label.kind, transfer, launched, launcher, label)


def _with_host_kernels(events: Iterator[HostEvent | Kernel]) -> Iterator[HostEvent | Kernel]:
    """On a CPU a kernel is one of torch's operators, or the code between those in a compiled graph or a custom op."""
    covered: defaultdict[int, float] = defaultdict(lambda: -INFINITY)
    """By thread, the time up to which kernels were given."""
    holders: defaultdict[int, list[HostEvent]] = defaultdict(list)
    is_known_operator = lru_cache(maxsize=4096)(partial(_is_operator, kind="cpu"))

    def own_code(thread: int, until: float) -> Iterator[Kernel]:
        stack = holders[thread]
        while stack:
            holder, start = stack[-1], covered[thread]
            if (end := min(holder.end, until)) > start:
                name = GENERATED_CODE if holder.label.name.startswith(COMPILED_CALL) else holder.label.name
                yield _launched(Label(name, "kernel"), start, end - start, start, holder)
                covered[thread] = end
            if holder.end > until:
                return
            stack.pop()

    for event in events:
        assert type(event) is HostEvent
        if event.start < covered[event.thread]:
            yield event
            continue
        for thread, stack in holders.items():
            if stack and (thread == event.thread or stack[0].end <= event.start):
                yield from own_code(thread, event.start)
        yield event
        label = event.label
        is_operator = label.category == "operator" and is_known_operator(label.name)
        if (is_operator and label.name.startswith("aten::")) or label.name.startswith("gloo:"):
            covered[event.thread] = event.end
            if event.end > event.start:
                yield _launched(label, event.start, event.end - event.start, event.start, event)
        elif is_operator or label.name.startswith(COMPILED_CALL) or CPP_KERNEL.match(label.name):
            covered[event.thread] = event.start
            holders[event.thread].append(event)
    for thread in holders:
        yield from own_code(thread, INFINITY)
