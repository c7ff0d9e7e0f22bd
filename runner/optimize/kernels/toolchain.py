"""Starts Triton up beside other work. Its first build hashes a large library, and compiles C to reach the driver."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from threading import Thread

import torch

_started: list[Thread] = []


def start_triton() -> None:
    """Where there is an NVIDIA GPU. What fails here fails again at its use, and shows its error."""
    if not _started and torch.cuda.is_available() and find_spec("triton"):
        triton = import_module("triton")
        jobs = (lambda: triton.runtime.driver.active, lambda: triton.runtime.cache.triton_key())
        _started.extend(Thread(target=_quietly, args=(job,), name="mfu-runner: Triton's start") for job in jobs)
        for thread in _started:
            thread.start()


def wait_for_triton() -> None:
    for thread in _started:
        thread.join()


def _quietly(job: Callable[[], object]) -> None:
    with suppress(Exception):
        job()
