"""Builds our Triton kernels side by side. Triton would build each at its first launch, one after another.

A rehearsal runs the code that launches them, and launches none. Forked processes build those that Triton's cache on
disk lacks, while this one goes on. Threads would not do, since most of a build is Python.
"""

import gc
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from runner.undo import UndoLog

BUILD = "_do_compile"
"""The method of Triton 3.5 and later that builds a kernel. Without it, nothing is built ahead."""
MOST_SECONDS = 60
LEAST_CORES = 4

Build = Callable[[], Any]
_building: dict[tuple[object, object], BaseProcess] = {}


class _NotOnDiskError(Exception):
    pass


def builds_ahead(device: torch.device) -> bool:
    """Other vendors' compilers call their driver, which a forked process must not."""
    can_fork = device.type == "cuda" and not multiprocessing.current_process().daemon
    return (
        can_fork and len(os.sched_getaffinity(0)) >= LEAST_CORES and hasattr(import_module("triton").JITFunction, BUILD)
    )


@contextmanager
def rehearsal() -> Iterator[None]:
    """The block's results are undefined, so nothing in it may index by a kernel's output. Its errors are dropped."""
    jit = import_module("triton").JITFunction
    run, build, missing = jit.run, getattr(jit, BUILD), dict[tuple[object, object], Build]()

    def run_nothing(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(kernel):
            return run(kernel, *args, **kwargs)
        run(kernel, *args, **kwargs | {"warmup": True})
        return None

    def load_or_note(kernel: Any, key: object, *args: Any, **kwargs: Any) -> Any:
        built = partial(build, kernel, key, *args, **kwargs)
        if not _is_ours(kernel):
            return built()
        if (kernel, key) not in _building | missing and not _load(kernel, built):
            missing[kernel, key] = built
        return None

    with UndoLog() as undo, suppress(Exception):
        undo.set_attribute(jit, "run", run_nothing)
        undo.set_attribute(jit, BUILD, load_or_note)
        yield
    if missing:
        # A fork of a large process is slow, so this one makes only the first.
        child = multiprocessing.get_context("fork").Process(target=_build_all, args=([*missing.values()],), daemon=True)
        with warnings.catch_warnings(action="ignore"):
            child.start()
        _building.update(dict.fromkeys(missing, child))


def _is_ours(kernel: Any) -> bool:
    return bool(kernel.__module__.startswith("runner."))


def _load(kernel: Any, build: Build) -> bool:
    """Triton asks for a kernel's IR only if its cache lacks the kernel."""

    def refuse(*_: Any) -> None:
        raise _NotOnDiskError

    with UndoLog() as undo, suppress(_NotOnDiskError):
        undo.set_attribute(kernel.ASTSource, "make_ir", refuse)
        build()
        return True
    return False


def _build_all(builds: list[Build]) -> None:
    try:
        # A collection would copy every page of the job that holds an object.
        gc.disable()
        others: list[int] = []
        while len(builds) > 1:
            half = len(builds) // 2
            if other := os.fork():
                builds, others = builds[:half], [*others, other]
            else:
                builds, others = builds[half:], []
        with suppress(Exception):
            kernel = builds[0]()
            # Triton compiles a C launcher for each signature.
            import_module("triton").runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
        for other in others:
            os.waitpid(other, 0)
    finally:
        # None of the job's handlers may run here. A build that failed fails again in the job, and shows its error.
        os._exit(0)


@contextmanager
def awaiting_builds() -> Iterator[None]:
    """In the block, a kernel that is being built is waited for at its launch."""
    with UndoLog() as undo:
        if _building:
            jit = import_module("triton").JITFunction
            build = getattr(jit, BUILD)

            def wait_and_load(kernel: Any, key: object, *args: Any, **kwargs: Any) -> Any:
                if child := _building.pop((kernel, key), None):
                    child.join(MOST_SECONDS)
                    child.kill()
                return build(kernel, key, *args, **kwargs)

            undo.set_attribute(jit, BUILD, wait_and_load)
        yield
