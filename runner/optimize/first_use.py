"""Compares a fast path with the model's own code on one real call, and leaves no trace in the job.

The own code runs twice, the second time with the last bits of its inputs changed and with other random numbers. How far
its two results lie apart is what rounding, routing and dropout can do, and the fast path gets a few times that.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.accuracy.samples import Sample, coarsest_format, device_of
from runner.optimize.kernels.ahead import awaiting_builds, builds_ahead, rehearsal
from runner.tensors import tensors_in
from runner.torch_private import dispatch, modules
from runner.undo import UndoLog

FACTOR, FACTOR_IF_RANDOM = 6, 2
# Two draws of a tensor as small as this can be alike by chance.
FEW_ELEMENTS = 256
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
LAST_BIT = {"bf16": 2**-7, "fp16": 2**-10, "tf32": 2**-10}
LAST_BIT_OTHERWISE = 2**-18
"""Several of float32's, since a long sum in another order loses more than one."""


def difference(
    fast: Callable[..., Any], own: Callable[..., Any], call: Sample, weights: Mapping[str, Tensor] | None = None
) -> str | None:
    """None where outputs and gradients agree. `weights` are read by both functions, which must not change them."""
    device = device_of(tensors := list(call.tensors().values()))
    last_bit = LAST_BIT.get(coarsest_format(tensors, call.autocast), LAST_BIT_OTHERWISE)
    with _unnoticed(device):
        before = _random_state(device)
        # torch keeps one cuDNN plan a shape, for the first gradient's strides. The fast path's may differ from these.
        with sdpa_kernel(NOT_CUDNN) if device.type == "cuda" else nullcontext():
            expected = _observe(own, call.copied(), weights or {}, device)
            is_random = not torch.equal(before, _random_state(device))
            noise = _distances(_observe(own, _jittered(call, last_bit, device), weights or {}, device), expected)
        with awaiting_builds():
            found = _observe(fast, call.copied(), weights or {}, device)
    if [each.shape for each in found.values()] != [each.shape for each in expected.values()]:
        return "its results have other shapes"
    for name, error in _distances(found, expected).items():
        size = _norm(expected[name])
        if is_random and expected[name].numel() < FEW_ELEMENTS:
            continue
        allowed = (FACTOR_IF_RANDOM if is_random else FACTOR) * noise[name] + 2 * last_bit * size
        if allowed < torch.inf and not error <= allowed:
            return f"{name} is off by {error:.3g}, at a norm of {size:.3g}, where {allowed:.3g} is allowed"
    return None


def rehearse(fast: Callable[..., Any], call: Sample, weights: Mapping[str, Tensor] | None = None) -> None:
    """Start building the kernels that this call needs, where that can be done. `difference` waits for them."""
    device = device_of(call.tensors().values())
    # cuDNN may take seconds over its first attention. The second turn spends them while the kernels are built.
    for attention in (partial(sdpa_kernel, NOT_CUDNN), nullcontext) if builds_ahead(device) else ():
        with _unnoticed(device), attention(), rehearsal():
            _observe(fast, call.copied(), weights or {}, device)


@contextmanager
def _unnoticed(device: torch.device) -> Iterator[None]:
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        # Activation checkpointing around this call counts the tensors that are saved inside it.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _jittered(call: Sample, last_bit: float, device: torch.device) -> Sample:
    """A mask gets no gradient, and stays as it is where anything else does."""
    copy, generator = call.copied(), torch.Generator(device).manual_seed(1)
    floats = [each for each in copy.tensors().values() if each.is_floating_point() and 0 not in each.stride()]
    for tensor in [each for each in floats if each.requires_grad] or floats:
        if tensor.device == device:
            tensor.detach().mul_(torch.empty_like(tensor).bernoulli_(generator=generator).mul_(-last_bit).add_(1))
    return copy


def _observe(
    function: Callable[..., Any], call: Sample, weights: Mapping[str, Tensor], device: torch.device
) -> dict[str, Tensor]:
    leaves = {name: each for name, each in {**call.tensors(), **weights}.items() if each.requires_grad}
    # A function may write to its input, which autograd forbids for a leaf.
    copies = {id(each): _writable(each) for each in call.tensors().values()}
    args, kwargs = dispatch.tree_map_only(Tensor, lambda each: copies[id(each)], (call.args, call.kwargs))
    outputs = [each for each in tensors_in(function(*args, **kwargs)) if each.is_floating_point()]
    found = {f"output {index}": each.detach() for index, each in enumerate(outputs)}
    if roots := [each for each in outputs if each.requires_grad] if leaves else []:
        generator = torch.Generator(device).manual_seed(0)
        # In each output's layout, as the model's own gradients are.
        given = [torch.empty_like(x).copy_(torch.randn(x.shape, generator=generator, device=device)) for x in roots]
        with torch.autocast(device.type, enabled=False), UndoLog() as undo:
            # A hook on a weight may update it, or add to a sum of its gradients.
            modules.hide_gradient_hooks(weights.values(), undo)
            grads = torch.autograd.grad(roots, list(leaves.values()), given, materialize_grads=True)
        found |= {f"the gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return found


def _writable(tensor: Tensor) -> Tensor:
    if not (tensor.requires_grad and torch.is_grad_enabled()) or 0 in tensor.stride():
        return tensor
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _distances(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    """Equal infinities, as in a mask, are no distance apart."""
    return {name: _norm((found[name] - each).masked_fill_(found[name] == each, 0)) for name, each in expected.items()}


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))
