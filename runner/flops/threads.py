"""A dispatch mode holds on one thread only. This hands it to the threads that the step starts or gives work to."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from runner.flops.calls import STATE
from runner.undo import UndoLog

Function = Callable[..., Any]


@dataclass
class _ForTheStep:
    """A method that only the step's threads find. Any other thread finds the original."""

    original: Function
    ours: Function

    def __get__(self, instance: object, owner: type) -> Any:
        return (self.ours if STATE.tally else self.original).__get__(instance, owner)


def follow_threads(observed: Callable[[Function], Function], undo: UndoLog) -> None:
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start_observed(thread: threading.Thread) -> None:
        if STATE.tally:
            thread.run = partial(_run_once, thread, observed(thread.run))  # type: ignore[method-assign]
        start(thread)

    def submit_observed(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = observed(function) if STATE.tally else function
        with UndoLog() as hidden:
            hidden.set_attribute(STATE, "tally", None)  # The pool's threads outlive the step.
            return submit(pool, function, *args, **kwargs)

    undo.set_attribute(threading.Thread, "start", _ForTheStep(start, start_observed))
    undo.set_attribute(ThreadPoolExecutor, "submit", _ForTheStep(submit, submit_observed))


def _run_once(thread: threading.Thread, run: Callable[[], None]) -> None:
    del thread.run
    run()
