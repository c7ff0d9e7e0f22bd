"""The raw records of torch's profiler. Its public events take longer to build than a short case takes to time."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch

from runner.torch_private import dispatch, find, may_change

Event = TypeVar("Event")

PATHS = {
    "event_tree": "torch._C._autograd:_ProfilerResult.experimental_event_tree",
    "OPERATOR": "torch._C._profiler:_EventType.TorchOp",
    "ALLOCATION": "torch._C._profiler:_EventType.Allocation",
    "schemas_of": "torch._C:_jit_get_schemas_for_operator",
}


def record(work: Callable[[], object], trace: Path | None = None, **options: Any) -> Any:
    """What the functions below read."""
    with torch.autograd.profiler.profile(use_kineto=True, **options) as profile:
        work()
    if trace is not None:
        profile.export_chrome_trace(str(trace))
    with may_change():
        return profile.kineto_results


@may_change()
def host_events(results: Any, make: Callable[[str, int, int, int, list[Event]], Event]) -> list[Event]:
    """The roots. Each is made from its name, start and end in nanoseconds, id and children."""
    wanted = find(PATHS["OPERATOR"])

    def converted(events: list[Any]) -> list[Event]:
        return [
            make(event.name, event.start_time_ns, event.end_time_ns, event.correlation_id, converted(event.children))
            for event in events
            if event.tag == wanted
        ]

    return converted(find(PATHS["event_tree"])(results))


@may_change()
def device_events(results: Any) -> list[tuple[str, int, int, int]]:
    """The name, the start and duration in nanoseconds, and the id of the host event that launched it."""
    origin = results.trace_start_ns()
    return [
        (event.name(), event.start_ns() - origin, event.duration_ns(), event.linked_correlation_id())
        for event in results.events()
        if event.device_type() != torch.autograd.DeviceType.CPU and not event.is_user_annotation()
    ]


@may_change()
def host_allocations(results: Any) -> list[tuple[int, int, int]]:
    """The time as `time.time_ns` gives it, the address, and the bytes, which are negative for a free."""
    wanted = find(PATHS["ALLOCATION"])

    def among(events: list[Any]) -> Iterator[tuple[int, int, int]]:
        for event in events:
            if event.tag != wanted:
                yield from among(event.children)
            elif (block := event.extra_fields).device.type == "cpu":
                yield event.start_time_ns, block.ptr, block.alloc_size

    return list(among(find(PATHS["event_tree"])(results)))


@cache
def has_own_kernel(name: str) -> bool:
    """Whether a FLOP count sees this operator: `aten::addmm`, but not `aten::linear`, which only calls others."""
    schemas = find(PATHS["schemas_of"])(name) if name.count("::") == 1 else []
    if not schemas:
        return False
    overload = min(schemas, key=lambda schema: (schema.is_mutable, len(schema.overload_name))).overload_name
    full_name = f"{name}.{overload}" if overload else name
    if not dispatch.has_kernel(full_name):  # a TorchScript overload for plain numbers
        return True
    has_kernel = dispatch.has_kernel_for_key
    return bool(has_kernel(full_name, "CPU") or not has_kernel(full_name, "CompositeImplicitAutograd"))
