"""The raw records of torch's profiler. Its public events take longer to build than a short case takes to time."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from runner.torch_private import dispatch, find, may_change

PATHS = {
    "event_tree": "torch._C._autograd:_ProfilerResult.experimental_event_tree",
    "ALLOCATION": "torch._C._profiler:_EventType.Allocation",
    "schemas_of": "torch._C:_jit_get_schemas_for_operator",
}


def record(work: Callable[[], object], **options: Any) -> Any:
    """What `host_allocations` reads."""
    with torch.autograd.profiler.profile(use_kineto=True, **options) as profile:
        work()
    with may_change():
        return profile.kineto_results


@may_change()
def device_events(profile: Any) -> list[tuple[str, int, int]]:
    """Of a profile that has ended: the name, and the start and duration in nanoseconds."""
    results = profile.kineto_results
    origin = results.trace_start_ns()
    return [
        (event.name(), event.start_ns() - origin, event.duration_ns())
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
    if not (schemas := find(PATHS["schemas_of"])(name)):  # one of another version of torch
        return True
    overload = min(schemas, key=lambda schema: (schema.is_mutable, len(schema.overload_name))).overload_name
    full_name = f"{name}.{overload}" if overload else name
    if not dispatch.has_kernel(full_name):  # a TorchScript overload for plain numbers
        return True
    has_kernel = dispatch.has_kernel_for_key
    return bool(has_kernel(full_name, "CPU") or not has_kernel(full_name, "CompositeImplicitAutograd"))
