"""Kernel records from torch's own profiler.

The raw records are read directly: torch's `FunctionEvent` objects take longer to build than a short case to time.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._C._profiler import _EventType
from torch.autograd import DeviceType

from runner.devices.base import Kernel

COMPILED_CALL = "## Call CompiledFxGraph"
GENERATED_CODE = "generated code"
NANOSECOND = 1e-9


def record(work: Callable[[], object], accelerator: str | None, trace: Path | None) -> Any:
    """Profile `work`. On an accelerator the host's operators are recorded only for a trace, since that slows it."""
    host_too = accelerator is None or trace is not None
    with torch.autograd.profiler.profile(use_device=accelerator, use_cpu=host_too, use_kineto=True) as profile:
        work()
    if trace is not None:
        profile.export_chrome_trace(str(trace))
    return profile.kineto_results


def device_kernels(results: Any, kind_of: Callable[[str], str | None], *, name_operators: bool) -> list[Kernel]:
    """The kernels, copies and fills that ran on the accelerator."""
    launchers = dict(_launchers(results.experimental_event_tree())) if name_operators else {}
    origin = results.trace_start_ns()
    kernels = []
    for event in results.events():
        if event.device_type() != DeviceType.CPU and not event.is_user_annotation():
            name = event.name()
            operator, call = launchers.get(event.linked_correlation_id(), (None, None))
            start = (event.start_ns() - origin) * NANOSECOND
            kernels.append(Kernel(name, start, event.duration_ns() * NANOSECOND, operator, call, kind_of(name)))
    return sorted(kernels, key=lambda kernel: kernel.start)


def host_kernels(results: Any) -> list[Kernel]:
    """On a CPU a kernel is one of torch's operators, or the code between those in a compiled graph or a custom op."""
    origin = results.trace_start_ns()

    def kernel(name: str, start: int, end: int, operator: Any) -> Kernel:
        launcher = (operator.name, operator.correlation_id) if operator else (None, None)
        return Kernel(name, (start - origin) * NANOSECOND, (end - start) * NANOSECOND, *launcher)

    def walk(event: Any, outer: Any, own_code: str | None) -> Iterator[Kernel]:
        is_operator = _has_own_kernel(event.name)
        operator = outer or (event if is_operator else None)
        if (is_operator and event.name.startswith(("aten::", "c10d::"))) or event.name.startswith("gloo:"):
            yield kernel(event.name, event.start_time_ns, event.end_time_ns, operator)
            return
        if is_operator or event.name.startswith(COMPILED_CALL):
            own_code = event.name if is_operator else GENERATED_CODE
        reached = event.start_time_ns
        for child in _calls(event.children):
            if own_code:
                yield kernel(own_code, reached, child.start_time_ns, operator)
            yield from walk(child, operator, own_code)
            reached = child.end_time_ns
        if own_code:
            yield kernel(own_code, reached, event.end_time_ns, operator)

    kernels = (kernel for root in _calls(results.experimental_event_tree()) for kernel in walk(root, None, None))
    return sorted((kernel for kernel in kernels if kernel.seconds > 0), key=lambda kernel: kernel.start)


def _calls(events: Iterable[Any]) -> list[Any]:
    return [event for event in events if event.tag == _EventType.TorchOp]


def _launchers(events: Iterable[Any], outer: tuple[str, int] | None = None) -> Iterator[tuple[int, tuple[str, int]]]:
    """For each host event inside an operator, the outermost such operator and its call."""
    for event in _calls(events):
        launcher = outer or ((event.name, event.correlation_id) if _has_own_kernel(event.name) else None)
        if launcher:
            yield event.correlation_id, launcher
        yield from _launchers(event.children, launcher)


@cache
def _has_own_kernel(name: str) -> bool:
    """Whether a FLOP count sees this operator: `aten::addmm`, but not `aten::linear`, which only calls others."""
    schemas = torch._C._jit_get_schemas_for_operator(name) if name.count("::") == 1 else []
    if not schemas:
        return False
    overload = min(schemas, key=lambda schema: (schema.is_mutable, len(schema.overload_name))).overload_name
    full_name = f"{name}.{overload}" if overload else name
    if not torch._C._dispatch_has_kernel(full_name):  # a TorchScript overload for plain numbers
        return True
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(full_name, "CPU") or not has_kernel(full_name, "CompositeImplicitAutograd")
