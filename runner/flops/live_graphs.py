"""The compiled graphs of a live count: each runs as it is, and its shadow is counted in its place."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from runner.errors import describe
from runner.flops.above_dispatcher import MetaFunctions
from runner.flops.calls import nodes_between
from runner.flops.live import LiveCount
from runner.flops.location import is_recomputing
from runner.flops.meta import META
from runner.flops.shadows import Shadow, Twins
from runner.flops.tally import Tally
from runner.flops.values import KNOWN
from runner.flops.work import ASSUMED_ROUTING
from runner.torch_private import autograd, dispatch, taps

log = logging.getLogger(__name__)

BY_KERNELS = (
    "Compiled code was counted by the library kernels that it calls, since {}. "
    "Matmuls that the compiler wrote itself are missing, and recomputation counts as model FLOPs."
)


class Graph:
    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.shadow: Shadow | None = None
        self.why_not = ""
        self.is_matrix_free = False
        try:
            self.shadow = Shadow(module)
        except Exception as error:
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        log.debug("A graph has no shadow", exc_info=error)
        reason = describe(error).partition("\n")[0][:120].rstrip(".")
        self.shadow, self.why_not = None, f"a graph cannot run on meta ({reason})"


@dataclass(eq=False)
class Cast:
    """One run of a shadow."""

    tally: Tally
    outputs: list[Any]
    leaves: list[torch.Tensor]
    reached: set[int] = field(default_factory=set)
    """The outputs whose real twins the backward pass has given a gradient."""


class Shadows:
    """They run on a thread of their own, so that no state of the user's thread can change."""

    def __init__(self, live: LiveCount) -> None:
        self.live, self.twins = live, Twins()
        self.has_run = False
        self._waiting: dict[Cast, None] = {}
        self._thread = ThreadPoolExecutor(1, initializer=live.pause)
        live.undo.defer("what was known", KNOWN.clear)
        live.undo.defer("the shadows' thread", self._thread.shutdown)

    def call(self, graph: Graph, compiled: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        live = self.live
        if not (tally := live.tally):
            return compiled(*args)
        self.has_run = True
        live.pause()
        try:
            cast = None if graph.is_matrix_free else self._safely(self._cast, graph, tally, args)
            if graph.shadow:
                first_node, result = autograd.next_node_number(), compiled(*args)
                self._safely(self._follow, cast, args, result, first_node)
                return result
        finally:
            live.resume()
        tally.notes[BY_KERNELS.format(graph.why_not)] = None
        return compiled(*args)

    def run_backward(self) -> None:
        """Once a real backward pass is over, and it is known which outputs it went through."""
        while self._waiting:
            cast, _ = self._waiting.popitem()
            outputs = [cast.outputs[place] for place in cast.reached if cast.outputs[place].requires_grad]
            cast.reached.clear()
            if outputs and self.live.tally:
                self.live.parts[-1].append(tally := cast.tally.sibling())
                try:
                    self._apart(tally, partial(_backward, outputs, cast.leaves))
                except Exception:
                    log.debug("A shadow has no backward pass", exc_info=True)
                    tally.add_uncounted("the backward pass of a compiled graph", [])

    def _safely(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            return self.live.on_fault(error)

    def _apart(self, tally: Tally, function: Callable[[], Any]) -> Any:
        def on_meta() -> Any:
            with META, MetaFunctions():
                return function()

        return self._thread.submit(self.live.observer.observed(on_meta, tally)).result()

    def _cast(self, graph: Graph, outer: Tally, args: tuple[Any, ...]) -> Cast | None:
        if not (shadow := graph.shadow):
            return None
        shadow.prefix, tally, leaves = outer.locator.module_here(), Tally(), list[torch.Tensor]()
        has_gradients, meta = torch.is_grad_enabled(), self.live.observer.meta

        def forward() -> Any:
            inputs = self.twins.of_all(args, leaves)
            with torch.set_grad_enabled(has_gradients):
                return shadow.run(*inputs)

        try:
            meta.used_assumption = False
            outputs = dispatch.tree_leaves(self._apart(tally, forward))
        except Exception as error:
            graph.give_up(error)
            return None
        if meta.used_assumption:
            tally.notes[ASSUMED_ROUTING] = None
        for entry in tally.counted if is_recomputing() else ():
            entry.phase = "recompute"
        graph.is_matrix_free = not tally.entries
        self.live.parts[-1].append(tally)
        return Cast(tally, outputs, leaves)

    def _follow(self, cast: Cast | None, args: tuple[Any, ...], result: Any, first_node: int) -> None:
        outputs = dispatch.tree_leaves(result)
        made = {place: each for place, each in enumerate(outputs) if getattr(each, "grad_fn", None) is not None}
        inputs = [arg for arg in args if isinstance(arg, torch.Tensor)]
        nodes = nodes_between(inputs, list(made.values()), first_node)
        for node in nodes:
            node.register_prehook(taps.unseen_by_dynamo(lambda _: self.live.pause()))
            node.register_hook(taps.unseen_by_dynamo(lambda *_: self.live.resume()))
        for place, output in made.items() if cast else ():
            if output.grad_fn in nodes:
                reach = partial(self._reach, cast, place, output.output_nr)
                output.grad_fn.register_prehook(taps.unseen_by_dynamo(reach))

    def _reach(self, cast: Any, place: int, number: int, grads: tuple[Any, ...]) -> None:
        if grads[number] is not None:
            cast.reached.add(place)
            self._waiting[cast] = None


def _backward(outputs: list[torch.Tensor], leaves: list[torch.Tensor]) -> None:
    grads = [torch.empty_like(output) for output in outputs]
    torch.autograd.grad(outputs, leaves, grads, retain_graph=True, allow_unused=True)
