"""Notices compiling, which must never be timed. Code that has not imported Dynamo has compiled nothing."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from runner.errors import RunError

WAY_OUT = "TORCH_LOGS=recompiles shows the cause."


def _counter(group: str) -> Counter[str]:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters.get(group, Counter()) if dynamo else Counter()


def _compiles() -> int:
    return _counter("frames")["total"] + _counter("stats")["unique_graphs"] + _counter("aot_autograd")["total"]


def _limits_hit() -> int:
    return sum(count for message, count in _counter("unimplemented").items() if "recompile limit" in message)


@contextmanager
def forbid_compiling() -> Iterator[None]:
    before = _compiles()
    yield
    if _compiles() != before:
        raise RunError(f"torch.compile recompiled during timing, so the samples are void. {WAY_OUT}")


@contextmanager
def forbid_giving_up() -> Iterator[None]:
    """A warm-up may compile. One that reaches Dynamo's limit leaves eager code to be timed as compiled."""
    before = _limits_hit()
    yield
    if _limits_hit() > before:
        raise RunError(f"torch.compile recompiled at every call until it hit its recompile limit. {WAY_OUT}")
