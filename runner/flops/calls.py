"""Count one call by its formula, be it an operator or a whole function with operators inside."""

import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import cache, lru_cache, partial
from numbers import Real
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from runner.devices.base import Device
from runner.devices.detect import CLASS_NAMES, device_class
from runner.errors import describe
from runner.flops.location import is_recomputing
from runner.flops.operators import plain_tensors
from runner.flops.tally import Shapes, Tally, format_name, format_of, shapes_of
from runner.flops.traffic import size
from runner.flops.work import Formula, Work
from runner.tensors import tensors_in
from runner.torch_private import autograd

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
KERNEL_WORDS = ("Attention", "Rnn")


class ThreadState(threading.local):
    tally: Tally | None = None
    is_observed: bool = False
    """Whether this thread is inside `counting`, or works for one that is."""
    in_whole_call: bool = False
    in_formula: bool = False
    meta_attention: Callable[..., Any] | None = None
    """Takes the place of `scaled_dot_product_attention` on meta, to choose a kernel as some chip would."""
    whole_backward: ExitStack | None = None
    """Open while an autograd node runs whose work a formula has counted."""

    @property
    def is_covered(self) -> bool:
        """Whether a formula further out has counted what runs now."""
        # A node that unpacks a checkpointed tensor runs a whole block's forward pass, which is not its own work.
        return self.in_whole_call or self.in_formula or (bool(self.whole_backward) and not is_recomputing())


STATE = ThreadState()
COMPLAINED_OF: set[str] = set()


def evaluate(name: str, formula: Formula, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work | None:
    """None where the formula fails in any way. That is logged once, and never reaches the caller."""
    STATE.in_formula = True
    try:
        return _checked(formula(*args, **kwargs))
    except Exception as error:
        if name not in COMPLAINED_OF:
            COMPLAINED_OF.add(name)
            log.warning("%s is left uncounted, as its FLOP formula failed. %s", name, describe(error))
        return None
    finally:
        STATE.in_formula = False


_plain_work = lru_cache(maxsize=1024)(Work)


def _checked(answer: object) -> Work:
    if type(answer) is int and answer >= 0:
        return _plain_work(answer)
    work = answer if isinstance(answer, Work) else Work(answer)  # type: ignore[arg-type]
    figures = (work.flops, work.recomputed, work.square)
    if not all(isinstance(figure, Real) and not isinstance(figure, bool) and figure >= 0 for figure in figures):
        raise ValueError(f"it returned {answer!r}")
    flops, recomputed, square = (round(figure) for figure in figures)
    backward = None if work.backward is None else _checked(work.backward)
    return replace(work, flops=flops, recomputed=recomputed, full_square=square, backward=backward)


@cache
def _device(place: torch.device) -> Device | None:
    return device_class(place.type)(place.index or 0) if place.type in CLASS_NAMES else None


def place_of(tensors: list[torch.Tensor]) -> torch.device:
    # A scalar on the CPU may come before the tensors that say where the work is done.
    for tensor in tensors:
        if not tensor.is_cpu:
            return tensor.device
    return CPU


def profiler_range(name: str, work: Work, place: torch.device) -> AbstractContextManager[object]:
    device = _device(place) if work.flops else None
    return device.profiler_range(f"{work.flops}-{name}") if device else nullcontext()


def call_as_whole(
    name: str, formula: Formula, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call a function that `formula` counts, so that nothing inside it or its backward pass counts again."""
    if STATE.is_covered:
        return function(*args, **kwargs)
    if STATE.tally and (guard := STATE.tally.guard):
        return guard(partial(_call_as_whole, name, formula), function, args, kwargs)
    return _call_as_whole(name, formula, function, args, kwargs)


def _call_as_whole(
    name: str, formula: Formula, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    tally, work = STATE.tally, evaluate(name, formula, args, kwargs)
    tensors = tensors_in((args, kwargs))
    if work is None:
        if tally:
            tally.add_uncounted(name, shapes_of(tensors))
            tally.flow.note_whole_call(None, plain_tensors(tensors), [])
        return function(*args, **kwargs)
    first_node, place = autograd.next_node_number(), place_of(tensors)
    STATE.in_whole_call = True
    try:
        with profiler_range(name, work, place):
            result = function(*args, **kwargs)
    except autograd.StopRecomputation:
        # Checkpointing ends a recomputation once this call has saved the last tensor that is needed.
        if tally:
            tally.add(name, work, _format(tensors))
        raise
    finally:
        STATE.in_whole_call = False
    if tally:
        outputs = tensors_in(result)
        moved = sum(size(tensor) for tensor in plain_tensors([*tensors, *outputs]))
        tally.ran(name, moved)
        dtype = work.dtype or _format(tensors)
        entry = tally.add(name, work, dtype)
        tally.flow.note_whole_call(entry, plain_tensors(tensors), plain_tensors(outputs))
        nodes = nodes_between(tensors, outputs, first_node)
        tally.locator.put_down_to(entry, [autograd.number_of(node) for node in nodes])
        if nodes and work.backward:
            _count_backward(nodes, f"{name}_backward", _backward_work(work, tensors), dtype, 2 * moved, place)
        elif work.flops:
            _watch_backward(nodes, f"{name}_backward", shapes_of(tensors))
    return result


def _format(tensors: list[torch.Tensor]) -> str:
    dtype = format_of(tensors)
    kind = tensors[0].device.type if tensors else "meta"
    if dtype == "fp32" and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return format_name(torch.get_autocast_dtype(kind))
    return dtype


def nodes_between(inputs: list[torch.Tensor], outputs: list[torch.Tensor], first: int) -> list[Any]:
    """The autograd nodes that a call made."""
    last = autograd.next_node_number()
    found: dict[Any, None] = {}
    earlier = {tensor.grad_fn for tensor in inputs if not any(tensor is output for output in outputs)}
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node not in earlier and first <= autograd.number_of(node) < last:
            found[node] = None
            waiting += [following for following, _ in node.next_functions]
    return list(found)


def _backward_work(work: Work, inputs: list[torch.Tensor]) -> Callable[[], Work]:
    """To be asked during a backward pass, which alone knows the gradients that it is after."""
    whole, without = work.backward or Work(0), work.backward_without
    if without is None:
        return lambda: whole
    nodes = {id(tensor): get_gradient_edge(tensor).node for tensor in inputs if tensor.requires_grad}
    return lambda: without({tensor for tensor, node in nodes.items() if not _is_wanted(node)})


def _is_wanted(node: Any) -> bool:
    try:
        return bool(autograd.will_execute(node))
    except RuntimeError:  # as it does for a leaf whose gradient `torch.autograd.grad` is to return
        return True


def _count_backward(
    nodes: list[Any], name: str, work: Callable[[], Work], dtype: str, moved: int, place: torch.device
) -> None:
    """The work is put down once for each backward pass, when the first of the nodes runs."""
    counted_in: set[int] = set()
    # Other nodes may run between these, so the range can go round only one: a fused kernel's, if there is one.
    main = next((node for node in nodes if any(word in node.name() for word in KERNEL_WORDS)), nodes[0])

    def enter(is_main: bool, _: object) -> None:
        if not (tally := STATE.tally) or STATE.in_whole_call:
            return
        if (task := autograd.current_task()) not in counted_in:
            counted_in.add(task)
            tally.ran(name, moved)
            tally.add(name, work(), dtype)
        STATE.whole_backward = STATE.whole_backward or ExitStack()
        if is_main:
            STATE.whole_backward.enter_context(profiler_range(name, work(), place))

    for node in nodes:
        node.register_prehook(partial(enter, node is main))
        node.register_hook(leave_whole_backward)


def leave_whole_backward(*_: object) -> None:
    if STATE.whole_backward:
        STATE.whole_backward.close()
        STATE.whole_backward = None


def _watch_backward(nodes: list[Any], name: str, shapes: Shapes) -> None:
    """A backward pass written in Python may launch kernels that nobody sees. If it shows no work, it is listed."""
    entries_before = [0]

    def enter(_: object) -> None:
        entries_before[0] = STATE.tally.entries if STATE.tally else 0

    def leave(*_: object) -> None:
        if STATE.tally and STATE.tally.entries == entries_before[0]:
            STATE.tally.add_uncounted(name, shapes)

    for node in nodes:
        if isinstance(node, BackwardCFunction):
            node.register_prehook(enter)
            node.register_hook(leave)
