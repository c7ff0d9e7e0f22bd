"""A mark in the profile for each line of the model's code that runs. It is for an untimed step."""

import re
import sys
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from linecache import getline, getlines
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn

import runner
from runner.errors import describe
from runner.profiles.kinds import CPP_KERNEL
from runner.profiles.owners import LINE_MARK, MODULE_RANGE, Stack, range_name
from runner.torch_private import UNAVAILABLE, optional, taps
from runner.torch_private import modules as internals
from runner.torch_private.intercept import Arguments, Proceed, intercept
from runner.undo import UndoLog

FEATURE = "time by source line"
MACHINERY = sys.stdlib_module_names - {"__main__"} | {"torch", "torch_npu", "triton", "numpy", "runner"}
MOST_MARKS, MOST_LINES_OF_A_CALL = 100_000, 2000
"""Past these, as in a loop of plain Python, kernels have no line."""
MODULE_CALL = nn.Module.__call__.__code__
OUR_FOLDER = f"{Path(runner.__file__).parent}/"
FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n {4}(.*)')


@contextmanager
def marking_lines(stacks: dict[str, Stack], paths: Mapping[nn.Module, str] | None = None) -> Iterator[None]:
    """`stacks` gets the calls that led to each mark. A debugger's or a coverage tool's tracing is left alone.

    Each module in `paths` gets a range too. That needs no hook, on which compiled code would guard.
    """
    with ExitStack() as ending, UndoLog() as undo:
        with optional(FEATURE):
            if sys.gettrace() is None:
                tracer = _Tracer(stacks, {id(module): path for module, path in (paths or {}).items()})
                if internals.has_inductor():
                    intercept(FEATURE, {"graph_call": tracer.in_any_thread}, undo)
                ending.callback(tracer.stop)
                tracer.start()
        yield


class _Place(threading.local):
    stack: Stack = ()
    kernel: Any = None


class _Tracer:
    def __init__(self, stacks: dict[str, Stack], paths: dict[int, str]) -> None:
        self._stacks, self._paths = stacks, paths
        self._open_modules: dict[int, Any] = {}
        self._on_return = self._harmless(self._after_module)
        self._names: dict[Stack, str] = {(): LINE_MARK}
        self._range, self._line_maps = internals.quick_range(), internals.line_maps()
        self._place, self._marks_left = _Place(), MOST_MARKS
        self._is_followed: dict[tuple[str, str], bool] = {}
        self._on_call, self._on_line = self._harmless(self._call), self._harmless(self._line)

    def _harmless(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Python would raise our fault in the traced code."""

        def call(*args: Any) -> Any:
            try:
                return function(*args)
            except Exception as error:
                UNAVAILABLE[FEATURE] = describe(error)
                self.stop()
                return None

        return taps.unseen_by_dynamo(call)

    def start(self) -> None:
        """A job's own loop is running already."""
        frame: FrameType | None = sys._getframe()
        while frame:
            frame.f_trace = self._call(frame) if frame.f_code is not MODULE_CALL else None
            frame = frame.f_back
        sys.settrace(self._on_call)

    def stop(self) -> None:
        """In another thread than the traced one, that one stops at its next call."""
        self._marks_left = 0
        if sys.gettrace() is self._on_call:
            sys.settrace(None)
            while self._open_modules:
                self._open_modules.popitem()[1].__exit__(None, None, None)

    def in_any_thread(self, _: Arguments, proceed: Proceed) -> Any:
        """An accelerator's backward pass has a thread of its own."""
        if sys.gettrace() is not None:
            return proceed()
        sys.settrace(self._on_call)
        try:
            return proceed()
        finally:
            sys.settrace(None)

    def _call(self, frame: FrameType, *_: object) -> Callable[..., Any] | None:
        if self._marks_left <= 0:
            self.stop()
            return None
        if frame.f_code is MODULE_CALL and self._paths:
            return self._before_module(frame)
        key = frame.f_code.co_filename, frame.f_code.co_name
        if (is_followed := self._is_followed.get(key)) is None:
            is_followed = self._is_followed[key] = _is_the_models(frame) or self._is_generated(key[0])
        return partial(self._on_line, self._place.stack, [MOST_LINES_OF_A_CALL]) if is_followed else None

    def _before_module(self, frame: FrameType) -> Callable[..., Any] | None:
        if not (path := self._paths.get(id(frame.f_locals.get("self")))):
            return None
        frame.f_trace_lines = False
        self._open_modules[id(frame)] = opened = self._range(range_name(MODULE_RANGE, path))
        opened.__enter__()
        return self._on_return

    def _after_module(self, frame: FrameType, event: str, _: object) -> None:
        if event == "return" and (opened := self._open_modules.pop(id(frame), None)):
            opened.__exit__(None, None, None)

    def _line(self, outer: Stack, lines_left: list[int], frame: FrameType, event: str, _: object) -> None:
        place, file, line = self._place, frame.f_code.co_filename, frame.f_lineno or 0
        is_generated = self._is_generated(file)
        if is_generated and place.kernel:
            place.kernel = place.kernel.__exit__(None, None, None)
        lines_left[0] -= not is_generated
        if event == "return" or lines_left[0] <= 0:
            frame.f_trace_lines = event == "return"
            self._mark(outer)
        elif not is_generated:
            self._mark((*outer, (file, line)))
        elif event == "line":
            kernel = CPP_KERNEL.match(getline(file, line).lstrip())
            # Inductor writes a C++ kernel's call only once it has moved on to the next operator's source.
            starts, traces = self._line_maps[file]
            position = bisect_right(starts, line - bool(kernel))
            self._mark(_stack_in(traces[position - 1] or "") if position else outer)
            if kernel and self._marks_left > 0:
                place.kernel = self._range(kernel[0])
                place.kernel.__enter__()

    def _is_generated(self, file: str) -> bool:
        return bool(self._line_maps.get(file))

    def _mark(self, stack: Stack) -> None:
        if stack == self._place.stack or self._marks_left <= 0:
            return
        self._marks_left -= 1
        self._place.stack = stack = stack if self._marks_left else ()
        if (name := self._names.get(stack)) is None:
            mark = f"{stack[-1][0]}:{stack[-1][1]} #{len(self._names)}"
            name, self._stacks[mark] = self._names.setdefault(stack, range_name(LINE_MARK, mark)), stack
        with self._range(name):
            pass


@lru_cache(maxsize=4096)
def _stack_in(trace: str) -> Stack:
    """It ends in the model's code, unless a forward pass of ours stands in for all of that."""
    stack = [(file, now) for file, line, text in FRAME.findall(trace) if (now := _moved(file, int(line), text))]
    models = [frame for frame in stack if not frame[0].startswith(OUR_FOLDER)]
    return tuple(models or [frame for frame in stack if "/ops/" not in frame[0].removeprefix(OUR_FOLDER)][-1:])


def _moved(file: str, line: int, text: str) -> int | None:
    """Cached code has the numbers of the file as it was when first compiled, so the nearest such text is taken."""
    alike = (number for number, each in enumerate(getlines(file), 1) if each.strip() == text.strip())
    return min(alike, key=lambda number: abs(number - line), default=None)


def _is_the_models(frame: FrameType) -> bool:
    """Special methods, such as a config's `__getattribute__`, are many and seldom launch a kernel.

    Code with no module is a wrapper that torch generated.
    """
    code, package = frame.f_code, str(frame.f_globals.get("__name__", "torch")).partition(".")[0]
    is_special = code.co_name.startswith("__") and code.co_name != "__call__"
    return not (package in MACHINERY or is_special or code.co_filename.startswith("<"))
