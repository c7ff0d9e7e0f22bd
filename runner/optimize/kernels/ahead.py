"""Builds our Triton kernels side by side. Triton would build each at its first launch, one after another.

A rehearsal runs the code that launches them. A kernel that is not built yet is skipped, and a forked process builds it
into Triton's cache on disk. Threads would not do, since most of a build is Python.
"""

import multiprocessing
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from runner.undo import UndoLog

BUILD = "_do_compile"
"""The method of Triton 3.5 and later that builds a kernel. Without it, nothing is built ahead."""
MOST_SECONDS = 60
LEAST_CORES = 4

_building: dict[tuple[object, object], BaseProcess] = {}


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
    build = getattr(jit, BUILD)

    def build_elsewhere(kernel: Any, key: object, *args: Any, **kwargs: Any) -> Any:
        if not kernel.__module__.startswith("runner."):
            return build(kernel, key, *args, **kwargs)
        if (kernel, key) not in _building:
            child = multiprocessing.get_context("fork").Process(
                target=_build, args=(lambda: build(kernel, key, *args, **kwargs),), daemon=True
            )
            with warnings.catch_warnings(action="ignore"):
                child.start()
            _building[kernel, key] = child
        return None

    with UndoLog() as undo, suppress(Exception):
        undo.set_attribute(jit, BUILD, build_elsewhere)
        yield


def _build(build: Any) -> None:
    try:
        kernel = build()
        # Triton compiles a C launcher for each signature.
        import_module("triton").runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
    finally:
        # None of the job's handlers may run here. A build that failed fails again in the job, and shows its error.
        os._exit(0)


def wait_for_builds() -> None:
    deadline = time.monotonic() + MOST_SECONDS
    while _building:
        _, child = _building.popitem()
        child.join(max(0, deadline - time.monotonic()))
        child.kill()
