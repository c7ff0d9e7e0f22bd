"""The raw records of torch's profiler. Its public events take longer to build than a short case takes to time."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from runner.torch_private import MissingNameError, dispatch, find, may_change

PATHS = {
    "event_tree": "torch._C._autograd:_ProfilerResult.experimental_event_tree",
    "ALLOCATION": "torch._C._profiler:_EventType.Allocation",
    "schemas_of": "torch._C:_jit_get_schemas_for_operator",
}
ERRORS_ONLY = 2


@contextmanager
def without_warnings() -> Iterator[None]:
    """While it records a CPU's memory, torch warns on the standard error of each older block that is freed."""
    try:
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    except (ValueError, OSError) as error:
        raise MissingNameError("this torch has no FLAGS_caffe2_log_level") from error
    before, level.value = level.value, max(level.value, ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = before


def record(work: Callable[[], object], **options: Any) -> Any:
    """What `allocations` reads."""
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


class Allocation(NamedTuple):
    time: int
    """As `time.time_ns` gives it."""
    address: int
    size: int
    """Negative for a free."""
    ranges: tuple[str, ...]
    """The names of those around it that were asked for, the outermost first."""


@may_change()
def allocations(results: Any, device_kind: str, ranges: tuple[str, ...] = ()) -> list[Allocation]:
    """`ranges` are what the wanted names begin with."""
    wanted = find(PATHS["ALLOCATION"])

    def among(events: list[Any], around: tuple[str, ...]) -> Iterator[Allocation]:
        for event in events:
            if event.tag != wanted:
                is_asked_for = ranges and event.name.startswith(ranges)
                yield from among(event.children, (*around, event.name) if is_asked_for else around)
            elif (block := event.extra_fields).device.type == device_kind:
                yield Allocation(event.start_time_ns, block.ptr, block.alloc_size, around)

    return list(among(find(PATHS["event_tree"])(results), ()))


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
