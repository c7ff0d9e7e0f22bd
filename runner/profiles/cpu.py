"""On a CPU a kernel is one of torch's operators, or the code between those in a compiled graph or a custom op."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from runner.profiles.events import NO_LAUNCHER, HostEvent, Kernel
from runner.torch_private import profiler

COMPILED_CALL = "## Call CompiledFxGraph"
GENERATED_CODE = "generated code"


def record(work: Callable[[], object], trace: Path | None) -> list[Kernel]:
    return kernels_in(profiler.host_events(profiler.record(work, trace), HostEvent))


def kernels_in(roots: Sequence[HostEvent]) -> list[Kernel]:
    origin = min((root.start_ns for root in roots), default=0)

    def kernel(name: str, start_ns: int, end_ns: int, operator: HostEvent | None) -> Kernel:
        launcher = (operator.name, operator.id) if operator else NO_LAUNCHER
        return Kernel(name, (start_ns - origin) / 1e9, (end_ns - start_ns) / 1e9, *launcher)

    def walk(event: HostEvent, outer: HostEvent | None, own_code: str | None) -> Iterator[Kernel]:
        is_operator = profiler.has_own_kernel(event.name)
        operator = outer or (event if is_operator else None)
        if (is_operator and event.name.startswith(("aten::", "c10d::"))) or event.name.startswith("gloo:"):
            yield kernel(event.name, event.start_ns, event.end_ns, operator)
            return
        if is_operator or event.name.startswith(COMPILED_CALL):
            own_code = event.name if is_operator else GENERATED_CODE
        reached = event.start_ns
        for child in event.children:
            if own_code:
                yield kernel(own_code, reached, child.start_ns, operator)
            yield from walk(child, operator, own_code)
            reached = child.end_ns
        if own_code:
            yield kernel(own_code, reached, event.end_ns, operator)

    return [kernel for root in roots for kernel in walk(root, None, None) if kernel.seconds > 0]
