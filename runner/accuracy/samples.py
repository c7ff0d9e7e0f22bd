"""One call's arguments, and the outputs and gradients that a function gives on a copy of them."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from runner.accuracy.check import GRADIENT
from runner.accuracy.tolerances import ROUNDING
from runner.devices.precision import uses_tf32
from runner.dtypes import short_name
from runner.tensors import tensors_in
from runner.torch_private import dispatch

Kept = TypeVar("Kept")


@dataclass
class Sample:
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    autocast: torch.dtype | None = None

    @classmethod
    def as_called(cls, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Self:
        """With the autocast that is on now."""
        device = device_of(tensors_in((args, kwargs))).type
        return cls(args, kwargs or {}, torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None)

    def copied(self, at_least: torch.dtype | None = None, *, on_host: bool = False) -> Self:
        """With tensors and modules of its own, since a call may write to them. Narrower floats become `at_least`."""
        copies: dict[int, Any] = {}

        def dtype_of(tensor: Tensor) -> torch.dtype:
            return (
                torch.promote_types(tensor.dtype, at_least) if at_least and tensor.is_floating_point() else tensor.dtype
            )

        def copy_of(value: Any) -> Any:
            if isinstance(value, Tensor):
                own = _same_layout(value.cpu() if on_host else value, dtype_of(value))
                copies.setdefault(id(value), own.requires_grad_(value.requires_grad))
            elif isinstance(value, nn.Module):
                module = copies.setdefault(id(value), copy.deepcopy(value).cpu() if on_host else copy.deepcopy(value))
                for tensor in [*module.parameters(), *module.buffers()] if at_least else ():
                    tensor.data = tensor.data.to(dtype_of(tensor))
            return copies.get(id(value), value)

        args, kwargs = dispatch.tree_map(copy_of, (tuple(self.args), self.kwargs))
        return type(self)(args, kwargs, None if at_least else self.autocast)

    def tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, value in [*enumerate(self.args), *self.kwargs.items()]:
            if isinstance(value, nn.Module):
                found |= dict(value.named_parameters())
            for index, tensor in enumerate(tensors_in(value)):
                found[f"argument {name}" + (f"[{index}]" if index else "")] = tensor
        return found

    def observe(
        self, function: Callable[..., Any], keep: Callable[[Tensor], Kept], *, inputs_too: bool = False
    ) -> dict[str, Kept]:
        """Call it on a copy, since gradients pile up. Each function draws the same random numbers."""
        leaves = {name: tensor for name, tensor in self.tensors().items() if tensor.requires_grad}
        device = device_of(self.tensors().values())
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            torch.set_grad_enabled(torch.is_grad_enabled()),
        ):
            outputs, given = self.call(function)
            found = {f"output {index}": keep(output) for index, output in enumerate(outputs)}
            if inputs_too or not outputs:
                found |= {f"{name} after the call": keep(tensor) for name, tensor in given.tensors().items()}
            # Each format holds these exactly, so that every precision gets the same ones.
            generator = torch.Generator().manual_seed(0)
            pairs = [(output, torch.randn(output.shape, generator=generator).bfloat16()) for output in outputs]
            if leaves and (pairs := [(output, grad.to(output)) for output, grad in pairs if output.requires_grad]):
                roots, grads = zip(*pairs, strict=True)
                torch.autograd.backward(roots, grads, inputs=list(leaves.values()))
        for name, leaf in leaves.items():
            found[GRADIENT + name] = keep(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)
        return found

    def call(self, function: Callable[..., Any]) -> tuple[list[Tensor], Self]:
        """The outputs, and the arguments as the function left them."""
        given = type(self)(*dispatch.tree_map(_writable, (self.args, self.kwargs)))
        with torch.autocast(device_of(self.tensors().values()).type, self.autocast, self.autocast is not None):
            return tensors_in(function(*given.args, **given.kwargs)), given


def device_of(tensors: Iterable[Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))


def coarsest_format(tensors: Sequence[Tensor], autocast: torch.dtype | None) -> str:
    """The name of the tolerance that applies to work on these tensors."""
    present = {short_name(dtype) for dtype in (autocast, *(tensor.dtype for tensor in tensors))}
    if "fp32" in present and uses_tf32(device_of(tensors).type):
        present.add("tf32")
    return next((name for name in ROUNDING if name in present), "fp32")


def _same_layout(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Compiled code relies on the strides, and a kernel that ignores them must meet them in the check too."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor.to(dtype, copy=True)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).to(dtype, copy=True).as_strided(tensor.shape, tensor.stride())


def _writable(value: Any) -> Any:
    """A function may write to its input, which autograd forbids for a leaf. Nothing can write to an expanded one."""
    if not (isinstance(value, Tensor) and value.requires_grad and value.layout == torch.strided):
        return value
    is_expanded = any(stride == 0 and size > 1 for size, stride in zip(value.shape, value.stride(), strict=True))
    return value if is_expanded else value.new_empty_strided(value.shape, value.stride()).copy_(value)
