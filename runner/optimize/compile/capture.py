"""One block's forward and backward pass as two CUDA graphs of a chain."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import RunError
from runner.optimize.compile.chain import Chain, Link, on_stream
from runner.optimize.compile.graphs import Runnable
from runner.optimize.compile.loans import borrowed, flat
from runner.tensors import span_of, without_autocast
from runner.torch_private import tensors


class _Claim:
    """It lives as long as a backward pass may come."""


def why_not_capturable(compiled: Runnable, args: Sequence[Any], stream: torch.cuda.Stream) -> str | None:
    """A capture that fails halfway leaves the random generator unusable, so the work is tried first, on its stream."""
    if any(isinstance(each, Tensor) and not (type(each) in (Tensor, nn.Parameter) and each.is_cuda) for each in args):
        return "it takes a tensor that is not a plain one on the device"
    copies = [flat(each.detach()).clone().as_strided(each.shape, each.stride()) for each in _inputs(args)]
    given, before = _leaves(args, copies), torch.cuda.get_sync_debug_mode()
    inputs = [each for each in given if isinstance(each, Tensor)]
    versions = list(map(tensors.version_of, inputs))
    try:
        with torch.random.fork_rng([stream.device]), on_stream(stream), warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            outputs = compiled(*given)
            if not all(isinstance(each, Tensor) and each.is_cuda for each in outputs):
                return "it returns something other than tensors on the device"
            _grads(outputs, given, [torch.zeros_like(each) for each in outputs if each.requires_grad])
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    finally:
        torch.cuda.set_sync_debug_mode(before)
    if len(set(map(_address_of, outputs)) - set(map(_address_of, inputs))) < len(outputs):
        return "it returns a view of another input or output"
    return "it writes to an input or a buffer" if versions != list(map(tensors.version_of, inputs)) else None


class Captured:
    """The backward graph is captured in the first backward pass.

    Autograd's record of the captured forward pass stays, on the pool's memory. It serves a backward pass that the graph
    does not fit, such as one that must leave the activations for another.
    """

    def __init__(self, compiled: Runnable, args: Sequence[Any], chain: Chain) -> None:
        self.chain = chain
        self._backward: Link | None = None
        self._outputs: list[Tensor] = []
        self.weights = [at for at, each in enumerate(args) if isinstance(each, nn.Parameter)]
        self.addresses = [args[at].data_ptr() for at in self.weights]
        self._others = [at for at, each in enumerate(args) if isinstance(each, Tensor) and at not in self.weights]
        kept, saved = dict[int, Tensor](), set[int]()
        chain.kept.append(kept)

        def pack(tensor: Tensor) -> Tensor:
            if tensor.device != chain.stream.device or not tensor.numel():
                return tensor.detach()
            kept[id(packed := borrowed(tensor))] = tensor.data
            saved.add(_address_of(tensor))
            return packed

        def forward(statics: list[Tensor]) -> Sequence[Tensor]:
            self._given = _leaves(args, statics)
            # The backward pass gets the owners, and so frees each activation as early as it would without graphs.
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: kept.pop(id(packed), packed)):
                self._outputs += compiled(*self._given)
            for static in statics:
                static.data = borrowed(static)
            return self._outputs

        self._kept, self._forward = kept, chain.capture(_inputs(args), forward)
        self.is_differentiable: list[bool] = [each.requires_grad for each in self._outputs]
        shared = [each.target is None and each.buffer.address in saved for each in self._forward.inputs]
        self.saved_inputs = [at for at, is_shared in zip(self._others, shared, strict=True) if is_shared]
        self.saved_outputs = [at for at, each in enumerate(self._outputs) if _address_of(each) in saved]

    def takes(self, args: Sequence[Any]) -> bool:
        return self.chain.is_turn_of(self._forward) and self._forward.takes([args[at] for at in self._others])

    def __call__(self, *args: Any) -> Any:
        return _Replay.apply(self, *args)

    def forward(self, args: Sequence[Any]) -> tuple[list[Tensor], _Claim]:
        outputs = self.chain.replay(self._forward, [args[at] for at in self._others])
        self.chain.waiting.add(claim := _Claim())
        return outputs, claim

    def backward(self, incoming: list[Tensor], is_last: bool) -> dict[int, Tensor]:
        chain, link = self.chain, self._backward
        if is_last and not link and chain.may_grow:
            link = self._backward = chain.capture(incoming, self._capture_backward)
        if is_last and link and chain.is_turn_of(link) and link.takes(incoming):
            return dict(zip(self._with_grads, chain.replay(link, incoming), strict=True))
        chain.is_broken = True
        with on_stream(chain.stream):
            return _grads(self._outputs, self._given, incoming)

    def _capture_backward(self, incoming: list[Tensor]) -> list[Tensor]:
        found = _grads(self._outputs, self._given, incoming)
        self._kept.clear()
        self._with_grads = list(found)
        return _apart([grad.data for grad in found.values()])


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: Captured, *args: Any) -> tuple[Tensor, ...]:
        outputs, ctx.claim = captured.forward(args)
        ctx.captured = captured
        # Autograd then notices if one of them changes before the backward pass.
        watched = [args[at] for at in (*captured.weights, *captured.saved_inputs)]
        ctx.save_for_backward(*watched, *(outputs[at] for at in captured.saved_outputs))
        ctx.mark_non_differentiable(
            *(each for each, has in zip(outputs, captured.is_differentiable, strict=True) if not has)
        )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        captured: Captured = ctx.captured
        if [weight.data_ptr() for weight in ctx.saved_tensors[: len(captured.weights)]] != captured.addresses:
            raise RunError("A weight moved between the forward and the backward pass. Pass graphs=False to optimize.")
        is_last = not tensors.keeps_graph()
        wanted = [grad for grad, has in zip(incoming, captured.is_differentiable, strict=True) if has]
        grads = captured.backward(wanted, is_last)
        if is_last:
            ctx.claim = ctx.captured = None
        return None, *map(grads.get, range(len(ctx.needs_input_grad) - 1))


def _inputs(args: Sequence[Any]) -> list[Tensor]:
    return [each for each in args if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)]


def _leaves(args: Sequence[Any], stand_ins: Sequence[Tensor]) -> list[Any]:
    """New leaves: on the weights' own memory, and the stand-ins for the other tensors."""
    others = iter(stand_ins)

    def leaf(tensor: Tensor) -> Tensor:
        own = tensor.detach() if isinstance(tensor, nn.Parameter) else next(others)
        return own.requires_grad_(tensor.requires_grad)

    return [leaf(each) if isinstance(each, Tensor) else each for each in args]


def _grads(outputs: Sequence[Tensor], given: Sequence[Any], incoming: list[Tensor]) -> dict[int, Tensor]:
    leaves = {at: each for at, each in enumerate(given) if isinstance(each, Tensor) and each.requires_grad}
    roots = [each for each in outputs if each.requires_grad]
    with without_autocast(outputs[0].device):
        grads = torch.autograd.grad(roots, list(leaves.values()), incoming, retain_graph=True, allow_unused=True)
    return {at: grad for at, grad in zip(leaves, grads, strict=True) if grad is not None}


def _apart(grads: list[Tensor]) -> list[Tensor]:
    """Autograd takes each for its own, so two weights must not get the same memory."""
    spans = [(each.data_ptr(), each.data_ptr() + span_of(each) * each.element_size()) for each in grads]
    return [
        grad.clone() if any(start < last and first < end for first, last in spans[:at]) else grad
        for at, (grad, (start, end)) in enumerate(zip(grads, spans, strict=True))
    ]


def _address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
