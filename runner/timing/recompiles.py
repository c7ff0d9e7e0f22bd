"""Notices compiling, which must never be timed."""

from collections.abc import Iterator
from contextlib import contextmanager

from runner.errors import RunError
from runner.torch_private.process import compile_counts

WAY_OUT = "TORCH_LOGS=recompiles shows the cause."


@contextmanager
def forbid_compiling() -> Iterator[None]:
    before = compile_counts().compiles
    yield
    if compile_counts().compiles != before:
        raise RunError(f"torch.compile recompiled during timing, so the samples are not valid. {WAY_OUT}")


@contextmanager
def forbid_giving_up() -> Iterator[None]:
    """A warm-up may compile. One that reaches Dynamo's limit leaves eager code to be timed as compiled."""
    before = compile_counts().limits_hit
    yield
    if compile_counts().limits_hit > before:
        raise RunError(f"torch.compile recompiled at every call until it hit its recompile limit. {WAY_OUT}")
