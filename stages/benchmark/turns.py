"""A case's part in the turns that the points of a sweep take."""

import multiprocessing
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil

from runner.pipeline import Run
from runner.timing.turns import Turns


@contextmanager
def taking_turns(run: Run, lock: ExitStack) -> Iterator[Turns | None]:
    """`lock` holds the device, and lets it go between turns.

    Two processes on one accelerator would each have less of its memory, and some chips admit only one. A data
    loader's workers would load ahead during the others' turns.
    """
    if not (pass_turn := run.pass_turn) or run.device.is_accelerator or multiprocessing.active_children():
        yield None
        return
    held = psutil.Process().memory_full_info().uss
    share_of_memory = held / (held + run.device.free_memory())

    def wait(wish: str) -> str | None:
        lock.close()
        meeting = pass_turn(wish, share_of_memory)
        lock.enter_context(run.alone_on_device())
        return meeting

    yield (turns := Turns(lambda: wait("meet"), lambda: wait("sample")))
    if turns.meeting:
        wait("finish")
