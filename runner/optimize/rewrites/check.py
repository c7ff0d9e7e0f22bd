"""Runs the old nodes and the new on the same random inputs, at their real sizes, and compares results and gradients."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.optimize.kernels.ahead import awaiting_builds, rehearsal
from runner.optimize.rewrites import nodes
from runner.optimize.rewrites.match import Match, SteppedAsideError
from runner.optimize.rewrites.nodes import hint, name_of, value

# Of the norm of the difference. Two sound ways in bf16 differ by about 0.005.
TOLERANCE = {torch.bfloat16: 0.03, torch.float16: 0.01}
FULL_PRECISION_TOLERANCE = 0.005
# Our kernels drop nothing at this probability, yet run as the build that the model needs.
NEXT_TO_NO_DROPOUT = 2.0**-40
VISIBLE_SHARE = 0.8


def evaluate(inner: list[Node], known: dict[Node, Any], run: Callable[..., Any] = nodes.run_node) -> dict[Node, Any]:
    known = dict(known)
    for node in inner:
        known[node] = run(node, *map_arg((node.args, node.kwargs), known.__getitem__))
    return known


def _run_without_dropout(node: Node, args: Any, kwargs: Any) -> Any:
    if name_of(node) == "dropout":
        return args[0]
    if name_of(node) == "scaled_dot_product_attention":
        args, kwargs = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args, dict(kwargs)
        kwargs |= {"dropout_p": 0.0} if "dropout_p" in kwargs else {}
    elif kwargs.get("dropout"):
        kwargs = {**kwargs, "dropout": NEXT_TO_NO_DROPOUT}
    return nodes.run_node(node, args, kwargs)


def _example(node: Node, match: Match, generator: torch.Generator) -> Any:
    fake = value(node)
    if not isinstance(fake, Tensor):
        return hint(fake) if isinstance(fake, torch.SymInt) else fake
    shape, strides = nodes.sizes(node), [hint(each) for each in fake.stride()]
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    drawn_as = fake.dtype if fake.is_floating_point() else torch.float32
    numbers = torch.empty(span, dtype=drawn_as, device=fake.device)
    if fake.dtype == torch.bool:
        numbers = numbers.uniform_(generator=generator) < VISIBLE_SHARE
    else:
        numbers = match.examples.get(node, torch.positive)(numbers.normal_(generator=generator)).to(fake.dtype)
    return numbers.as_strided(shape, strides).requires_grad_(fake.requires_grad)


def _get_gradients(match: Match) -> list[bool]:
    """For each output. One that nothing reads gets none in the model, and so takes other kernels."""
    return [value(node).requires_grad and not {*node.users} <= {*match.old} for node in match.outputs]


def _observe(
    match: Match, inner: list[Node], outputs: list[Node], inputs: dict[Node, Any], generator: torch.Generator
) -> list[Any]:
    known = evaluate(inner, inputs, _run_without_dropout)
    results = [known[node] for node in outputs]
    del known
    leaves = [each for each in inputs.values() if isinstance(each, Tensor) and each.requires_grad]
    if not (roots := [*compress(results, _get_gradients(match))]):
        return results
    generator.manual_seed(1)
    grads = [each.new_empty(each.shape).normal_(generator=generator) for each in roots]
    found = torch.autograd.grad(roots, leaves, grads, allow_unused=True, materialize_grads=True)
    return [*(each.detach() for each in results), *found]


@contextmanager
def _apart_from_the_step(match: Match, dtype: torch.dtype) -> Iterator[None]:
    """A graph is compiled in the middle of a step, whose checkpoints and random state must not see this."""
    results = [value(node) for node in match.outputs]
    device, trains = results[0].device, any(each.requires_grad for each in results)
    is_mixed = any(nodes.is_float(each) and value(each).dtype != dtype for each in match.inputs_of(match.old))
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        torch.autocast(device.type, dtype, enabled=is_mixed and dtype.itemsize == 2, cache_enabled=False),
        torch.set_grad_enabled(trains),
        # torch keeps one plan of cuDNN's for each shape, with the strides of the first gradient that it met. Ours
        # need not be the model's, whose own attention would then get wrong gradients.
        sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
    ):
        yield


def signature_of(match: Match, added: list[Node]) -> str:
    """Equal for the same code on the same kinds of inputs, which one check serves."""
    inner = [*match.old, *added]
    inputs = match.inputs_of(inner)
    number = {node: position for position, node in enumerate([*inputs, *inner])}
    code = [(node.target, map_arg((node.args, node.kwargs), number.__getitem__)) for node in inner]
    kinds = [(value(node), getattr(value(node), "requires_grad", None)) for node in inputs]
    return repr((code, kinds, _get_gradients(match)))


def rehearse(match: Match, added: list[Node], new: list[Node]) -> None:
    """Starts to build the kernels of the new nodes, beside those of other matches."""
    generator = torch.Generator(value(new[0]).device)
    with _apart_from_the_step(match, match.dtype), rehearsal():
        _observe(
            match, added, new, {node: _example(node, match, generator) for node in match.inputs_of(added)}, generator
        )


def require_agreement(match: Match, added: list[Node], new: list[Node]) -> None:
    for changes in ({}, *match.variants):
        _require_agreement(match, added, new, changes)


def _require_agreement(match: Match, added: list[Node], new: list[Node], changes: Mapping[Node, Any]) -> None:
    dtype = match.dtype
    generator = torch.Generator(value(new[0]).device).manual_seed(0)
    with _apart_from_the_step(match, dtype):
        inputs = {node: _example(node, match, generator) for node in match.inputs_of([*match.old, *added])}
        inputs |= {node: change(inputs[node]) for node, change in changes.items()}
        expected = _observe(match, match.old, match.outputs, inputs, generator)
        with awaiting_builds():
            found = _observe(match, added, new, inputs, generator)
    allowed = TOLERANCE.get(dtype, FULL_PRECISION_TOLERANCE)
    for ours, theirs in zip(found, expected, strict=True):
        error, size = (torch.linalg.vector_norm(each, dtype=torch.float32).item() for each in (ours - theirs, theirs))
        if not error <= allowed * size:
            raise SteppedAsideError(f"on random inputs it differs from the model's code by {error / (size or 1):.2g}")
