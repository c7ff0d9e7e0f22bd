"""Runs an op's kernel without its Python, which takes the host longer than the launches themselves.

A tape lists what one call allocated, which of torch's operators it ran, and which Triton kernels it launched. A later
call with the same sizes, strides and numbers repeats that on its own tensors. A call that reads a value on the host, or
any tensor but its arguments, gets no tape.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.tensors import span_of, tensors_in
from runner.torch_private import dispatch, launches
from runner.undo import UndoLog

MOST_TAPES = 2048
"""Of one op. Each is a few kilobytes."""
ALIGNMENT = 16
"""Triton builds another kernel for an address that is not a multiple of it."""
ALLOCATING = ("aten::empty", "aten::empty_like", "aten::empty_strided", "aten::new_empty", "aten::new_empty_strided")
UNREPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view}
PLAIN_TENSORS, SEQUENCES = (Tensor, nn.Parameter), (list, tuple)

Getter = Callable[[list[Any]], Any]
"""Finds a value from the tensors of a call: its arguments, and then those that it has made so far."""

_recording = threading.Lock()


class _NoTapeError(Exception):
    pass


class Tapes:
    """Those of one kernel. It must depend on nothing but its arguments."""

    def __init__(self, kernel: Callable[..., Any], device_type: str = "cuda") -> None:
        self._kernel, self._device_type = kernel, device_type
        self._tapes: dict[object, _Tape | None] = {}
        self._seen: set[object] = set()

    def __call__(self, *args: Any) -> Any:
        tensors: list[Any] = []
        key = _described(args, tensors)
        if tape := self._tapes.get(key):
            return tape.play(tensors) if tape.fits(tensors) else self._kernel(*args)
        if key in self._tapes or not tensors or any(each.device.type != self._device_type for each in tensors):
            return self._kernel(*args)
        if len(self._seen) >= MOST_TAPES:
            self._tapes, self._seen = {}, set()
        # The first call builds the kernels, and may be the only one.
        if key not in self._seen or not _recording.acquire(blocking=False):
            self._seen.add(key)
            return self._kernel(*args)
        try:
            result, self._tapes[key] = _Recorder(tensors).record(partial(self._kernel, *args))
        finally:
            _recording.release()
        return result

    def play(self, args: Sequence[Any]) -> Any:
        """None where no tape fits these arguments, which may be of any kind."""
        tensors: list[Any] = []
        try:
            tape = self._tapes.get(_described(args, tensors))
        except (TypeError, RuntimeError):
            return None
        return tape.play(tensors) if tape and tape.fits(tensors) else None


def _described(values: Sequence[Any], tensors: list[Tensor]) -> tuple[object, ...]:
    parts: list[object] = []
    for each in values:
        if type(each) in PLAIN_TENSORS:
            tensors.append(each)
            parts.append((each.shape, each.stride(), each.dtype, each.get_device(), each.data_ptr() % ALIGNMENT))
        elif isinstance(each, SEQUENCES):
            parts.append(_described(each, tensors))
        else:
            parts.append(type(each) if isinstance(each, Tensor) else each)
    return tuple(parts)


class _Tape(NamedTuple):
    steps: list[tuple[Callable[[list[Any]], object], list[int]]]
    """Each with the tensors that nothing needs after it."""
    result: Getter
    ties: list[tuple[int, int, int]]
    """Arguments that overlapped, and how far apart they began. An address in them may have come from either."""

    def fits(self, tensors: list[Tensor]) -> bool:
        for first, second, apart in self.ties:
            if tensors[second].data_ptr() - tensors[first].data_ptr() != apart:
                return False
        return True

    def play(self, tensors: list[Any]) -> Any:
        for step, dead in self.steps:
            step(tensors)
            for slot in dead:
                tensors[slot] = None
        return self.result(tensors)


class _Place(NamedTuple):
    start: int
    end: int
    layout: tuple[object, ...]


class _Address(int):
    """What Triton needs of a descriptor's tensor."""

    data_ptr = int.__int__


class _Recorder:
    def __init__(self, arguments: list[Tensor]) -> None:
        self._places, self._count = list(map(_place_of, arguments)), len(arguments)
        self._steps: list[Callable[[list[Any]], object]] = []
        self._last_use: dict[int, int] = {}
        self._thread, self._is_whole = threading.get_ident(), True

    def record(self, call: Callable[[], Any]) -> tuple[Any, _Tape | None]:
        jit = import_module("triton").JITFunction
        run = jit.run

        def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            built = run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            if threading.get_ident() == self._thread and not warmup:
                rest = [kwargs.get(each.name, each.default) for each in kernel.params[len(args) :]]
                self._note(self._launch, built, grid, [*args, *rest])
            return built

        def operate(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = op(*args, **kwargs)
            # `contiguous` and `reshape` count as views, and may copy.
            if not (op.is_view and type(result) is Tensor and result.untyped_storage() is args[0].untyped_storage()):
                self._note(self._operator, op, args, kwargs, result)
            return result

        with UndoLog() as undo, dispatch.mode_on_this_thread(launches.mode_calling(operate)):
            undo.set_attribute(jit, "run", launch)
            result = call()
        try:
            get_result = _getter(result, self._view)
        except _NoTapeError:
            return result, None
        given = list(enumerate(self._places[: self._count]))
        ties = [
            (i, j, b.start - a.start) for j, b in given for i, a in given[:j] if a.start < b.end and b.start < a.end
        ]
        dead = [[slot for slot, last in self._last_use.items() if last == at] for at in range(len(self._steps))]
        steps = list(zip(self._steps, dead, strict=True))
        return result, _Tape(steps, get_result, ties) if self._is_whole and get_result else None

    def _note(self, step_of: Callable[..., Any], *facts: Any) -> None:
        try:
            if self._is_whole and (step := step_of(*facts)):
                self._steps.append(step)
        except _NoTapeError:
            self._is_whole = False

    def _operator(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> object:
        results = list(result) if isinstance(result, SEQUENCES) else [] if result is None else [result]
        if UNREPEATABLE.intersection(op.tags) or not all(type(each) is Tensor for each in results):
            raise _NoTapeError
        if dispatch.name_of(op) in ALLOCATING:
            allocate = launches.allocator_like(result)
            self._add(result)
            return lambda tensors: tensors.append(allocate())
        given = {each.untyped_storage().data_ptr() for each in tensors_in((args, kwargs))} - {0}
        new = [at for at, each in enumerate(results) if each.untyped_storage().data_ptr() not in given]
        if not (new or dispatch.schema_of(op).is_mutable):
            return None
        call, names = dispatch.unwrapped_call(op), list(kwargs)
        positional, named = (_getter(list(each), self._view) for each in (args, kwargs.values()))
        # What holds no tensor stays as it is.
        fixed_args, fixed_kwargs = () if positional else args, {} if named else kwargs
        for at in new:
            self._add(results[at])

        def step(tensors: list[Any]) -> None:
            found = call(
                *(positional(tensors) if positional else fixed_args),
                **(dict(zip(names, named(tensors), strict=True)) if named else fixed_kwargs),
            )
            tensors += [(found if isinstance(found, SEQUENCES) else [found])[at] for at in new]

        return step

    def _launch(self, built: Any, grid: Any, arguments: list[Any]) -> object:
        # A rehearsal skips the kernels that are not built yet.
        if built is None or callable(grid):
            raise _NoTapeError
        driver = import_module("triton").runtime.driver.active
        stream = partial(driver.get_current_stream, driver.get_current_device())
        launcher, sizes, get = built.run, (*grid, 1, 1)[:3], _getter(arguments, self._pointer)
        if not get:
            raise _NoTapeError
        # The three Nones are the hooks of Triton's own profiler, and what they are told.
        return lambda tensors: launcher(
            *sizes, stream(), built.function, built.packed_metadata, None, None, None, *get(tensors)
        )

    def _add(self, tensor: Tensor) -> None:
        if tensor.device.type == "cpu" != self._places[0].layout[-1]:
            raise _NoTapeError
        self._last_use[len(self._places)] = len(self._steps)
        self._places.append(_place_of(tensor))

    def _find(self, tensor: Tensor) -> tuple[int, int]:
        """The tensor that holds it, and the bytes before it there. A later tensor may have an earlier one's memory."""
        start, end, _ = _place_of(tensor)
        for slot in reversed(range(len(self._places))):
            if self._places[slot].start <= start and end <= self._places[slot].end:
                self._last_use[slot] = len(self._steps)
                return slot, start - self._places[slot].start
        raise _NoTapeError

    def _view(self, value: Any) -> Getter | None:
        if not isinstance(value, Tensor):
            return None
        if not value.numel():
            allocate = launches.allocator_like(value)
            return lambda _: allocate()
        (slot, before), layout = self._find(value), _place_of(value).layout
        if not before and layout == self._places[slot].layout:
            return lambda tensors: tensors[slot]
        if layout[2:] != self._places[slot].layout[2:]:
            raise _NoTapeError
        shape, strides, offset = value.shape, value.stride(), before // value.element_size()
        return lambda tensors: tensors[slot].as_strided(shape, strides, tensors[slot].storage_offset() + offset)

    def _pointer(self, value: Any) -> Getter | None:
        if hasattr(value, "block_shape"):
            base, fields = self._pointer(value.base), {**vars(value), "base": None}
            assert base

            def descriptor(tensors: list[Any]) -> object:
                moved = SimpleNamespace(**fields)
                moved.base = _Address(base(tensors))
                return moved

            return descriptor
        if not isinstance(value, Tensor):
            if hasattr(value, "data_ptr"):
                raise _NoTapeError
            return None
        if not value.numel():
            return lambda _: 0
        slot, before = self._find(value)
        return lambda tensors: tensors[slot].data_ptr() + before


def _place_of(tensor: Tensor) -> _Place:
    start, layout = tensor.data_ptr(), (tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type)
    return _Place(start, start + span_of(tensor) * tensor.element_size(), layout)


def _getter(value: Any, of_leaf: Callable[[Any], Getter | None]) -> Getter | None:
    """None for a value that is the same in each call. A getter holds no tensor."""
    if not isinstance(value, SEQUENCES):
        return of_leaf(value)
    found = [_getter(each, of_leaf) for each in value]
    fixed = [None if get else each for get, each in zip(found, value, strict=True)]
    changing, is_tuple = [(at, get) for at, get in enumerate(found) if get], isinstance(value, tuple)

    def filled(tensors: list[Any]) -> Sequence[Any]:
        values = fixed.copy()
        for at, get in changing:
            values[at] = get(tensors)
        return tuple(values) if is_tuple else values

    return filled if changing else None
