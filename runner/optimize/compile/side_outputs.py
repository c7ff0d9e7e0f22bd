"""Spares the backward pass a gradient of zeros for each output that is only reported, such as the logits."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from runner.errors import RunError
from runner.optimize.compile.graphs import Runnable
from runner.torch_private import compiler as internals


def with_side_outputs_detached(backend: internals.Backend, graph: GraphModule, inputs: list[Any]) -> Runnable:
    """For a model that returns its own loss. A compiled backward takes a gradient for every output, used or not."""
    output = graph.graph.output_node()
    values: list[Node] = list(output.args[0])  # type: ignore[arg-type]
    tracked = {position: node for position, node in enumerate(values) if _is_tracked(node)}
    losses = [position for position, node in tracked.items() if node.meta["example_value"].ndim == 0]
    before_a_loss = _ancestors([values[position] for position in losses])
    side = [position for position, node in tracked.items() if node in before_a_loss and position not in losses]
    if not side or internals.ends_at_a_break(graph):
        return backend(graph, inputs)
    with graph.graph.inserting_before(output):
        for position in side:
            values[position] = graph.graph.call_method("detach", (values[position],))
    output.args = (tuple(values),)
    graph.recompile()
    compiled = backend(graph, inputs)

    def run(*args: Any) -> list[Any]:
        results = list(compiled(*args))
        for position in side:
            results[position] = _NoGradientExpected.apply(results[position], results[losses[0]])
        return results

    return run


class _NoGradientExpected(torch.autograd.Function):
    """Should the output get a gradient after all, that is an error and never a silent zero."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise RunError(
            "The step's loss depends on an output that regional took to be only reported, as the model returns a loss "
            "of its own. Use compile.strategy=whole."
        )


def _is_tracked(node: object) -> bool:
    return isinstance(node, Node) and getattr(node.meta.get("example_value"), "requires_grad", False)


def _ancestors(nodes: list[Node]) -> set[Node]:
    found: set[Node] = set()
    while nodes:
        parents = set(nodes.pop().all_input_nodes) - found
        found |= parents
        nodes += parents
    return found
