"""Tells which activation some nodes compute by running them, however they spell it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from runner.optimize.kernels.epilogues import ACTIVATIONS, GATES
from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.check import evaluate
from runner.optimize.rewrites.nodes import name_of

# All are smooth or change at 0, so that no difference can hide between the points of the probe.
ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "pow",
    "square",
    "exp",
    "tanh",
    "erf",
    "sigmoid",
    "gelu",
    "silu",
    "relu",
)
SPLITS = ("chunk", "split", "getitem")
PROBE_POINTS = 4096
TOLERANCE = 2e-5


@dataclass(frozen=True)
class Activation:
    name: str
    gate: int | None = None
    """Which of the two inputs, or of the two halves of one, goes through it. The other multiplies the result."""


def is_elementwise(node: Node) -> bool:
    return (
        name_of(node) in (*ARITHMETIC, *SPLITS)
        or nodes.is_cast(node)
        or nodes.keeps_rows(node)
        or nodes.changes_nothing(node)
    )


def activation_between(inputs: list[Node], output: Node, ignoring: tuple[Node, ...] = ()) -> Activation | None:
    """`ignoring` are nodes that count as passing their input on."""
    inner = nodes.between([*inputs, *(each for node in ignoring for each in node.all_input_nodes[1:])], [output])
    width = nodes.sizes(output)[-1]
    halves = nodes.sizes(inputs[0])[-1] == 2 * width
    if not all(is_elementwise(node) or node in ignoring for node in inner) or len(inputs) + halves > 2:
        return None
    first, second = _probes(width)
    given = [torch.cat([first, second], 1)] if halves else [first, second]
    known: dict[Node, Any] = {each: None for node in inner for each in node.all_input_nodes}
    known |= {node: _with_rank(probe.clone(), node) for node, probe in zip(inputs, given, strict=False)}

    def run(node: Node, args: Any, kwargs: Any) -> Any:
        if name_of(node) in (*ARITHMETIC, *SPLITS):
            return nodes.run_node(node, args, kwargs)
        return _with_rank(args[0], node)

    try:
        found = evaluate(inner, known, run)[output].reshape(first.shape)
    except (RuntimeError, TypeError, IndexError):
        return None  # It reads another tensor, or splits rows.
    if len(inputs) + halves == 1:
        expected = {Activation(name): function(first) for name, function in ACTIVATIONS.items()}
    else:
        orders = enumerate([(first, second), (second, first)])
        expected = {Activation(name, at): ACTIVATIONS[name](gate) * up for at, (gate, up) in orders for name in GATES}
    return next(
        (each for each, values in expected.items() if torch.allclose(found, values, TOLERANCE, TOLERANCE)), None
    )


def _with_rank(probe: Tensor, node: Node) -> Tensor:
    return probe.reshape(*[1] * (len(nodes.sizes(node)) - 2), -1, probe.shape[-1])


def _probes(width: int) -> tuple[Tensor, Tensor]:
    """From 0.01 to 100 in size, with either sign."""
    shape, generator = (2, PROBE_POINTS // width + 2, width), torch.Generator().manual_seed(0)
    drawn = torch.rand(shape, dtype=torch.float64, generator=generator, device="cpu") * 2 - 1
    first, second = drawn.sign() * 10 ** (4 * drawn.abs() - 2)
    return first, second
