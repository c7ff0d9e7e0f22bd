"""The dispatch mode that sees every operator, and `count`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import flop_counter

from runner.flops.above_dispatcher import MetaFunctions
from runner.flops.calls import COMPLAINED_OF, STATE, evaluate, leave_whole_backward, place_of, profiler_range
from runner.flops.catalog import formula_of
from runner.flops.composites import intercept_composites
from runner.flops.hooks import hooks_installed
from runner.flops.location import is_probing_shapes
from runner.flops.meta import META, MetaRunner, answer_for_autocast_on_meta
from runner.flops.operators import Operator, describe, plain_tensors
from runner.flops.registry import REGISTERED
from runner.flops.tally import Count, Tally, format_of, shapes_of
from runner.flops.threads import follow_threads
from runner.flops.values import KNOWN
from runner.flops.work import ASSUMED_ROUTING, Work
from runner.garbage import full_collections_paused
from runner.tensors import tensors_in
from runner.torch_private import autograd, dispatch
from runner.undo import UndoLog

ONE_AT_A_TIME = threading.RLock()
"""Hooks and kernels belong to the whole process, so counts in unrelated threads take turns."""
VIEW = torch.ops.aten.view.default
RUN_THEIR_BRANCHES = {"cond", "while_loop", "invoke_subgraph", "wrap"}


class Observer(dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.meta = MetaRunner()
        self.is_open = True
        self._operators: dict[int, Operator] = {}  # by id, as an operator's own hash is slow

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing compiles during a count, and the guard against it costs time at every operator.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_open:
            return op(*args, **kwargs)
        for tensor_type in types:
            if hasattr(tensor_type, "__tensor_flatten__"):
                return NotImplemented  # It unwraps first, and we see the work that is really done.
            if tensor_type is dispatch.FakeTensor and is_probing_shapes():
                return op(*args, **kwargs)
        if (operator := self._operators.get(id(op))) is None:
            if isinstance(op, dispatch.HigherOrderOperator):
                return self._higher_order(op, args, kwargs)
            operator = self._operators[id(op)] = describe(op)
        if operator.is_view:
            # On meta, this one alone has a kernel in Python.
            return (VIEW if operator.name == "aten::_unsafe_view" and args[0].is_meta else operator.call)(
                *args, **kwargs
            )
        formula = REGISTERED.get(operator.name, operator.formula)
        # A nested tensor has kernels of its own for many composites.
        if operator.is_composite and not formula and not (args and getattr(args[0], "is_nested", False)):
            with dispatch.mode_on_this_thread(self):
                return dispatch.call_composite(op, args, kwargs)
        inputs = plain_tensors((*args, *kwargs.values()) if kwargs else args)
        tally = STATE.tally
        if not tally or STATE.in_formula:
            return self._run(operator, args, kwargs, inputs)
        if STATE.is_covered:
            result = self._run(operator, args, kwargs, inputs)
            note_covered(tally, operator, args, kwargs, inputs, result)
            return result
        work = evaluate(operator.name, formula, args, kwargs) if formula else None
        if work:
            with profiler_range(operator.name, work, place_of(inputs)):
                result = self._run(operator, args, kwargs, inputs)
        else:
            result = self._run(operator, args, kwargs, inputs)
        note_call(tally, operator, args, kwargs, inputs, result, bool(formula), work)
        return result

    def _run(self, operator: Operator, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> Any:
        for tensor in inputs:
            if tensor.is_meta:
                return self.meta.run(operator, args, kwargs, inputs)
        if kwargs.get("device") == META:
            return self.meta.run(operator, args, kwargs, inputs)
        return operator.op(*args, **kwargs)

    def _higher_order(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, tally = f"higher_order::{op.name()}", STATE.tally
        formula = formula_of(op)
        if not formula and op.name() in RUN_THEIR_BRANCHES:
            if tally:
                tally.flow.keep_what_is_alive()
            # Their own kernels refuse to run under a mode, so it goes back on inside each branch.
            return op(*[self.observed(arg) if callable(arg) else arg for arg in args], **kwargs)
        if not tally or STATE.is_covered:
            return op(*args, **kwargs)
        # Its functions may read tensors that are no arguments of it.
        tally.flow.keep_what_is_alive()
        own_node = autograd.next_node_number() - 1  # The formula may make others.
        with dispatch.mode_on_this_thread(self):
            work = evaluate(name, formula, args, kwargs) if formula else None
        inputs = plain_tensors(args)
        if not work:
            tally.add_uncounted(name, shapes_of((args, kwargs)))
            return op(*args, **kwargs)
        with profiler_range(name, work, place_of(inputs)):
            result = op(*args, **kwargs)
        tally.locator.put_down_to(tally.add(name, work, format_of(inputs)), [own_node])
        tally.ran(name, sum(tensor.nbytes for tensor in (*inputs, *tensors_in(result))))
        return result

    def observed(self, function: Callable[..., Any], tally: Tally | None = None) -> Callable[..., Any]:
        """The function, counted into that tally or the present one, on whichever thread it runs."""
        tally = tally or STATE.tally

        def call(*args: Any, **kwargs: Any) -> Any:
            with UndoLog() as undo:
                undo.set_attribute(STATE, "tally", tally)
                undo.set_attribute(STATE, "is_observed", self.is_open)
                undo.enter(torch.autograd.set_multithreading_enabled(False))
                if self not in dispatch.modes():
                    undo.enter(dispatch.mode_on_this_thread(self))
                return function(*args, **kwargs)

        return call


def note_covered(
    tally: Tally, operator: Operator, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor], result: Any
) -> None:
    """Of an operator that has run inside a call that a formula has counted."""
    tally.traffic.note(operator, args, kwargs, inputs, result)
    tally.flow.note(operator, args, kwargs, inputs, result, None)


def note_call(
    tally: Tally,
    operator: Operator,
    args: Any,
    kwargs: dict[str, Any],
    inputs: list[torch.Tensor],
    result: Any,
    has_formula: bool,
    work: Work | None,
) -> None:
    """Of an operator that has run, with what its formula gave."""
    if not has_formula and not operator.is_matrix_free and operator.op.namespace != "aten":
        theirs = flop_counter.flop_registry.get(operator.op.overloadpacket)
        work = theirs and evaluate(operator.name, theirs, args, {**kwargs, "out_val": result})
    entry = tally.add(operator.name, work, format_of(inputs or tensors_in(args))) if work else None
    if not work and (has_formula or not operator.is_matrix_free):
        tally.add_uncounted(operator.name, shapes_of((args, kwargs)))
    tally.flow.note(operator, args, kwargs, inputs, result, entry)
    tally.ran(operator.name, tally.traffic.note(operator, args, kwargs, inputs, result))


@contextmanager
def counting() -> Iterator[Observer]:
    """Set up once for many counts, which also know the values of the meta tensors made inside."""
    for mode in dispatch.modes():
        if isinstance(mode, Observer) and mode.is_open:
            yield mode
            return
    # Now, since a formula's failure in the middle of a step would only leave its call uncounted.
    for module in (autograd, dispatch):
        for name in module.PATHS:
            getattr(module, name)
    with ONE_AT_A_TIME, UndoLog() as undo:
        observer = Observer()
        undo.defer("what was known", KNOWN.clear)
        undo.defer("complaints", COMPLAINED_OF.clear)
        undo.defer("the observer", lambda: setattr(observer, "is_open", False))
        # A compiled function that is called under a dispatch mode would stay eager ever after.
        undo.set_attribute(STATE, "is_observed", True)
        dispatch.run_eagerly_where(lambda: STATE.is_observed, undo)
        # On the calling thread, backward work has the stack that tells recomputation apart.
        undo.enter(torch.autograd.set_multithreading_enabled(False))
        undo.enter(hooks_installed(on_every_thread=False))
        undo.enter(full_collections_paused())
        answer_for_autocast_on_meta(undo)
        intercept_composites(undo)
        dispatch.show_higher_order_operators_to(Observer, undo)
        follow_threads(observer.observed, undo)
        undo.enter(dispatch.mode_on_this_thread(observer))
        yield observer


@contextmanager
def on_meta() -> Iterator[None]:
    """Build a model and its inputs on meta inside this and count there, so that ids, masks and lengths are known."""
    with counting(), MetaFunctions():
        yield


def count(step: Callable[[], object], *, tokens: int | None = None) -> Count:
    """Call `step()` once, uncompiled, and count its matrix work on whichever device it runs, `meta` included.

    `tokens` is how many the step routes. With it, the bytes are of all the experts that they choose, and not of one.
    """
    if not callable(step):
        raise TypeError(f"count takes a function to call, as in count(lambda: model(x)), not {type(step).__name__}.")
    with counting() as observer, hooks_installed(on_every_thread=False), UndoLog() as undo:
        tally = Tally(STATE.tally, tokens)
        undo.set_attribute(STATE, "tally", tally)
        undo.defer("the range of a backward pass that raised", leave_whole_backward)
        undo.set_attribute(observer.meta, "used_assumption", False)
        result = step()
        if observer.meta.used_assumption:
            tally.notes[ASSUMED_ROUTING] = None
        undo.unwind()
        return tally.close(tensors_in(result))
