"""Python's cycle collector walks every live object, and torch and transformers bring a million."""

import gc
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from runner.undo import UndoLog

FROZEN_BY_PYTHON = 1000
"""Python 3.12 begins with a few hundred."""
_FROZEN_FOR_GOOD = threading.Event()


@contextmanager
def collections_paused() -> Iterator[None]:
    """For work that makes many lasting objects and little garbage, such as importing or parsing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def freeze() -> None:
    """From now on, collections pass over all that exists now."""
    gc.freeze()
    _FROZEN_FOR_GOOD.set()


@contextmanager
def frozen_afterwards(undo: UndoLog) -> Iterator[None]:
    """For imports in a caller's process: `freeze` at the block's end, until `undo` unwinds."""
    # What is frozen stays so. Counting it is slow, and would copy a forked worker's pages.
    if _FROZEN_FOR_GOOD.is_set() or gc.get_freeze_count() > FROZEN_BY_PYTHON:
        yield
        return
    gc.collect()
    with collections_paused():
        yield
        undo.defer("the frozen objects", gc.unfreeze)
        gc.freeze()


def full_collections_paused() -> AbstractContextManager[None]:
    """Young garbage, which may hold tensors, is still found at once."""
    return _thresholds(*gc.get_threshold()[:2], 2**30)


def collections_rare() -> AbstractContextManager[None]:
    """For work that makes millions of small objects, as compiling does."""
    return _thresholds(200_000, 20, 20)


@contextmanager
def _thresholds(*thresholds: int) -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(*thresholds)
    try:
        yield
    finally:
        gc.set_threshold(*before)
