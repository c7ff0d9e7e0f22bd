"""Errors that users read as one message, with no traceback, and the checks that raise them."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Literal

MOST_NAMES_LISTED = 30
MOST_SUGGESTED = 6
OUR_WORDS = {"gpu": "cuda", "nvidia": "cuda", "ascend": "npu", "matmul": "mm", "gemm": "mm", "int8": "w8", "int4": "w4"}
"""For these, the nearest spelling is another thing: npu for gpu, or mul for matmul."""
OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|std::bad_alloc")
LIKELY_CAUSES = (
    "The timed code did less work than was counted. It may keep a result from an earlier call, skip work when it is "
    "compiled, use a narrower dtype or a fast convolution algorithm, or return before another stream has finished."
)
"""Of a rate that the chip cannot reach."""


class RunError(Exception):
    """The run cannot go on. The message names the cause and the way out."""

    exit_status = 1
    run_status: Literal["failed", "interrupted", "skipped"] = "failed"


class InterruptedRunError(RunError):
    exit_status = 130
    run_status = "interrupted"

    def __str__(self) -> str:
        return "Interrupted."


class InputError(RunError):
    """What the user asked for is wrong or absent."""

    exit_status = 2


class NoCompilerError(InputError):
    """Inductor can compile nothing for this device, whatever the model."""


class ImpossibleError(InputError):
    """Settings that are each right but cannot go together, such as fp8 on a 910B. A sweep skips the point."""

    run_status = "skipped"


def unknown(what: str, typed: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    by_lower_case = {name.lower(): name for name in known}
    names = sorted(by_lower_case.values())
    message = f"Unknown {what} '{typed}'."
    if nearest := [f"'{by_lower_case[name]}'" for name in _nearest(str(typed).lower(), by_lower_case)]:
        message += f" Did you mean {' or '.join(nearest)}?"
    if 0 < len(names) <= MOST_NAMES_LISTED:
        message += f" Choose from: {', '.join(names)}."
    return InputError(message)


def _nearest(typed: str, known: Collection[str]) -> list[str]:
    """A family's name, such as h100, stands for its members, however near another name is."""
    if OUR_WORDS.get(typed) in known:
        return [OUR_WORDS[typed]]
    members = sorted((name for name in sorted(known) if name.startswith(typed)), key=len)
    return members if 0 < len(members) <= MOST_SUGGESTED else get_close_matches(typed, known, n=1, cutoff=0.5)


def require_choice(key: str, value: object, choices: Iterable[str]) -> None:
    names = list(choices)
    if value not in names:
        raise unknown(key, value, names)


def require_range(key: str, value: float | None, least: float, most: float) -> None:
    """None passes: it means that the setting is left to us."""
    if value is not None and not least <= value <= most:
        raise InputError(f"{key} must be from {least:,} to {most:,}, not {value:,}.")


def is_out_of_memory(error: Exception) -> bool:
    """By the message, since a CPU's allocator raises a plain RuntimeError and compilers wrap what they catch."""
    return isinstance(error, MemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def is_too_large(reason: str) -> bool:
    """Whether a case failed for lack of memory, before it was built or after."""
    return bool(re.search(r"out of memory|GiB free", reason, re.IGNORECASE))


def first_cause(error: BaseException) -> str:
    """In one line. torch wraps the error of an extension or a compiler in one that names no cause."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return describe(error).partition("\n")[0]


def describe(error: BaseException) -> str:
    """Our own errors speak for themselves; any other needs its type."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}".removesuffix(": ")
