"""Finds code that Dynamo leaves untraced, though it shapes the compiled result.

A graph holds only the name of such code, and no key can hold all that it may read. So it is run at each compile, and
the caches are asked only about what comes out of it.
"""

from collections.abc import Container, Sequence
from types import FunctionType

import torch
from torch.fx import GraphModule, Node

from runner.optimize.compile import keys
from runner.torch_private import caches as internals


def graph_hides_code(graph: GraphModule, inputs: Sequence[object], keyed_operators: Container[str] = ()) -> bool:
    """Whether AOTAutograd will run Python that is not torch's: a custom op's backward, say, or `allow_in_graph`."""
    return (
        bool(changes_to_torch())
        or any(isinstance(value, torch.Tensor) and keys.is_foreign(type(value)) for value in inputs)
        or any(_hides_code(node, keyed_operators) for node in keys.nodes_of(graph))
    )


def changes_to_torch() -> list[str]:
    """The functions and operators of torch that the user has replaced."""
    patched = [
        f"{owner.__name__}.{name}"
        for owner in (torch, torch.nn.functional, torch.Tensor)
        for name, value in list(vars(owner).items())
        if type(value) is FunctionType and keys.is_users(value.__code__.co_filename)
    ]
    return sorted([*patched, *internals.aten_kernels_that_tracing_runs()])


def _hides_code(node: Node, keyed_operators: Container[str]) -> bool:
    name = keys.custom_operator(node.target)
    return name not in keyed_operators if name else not internals.is_torchs_own_call(node)
