"""One block's forward and backward pass as two CUDA graphs. Only copies leave them, so a replay overwrites nothing."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import RunError
from runner.optimize.compile.graphs import Runnable
from runner.tensors import without_autocast
from runner.torch_private import tensors


class Pools:
    """The memory that graphs share.

    A backward graph leaves nothing in its pool, so those can run in any order. A forward graph leaves its saved
    activations, perhaps where an earlier one has its temporaries.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream, self.forward, self.backward = (
            stream,
            torch.cuda.graph_pool_handle(),
            torch.cuda.graph_pool_handle(),
        )
        self.captured = 0
        self.waiting: weakref.WeakSet[_Claim] = weakref.WeakSet()
        """The forward passes whose backward pass may still come."""


class _Claim:
    def __init__(self, order: int) -> None:
        self.order = order


def why_not_capturable(compiled: Runnable, args: Sequence[Any], stream: torch.cuda.Stream) -> str | None:
    """A capture that fails halfway leaves the random generator unusable, so the work is tried first, on its stream."""
    if any(isinstance(each, Tensor) and not (type(each) in (Tensor, nn.Parameter) and each.is_cuda) for each in args):
        return "it takes a tensor that is not a plain one on the device"
    given, before = _static(args), torch.cuda.get_sync_debug_mode()
    inputs = [each for each in given if isinstance(each, Tensor)]
    versions = list(map(tensors.version_of, inputs))
    try:
        with torch.random.fork_rng([stream.device]), _on(stream), warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            outputs = compiled(*given)
            if not all(isinstance(each, Tensor) and each.is_cuda for each in outputs):
                return "it returns something other than tensors on the device"
            _grads(outputs, given, [torch.zeros_like(each) for each in outputs if each.requires_grad])
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    finally:
        torch.cuda.set_sync_debug_mode(before)
    storages = [each.untyped_storage().data_ptr() for each in outputs]
    if len(set(storages) - {each.untyped_storage().data_ptr() for each in inputs}) < len(storages):
        return "it returns a view of another input or output"
    return "it writes to an input or a buffer" if versions != list(map(tensors.version_of, inputs)) else None


class Captured:
    def __init__(self, compiled: Runnable, args: Sequence[Any], pools: Pools, incoming: list[Tensor]) -> None:
        """`incoming` holds the gradients of the outputs. The copies of a block share it, and the first fills it."""
        self._pools, self._order, self._incoming = pools, pools.captured, incoming
        pools.captured += 1
        given = _static(args)
        self.weights = [at for at, each in enumerate(args) if isinstance(each, nn.Parameter)]
        self.addresses = [args[at].data_ptr() for at in self.weights]
        self._inputs = {
            at: _span(each.detach())
            for at, each in enumerate(given)
            if isinstance(each, Tensor) and at not in self.weights
        }
        self._forward, outputs = _capture(lambda: compiled(*given), pools.stream, pools.forward)
        self.is_differentiable = [each.requires_grad for each in outputs]
        incoming[:] = incoming or [torch.empty_like(each) for each in outputs if each.requires_grad]
        self._backward, grads = _capture(lambda: _grads(outputs, given, incoming), pools.stream, pools.backward)
        # The pools get all but the saved activations back, for the next block to use.
        self._owners = owners_of_saved(outputs)
        self._outputs = list(map(_borrowed, outputs))
        self._grads = {at: _borrowed(grad) for at, grad in grads.items() if grad is not None}

    @property
    def is_free(self) -> bool:
        return all(claim.order < self._order for claim in self._pools.waiting)

    def __call__(self, *args: Any) -> Any:
        return _Replay.apply(self, *args)

    def forward(self, args: Sequence[Any]) -> tuple[list[Tensor], _Claim]:
        for at, static in self._inputs.items():
            static.copy_(_span(args[at]))
        self._forward.replay()
        self._pools.waiting.add(claim := _Claim(self._order))
        return [each.clone() for each in self._outputs], claim

    def backward(self, incoming: Sequence[Tensor]) -> dict[int, Tensor]:
        for static, grad in zip(self._incoming, incoming, strict=True):
            static.copy_(grad)
        self._backward.replay()
        grads = {at: torch.empty_like(grad) for at, grad in self._grads.items()}
        tensors.foreach_copy_(list(grads.values()), list(self._grads.values()))
        return grads


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: Captured, *args: Any) -> tuple[Tensor, ...]:
        outputs, ctx.claim = captured.forward(args)
        ctx.captured = captured
        # Autograd then notices a weight that changes before the backward pass.
        ctx.save_for_backward(*(args[at] for at in captured.weights))
        ctx.mark_non_differentiable(
            *(each for each, has in zip(outputs, captured.is_differentiable, strict=True) if not has)
        )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        captured: Captured = ctx.captured
        if [weight.data_ptr() for weight in ctx.saved_tensors] != captured.addresses:
            raise RunError("A weight moved between the forward and the backward pass. Pass graphs=False to optimize.")
        grads = captured.backward([grad for grad, has in zip(incoming, captured.is_differentiable, strict=True) if has])
        if not tensors.keeps_graph():
            ctx.claim = ctx.captured = None
        return None, *map(grads.get, range(len(ctx.needs_input_grad) - 1))


def owners_of_saved(outputs: Sequence[Tensor]) -> list[object]:
    """They keep what the backward pass needs, and not the outputs. The `grad_fn` of a Python function owns nothing."""
    return [each.view_as(each).grad_fn for each in outputs]


def _static(args: Sequence[Any]) -> list[Any]:
    """New leaves: on the weights' own memory, and copies of the other tensors."""

    def leaf(tensor: Tensor) -> Tensor:
        plain = tensor.detach()
        own = (
            plain if isinstance(tensor, nn.Parameter) else _span(plain).clone().as_strided(plain.shape, plain.stride())
        )
        return own.requires_grad_(tensor.requires_grad)

    return [leaf(each) if isinstance(each, Tensor) else each for each in args]


def _span(tensor: Tensor) -> Tensor:
    """All the memory from its first element to its last. Compiled code relies on its strides, whatever they are."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _grads(outputs: Sequence[Tensor], given: Sequence[Any], incoming: list[Tensor]) -> dict[int, Tensor | None]:
    leaves = {at: each for at, each in enumerate(given) if isinstance(each, Tensor) and each.requires_grad}
    roots = [each for each in outputs if each.requires_grad]
    with without_autocast(outputs[0].device):
        grads = torch.autograd.grad(roots, list(leaves.values()), incoming, retain_graph=True, allow_unused=True)
    return dict(zip(leaves, grads, strict=True))


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory, without owning it."""
    span = _span(tensor.detach())
    described = {"shape": (span.nbytes,), "typestr": "|u1", "data": (span.data_ptr(), False), "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described), device=tensor.device)
    return raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def _capture(work: Callable[[], Any], stream: torch.cuda.Stream, pool: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
    """`torch.cuda.graph` would wait for the device and empty the allocator's cache for each block."""
    graph = torch.cuda.CUDAGraph()
    with _on(stream):
        # A data loader's thread may pin memory meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return graph, work()
        finally:
            graph.capture_end()


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)
