"""Tries each rewrite on a graph, and keeps those that are safe and agree with the code that they replace."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import prod

import torch
from torch.fx import GraphModule, Node

from runner.errors import first_cause
from runner.optimize.fused import NAME
from runner.optimize.kernels.ahead import builds_ahead
from runner.optimize.ops.declaration import NAMESPACE, register
from runner.optimize.ops.registry import Registry, own_source_key
from runner.optimize.ops.witness import Witness
from runner.optimize.rewrites import catalog, nodes, ops
from runner.optimize.rewrites.check import rehearse, require_agreement, signature_of
from runner.optimize.rewrites.match import Builder, Match, SteppedAsideError, detach_sizes, erase
from runner.optimize.rewrites.nodes import value
from runner.torch_private import MissingNameError, dispatch, options

Check = Callable[[Match, list[Node], list[Node]], None]
"""Takes a match, the nodes that were added for it, and those of them that give its outputs."""
Outcome = tuple[str, bool]
"""A rewrite that has matched, and whether it was applied."""
LAYERS = ("Linear", "Conv1D", "Dropout", "Sequential")


class Rewriter:
    """A pass over Dynamo's graphs. It changes them in place, and tells the witness what it did and passed over."""

    def __init__(self, registry: Registry, witness: Witness, fuse_from: int) -> None:
        self._device, self._witness, self._fuse_from = torch.device(registry.device.torch_device), witness, fuse_from
        self._rewrites = catalog.rewrites_on(self._device)
        self.can_draft = builds_ahead(self._device)
        self._rehearsed, self._agreed = set[str](), set[str]()
        for declared in ops.DECLARED:
            register(declared, registry.undo)
        registry.code_keys |= dict.fromkeys((f"{NAMESPACE}::{each.name}" for each in ops.DECLARED), own_source_key())

    def __call__(self, module: GraphModule) -> list[Outcome]:
        with dispatch.modes_off():
            return list(self._rewrite(module, self._witness, partial(self._once, self._agreed, require_agreement)))

    def draft(self, module: GraphModule) -> list[Outcome]:
        with dispatch.modes_off():
            return list(self._rewrite(module, Witness(), partial(self._once, self._rehearsed, rehearse)))

    def _rewrite(self, module: GraphModule, witness: Witness, check: Check) -> Iterator[Outcome]:
        tensors = [value(node) for node in module.graph.nodes if nodes.is_tensor(node)]
        # A subclass, such as a DTensor or a quantised weight, has its own meaning for each operator.
        if any(type(tensor) is not dispatch.FakeTensor or tensor.is_nested for tensor in tensors):
            return
        for call in nodes.named(module.graph.nodes, "tag_activation_checkpoint"):
            yield from self._rewrite(getattr(module, nodes.source(call).target), witness, check)
        detach_sizes(module.graph)
        for rewrite in self._rewrites:
            for match in filter(partial(self._is_worth_it, rewrite), _matches(rewrite, module, witness)):
                place = _place_of(match.outputs[0])
                if reason := _apply(match, check):
                    witness.pass_over(place, NAME, f"the {rewrite.name} rewrite does not apply: {reason}")
                else:
                    witness.expect(place, rewrite.name, NAME, lambda: 0, ran=True)
                yield rewrite.name, not reason
        module.recompile()

    def _is_worth_it(self, rewrite: catalog.Rewrite, match: Match) -> bool:
        is_here = all(value(node).device.type == self._device.type for node in match.outputs)
        largest = max(prod(nodes.sizes(node)) for node in match.old if nodes.is_float(node))
        # Triton's interpreter, which stands in for a chip in tests, has no matmul of bf16.
        is_taken = match.dtype in rewrite.dtypes or (match.dtype, self._device.type) == (torch.float32, "cpu")
        return is_here and is_taken and largest * rewrite.worth >= max(self._fuse_from, 1)

    @staticmethod
    def _once(done: set[str], check: Check, match: Match, added: list[Node], new: list[Node]) -> None:
        if match.is_checked and (signature := signature_of(match, added)) not in done:
            check(match, added, new)
            done.add(signature)


def _matches(rewrite: catalog.Rewrite, module: GraphModule, witness: Witness) -> Iterator[Match]:
    """A spelling that the search cannot read must not stop the model from compiling."""
    try:
        yield from rewrite.find(module.graph)
    except Exception as error:
        witness.pass_over("a block", NAME, f"the search for its {rewrite.name} failed ({first_cause(error)})")


def _apply(match: Match, check: Check) -> str | None:
    """Gives the reason, if the graph is left as it was."""
    graph = match.outputs[0].graph
    build = Builder(graph, match.outputs[0])
    try:
        match.require_closed()
        with graph.inserting_before(match.place):
            new = match.build(build)
        if any(each > build.added[0] for each in match.inputs_of(build.added)):
            raise SteppedAsideError("one of its inputs is computed after its first result")
        if (
            any(node.kwargs.get("dropout") or node.kwargs.get("dropout_p") for node in build.added)
            and _draws_as_eager()
        ):
            raise SteppedAsideError("dropout is to draw the numbers that eager draws")
        match.require_layouts(new)
        check(match, build.added, new)
    except Exception as error:
        erase(graph, build.added)
        return str(error) if isinstance(error, SteppedAsideError) else f"it failed ({first_cause(error)})"
    match.replace_by(new)
    return None


def _place_of(node: Node) -> str:
    classes = [getattr(kind, "__name__", "") for _, kind in node.meta.get("nn_module_stack", {}).values()]
    return next((name for name in reversed(classes) if name and name not in LAYERS), "a block")


def _draws_as_eager() -> bool:
    with suppress(MissingNameError):
        return bool(options.read("inductor.fallback_random"))
    return False
