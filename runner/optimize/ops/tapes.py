"""Runs an op's kernel without its Python, which takes the host longer than the launches themselves.

A tape is a generated function, with a line for each tensor that one call allocated, each of torch's operators that it
ran, and each Triton kernel that it launched. It serves later calls with the same sizes, strides and numbers. A call
that reads a value on the host, or any tensor but its arguments, gets no tape.
"""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.optimize.kernels.raw_calls import RawCall, watch_launches
from runner.tensors import span_of, tensors_in
from runner.torch_private import dispatch, launches
from runner.undo import UndoLog

MOST_TAPES = 2048
"""Of one op. Each is a few kilobytes."""
ALIGNMENT = 16
"""Triton builds another kernel for an address that is not a multiple of it."""
ALLOCATING = ("aten::empty", "aten::empty_like", "aten::empty_strided", "aten::new_empty", "aten::new_empty_strided")
REPEATABLE = ("aten::", "prims::", "inductor::")
"""Another library's operator may return a size that depends on values."""
UNREPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view}
NUMBERS, SEQUENCES = {int, float, bool, type(None)}, (list, tuple)

Tape = Callable[..., Any]
"""Of a list of a call's tensors, which it empties. If they do not fit it, it does nothing and gives None."""

INLINED: dict[str, Callable[..., Any]] = {}
"""By an op's name, the kernel that a tape around the op records in its place."""

_recording = threading.Lock()


class _NoTapeError(Exception):
    pass


class Shelf(dict[object, Tape | None]):
    """The tapes of one function, by their keys. None stands for a call that no tape can repeat."""

    def __init__(self) -> None:
        self._seen: set[object] = set()

    def wants(self, key: object) -> bool:
        """Not the first call with a key, which builds and tunes the kernels, and may be the only one."""
        if len(self._seen) >= MOST_TAPES:
            self.clear()
            self._seen.clear()
        was_seen = key in self._seen
        self._seen.add(key)
        return was_seen and key not in self

    def record(self, key: object, recorder: "Recorder", call: Callable[[], Any]) -> Any:
        # Recording replaces a method of Triton's, so one thread does it at a time.
        if not _recording.acquire(blocking=False):
            return call()
        try:
            result = recorder.record(call)
        finally:
            _recording.release()
        if not recorder.was_rehearsal:
            self[key] = recorder.tape_for(result)
        return result


class Tapes:
    """Those of an op's kernel. It must depend on nothing but its arguments, and pass no address as a number."""

    def __init__(self, kernel: Callable[..., Any], device_type: str = "cuda") -> None:
        self._kernel, self._device_type, self._tapes = kernel, device_type, Shelf()

    def __call__(self, *args: Any) -> Any:
        tensors: list[Tensor] = []
        key = _described(args, tensors)
        if (tape := self._tapes.get(key)) and (result := tape(tensors)) is not None:
            return result
        if self._tapes.wants(key) and {each.device.type for each in tensors} == {self._device_type}:
            return self._tapes.record(key, Recorder(tensors), partial(self._kernel, *args))
        return self._kernel(*args)

    def play(self, args: Sequence[Any]) -> Any:
        """None where no tape fits these arguments, which may be of any kind."""
        tensors: list[Tensor] = []
        try:
            tape = self._tapes.get(_described(args, tensors))
        except (TypeError, RuntimeError):
            return None
        return tape and tape(tensors)


def _described(values: Sequence[Any], tensors: list[Tensor]) -> tuple[object, ...]:
    parts: list[object] = []
    for each in values:
        kind = type(each)
        if kind is Tensor or kind is nn.Parameter:
            tensors.append(each)
            parts += (each.shape, each.stride(), each.dtype, each.get_device(), each.data_ptr() % ALIGNMENT)
        elif kind in NUMBERS:
            parts.append(each)
        elif isinstance(each, SEQUENCES):
            parts.append(_described(each, tensors))
        else:
            parts.append(kind if isinstance(each, Tensor) else each)
    return tuple(parts)


class _Place(NamedTuple):
    start: int
    end: int
    layout: tuple[Any, ...]


NOWHERE = _Place(0, 0, ())


class Recorder:
    """Writes the tape's source. `t0`, `t1`... are the arguments and then the new tensors. `c0`... are constants."""

    def __init__(self, arguments: list[Any]) -> None:
        """An argument that is no tensor must be the same in each call."""
        self._places = [_place_of(each) if isinstance(each, Tensor) else NOWHERE for each in arguments]
        self._count, self._device_type = len(arguments), next(each.layout[-1] for each in self._places if each.layout)
        self._guards: list[str] = []
        self._lines: list[str] = []
        self._constants: list[object] = []
        self._last_use: dict[int, int] = {}
        self._is_whole, self.was_rehearsal = True, False

    def guard_layouts(self) -> None:
        """For a tape whose key does not describe the tensors."""
        check = self._constant(launches.check_layout())
        given = [(slot, place) for slot, place in enumerate(self._places[: self._count]) if place.layout]
        self._guards += [
            "try:",
            *(
                f" {check}(t{at}, {', '.join(self._constant(tuple(x)) for x in place.layout[:2])})"
                for at, place in given
            ),
            "except AssertionError: return",
            *(f"if t{at}.data_ptr() % {ALIGNMENT} != {place.start % ALIGNMENT}: return" for at, place in given),
        ]

    def note_launch(self, raw: Any) -> None:
        self.was_rehearsal |= raw is None
        self._note(self._launch, raw)

    def record(self, call: Callable[[], Any]) -> Any:
        thread = threading.get_ident()

        def launched(raw: Any) -> None:
            if threading.get_ident() == thread:
                self.note_launch(raw)

        def operate(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if kernel := INLINED.get(dispatch.name_of(op)):
                with dispatch.mode_on_this_thread(launches.mode_calling(operate)):
                    return kernel(*args, **kwargs)
            result = op(*args, **kwargs)
            # `contiguous` and `reshape` count as views, and may copy.
            if not (op.is_view and type(result) is Tensor and result.untyped_storage() is args[0].untyped_storage()):
                self._note(self._operator, op, args, kwargs, result)
            return result

        with UndoLog() as undo, dispatch.mode_on_this_thread(launches.mode_calling(operate)):
            watch_launches(launched, undo)
            return call()

    def tape_for(self, result: Any) -> Tape | None:
        self._note(lambda: f"return {self._source(result, self._view)}")
        if not self._is_whole or result is None:
            return None
        given = list(enumerate(self._places[: self._count]))
        # An address in arguments that overlap may have come from either.
        lines = [
            f"if t{j}.data_ptr() - t{i}.data_ptr() != {self._constant(b.start - a.start)}: return"
            for j, b in given
            for i, a in given[:j]
            if a.start < b.end and b.start < a.end
        ]
        lines = [*self._guards, *lines, "given.clear()"]
        for at, line in enumerate(self._lines):
            lines += [line, *(f"del t{slot}" for slot, last in self._last_use.items() if last == at)]
        return _maker(len(self._constants), self._count, tuple(lines))(*self._constants)

    def _note(self, line_of: Callable[..., str | None], *facts: Any) -> None:
        try:
            if self._is_whole and (line := line_of(*facts)):
                self._lines.append(line)
        except _NoTapeError:
            self._is_whole = False

    def _operator(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> str | None:
        results = list(result) if isinstance(result, SEQUENCES) else [] if result is None else [result]
        name, has_tensor = dispatch.name_of(op), any(type(each) is Tensor for each in results)
        # Beside tensors, an operator such as attention may return sizes.
        if UNREPEATABLE.intersection(op.tags) or not name.startswith(REPEATABLE) or (results and not has_tensor):
            raise _NoTapeError
        if name in ALLOCATING:
            return f"{self._new(result)} = {self._constant(launches.allocator_like(result))}()"
        given = {each.untyped_storage().data_ptr() for each in tensors_in((args, kwargs))} - {0}
        is_new = [isinstance(each, Tensor) and each.untyped_storage().data_ptr() not in given for each in results]
        if results and not (any(is_new) or dispatch.schema_of(op).is_mutable):
            return None
        sources = [self._source(each, self._view) for each in args]
        sources += [f"{key}={self._source(each, self._view)}" for key, each in kwargs.items()]
        call = f"{self._constant(dispatch.unwrapped_call(op))}({', '.join(sources)})"
        if not any(is_new):
            return call
        names = ", ".join(self._new(each) if new else "_" for each, new in zip(results, is_new, strict=True))
        return f"[{names}] = {call}" if isinstance(result, SEQUENCES) else f"{names} = {call}"

    def _launch(self, raw: Any) -> str:
        def argument(value: Any) -> str | None:
            if isinstance(value, RawCall):
                return f"{self._constant(value.function)}({', '.join(self._source(x, argument) for x in value.args)})"
            if not isinstance(value, Tensor):
                if hasattr(value, "data_ptr") or hasattr(value, "block_shape"):
                    raise _NoTapeError
                return None
            if not value.numel():
                return "0"
            slot, before = self._find(value)
            return f"t{slot}.data_ptr() + {self._constant(before)}" if before else f"t{slot}.data_ptr()"

        if not isinstance(raw, RawCall):
            raise _NoTapeError
        return self._source(raw, argument)

    def _source(self, value: Any, of_leaf: Callable[[Any], str | None]) -> str:
        if not isinstance(value, SEQUENCES):
            return of_leaf(value) or self._constant(value)
        inside = "".join(f"{self._source(each, of_leaf)}, " for each in value)
        return f"({inside})" if isinstance(value, tuple) else f"[{inside}]"

    def _constant(self, value: object) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def _new(self, tensor: Tensor) -> str:
        if tensor.device.type != self._device_type:
            raise _NoTapeError
        first = tensor.untyped_storage().data_ptr()
        last = first + tensor.untyped_storage().nbytes()
        # What had this memory before has been freed.
        self._places = [NOWHERE if each.start < last and first < each.end else each for each in self._places]
        self._last_use[slot := len(self._places)] = len(self._lines)
        self._places.append(_place_of(tensor))
        return f"t{slot}"

    def _find(self, tensor: Tensor) -> tuple[int, int]:
        """The tensor that holds it, and the bytes before it there."""
        start, end, _ = place = _place_of(tensor)
        same = [slot for slot in range(self._count) if self._places[slot] == place]
        for slot in same[:1] or reversed(range(len(self._places))):
            if self._places[slot].start <= start and end <= self._places[slot].end:
                self._last_use[slot] = len(self._lines)
                return slot, start - self._places[slot].start
        raise _NoTapeError

    def _view(self, value: Any) -> str | None:
        if not isinstance(value, Tensor):
            return None
        if not value.numel():
            return f"{self._constant(launches.allocator_like(value))}()"
        (slot, before), layout = self._find(value), _place_of(value).layout
        if not before and layout == self._places[slot].layout:
            return f"t{slot}"
        if layout[2:] != self._places[slot].layout[2:]:
            raise _NoTapeError
        geometry = map(self._constant, (tuple(value.shape), value.stride(), before // value.element_size()))
        return f"{self._constant(launches.reinterpreter())}(t{slot}, {', '.join(geometry)})"


def _place_of(tensor: Tensor) -> _Place:
    start, layout = tensor.data_ptr(), (tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type)
    return _Place(start, start + span_of(tensor) * tensor.element_size(), layout)


@lru_cache(maxsize=256)
def _maker(constants: int, arguments: int, lines: tuple[str, ...]) -> Callable[..., Tape]:
    """Sizes are constants, so tapes of other sizes share this code."""
    outer, inner = (", ".join(f"{letter}{at}" for at in range(n)) for letter, n in (("c", constants), ("t", arguments)))
    scope: dict[str, Callable[..., Tape]] = {}
    exec(
        "\n  ".join([f"def make({outer}):\n def tape(given):", f"[{inner}] = given", *lines]) + "\n return tape", scope
    )
    return scope["make"]
