"""Lets kernels build while the next graph compiles. Inductor would wait for each graph's before it goes on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from runner.optimize.compile.timeline import Timeline
from runner.torch_private import compiler as internals
from runner.torch_private.intercept import Arguments, Once, Proceed, intercept
from runner.undo import UndoLog


@dataclass
class _Building:
    """Stands among a generated module's globals until it is first called. Then the kernel itself takes its place."""

    future: Any
    timeline: Timeline
    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)

    def finish(self) -> Callable[..., Any]:
        with self.timeline.phase("kernels"):
            kernel: Callable[..., Any] = self.future.result()
        for scope, name in self.places:
            scope[name] = kernel
        return kernel

    def __call__(self, *args: Any) -> Any:
        return self.finish()(*args)


@contextmanager
def building_in_background(timeline: Timeline) -> Iterator[None]:
    """Every kernel is built and in its place once the block ends, so none of this is timed later."""
    started: list[_Building] = []

    def start_building(arguments: Arguments, proceed: Proceed) -> Any:
        future = proceed()
        if not isinstance(future, internals.CodeCacheFuture) or internals.needs_kernels_at_once():
            return future
        started.append(_Building(future, timeline))
        return started[-1]

    def wait_for_the_others(arguments: Arguments, proceed: Proceed) -> None:
        for name, value in arguments["scope"].items():
            if isinstance(value, _Building):
                value.places.append((arguments["scope"], name))
        proceed()

    with UndoLog() as undo:
        arounds = {"cpp_build": start_building, "kernel_wait": wait_for_the_others}
        intercept("building C++ kernels in the background", arounds, undo)
        yield
    for kernel in started:
        kernel.finish()


class _Awaited:
    """Stands for a Triton kernel among a generated module's globals, until anything of it is read."""

    def __init__(self, wait: Once, scope: dict[str, Any], name: str) -> None:
        self._parts = wait, scope, name

    def __getattr__(self, attribute: str) -> Any:
        wait, scope, name = self._parts
        wait()
        return getattr(scope[name], attribute)


@contextmanager
def waiting_at_the_end() -> Iterator[None]:
    """For a GPU's graphs. Their Triton kernels are built and in their places once the block ends."""
    waits: list[Once] = []

    def put_off(arguments: Arguments, proceed: Proceed) -> None:
        scope = arguments["scope"]
        futures = {name: each for name, each in scope.items() if isinstance(each, internals.CodeCacheFuture)}
        if internals.needs_kernels_at_once() or not all(name.startswith("triton_") for name in futures):
            proceed()
            return
        waits.append(wait := Once(lambda: (scope.update(futures), proceed())))
        scope.update({name: _Awaited(wait, scope, name) for name in futures})

    with UndoLog() as undo:
        intercept("building Triton kernels in the background", {"kernel_wait": put_off}, undo)
        yield
    for wait in waits:
        wait()
