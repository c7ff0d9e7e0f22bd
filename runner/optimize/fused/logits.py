"""Logits that are computed only if something reads them.

A head returns `LazyLogits`. Views, casts, a choice of tokens, a bias, scaling and soft-capping give more of them, and
`cross_entropy` of one runs the fused loss on the head's input. Any other use computes them, and from then on they act
as the model's own would. So no model's code has to be recognised, and the loss may as well stand in the user's loop.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.optimize.fused.formula import Formula, as_positions, run_on_meta
from runner.tensors import autocast_dtype, without_autocast
from runner.torch_private import dispatch, tensors

aten = torch.ops.aten

Loss = Callable[[Formula, Tensor, int, str], Tensor | None]
"""Given the labels, the ignored one and the reduction. None leaves the loss to torch."""
# They reach the data by no operator.
RAW_READS = {
    "__array__", "__deepcopy__", "__dlpack__", "__format__", "__reduce_ex__", "__repr__", "data_ptr", "numpy",
    "share_memory_", "storage", "tolist", "untyped_storage",
}  # fmt: skip
ADDITIONS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__)


class _WouldRead(Exception):
    pass


@dataclass
class _Family:
    """The logits of one call of a head, and all that were made from them."""

    loss: Loss
    note_read: Callable[[], None]
    members: list[weakref.ref["_Value"]] = field(default_factory=list)
    is_read: bool = False
    may_read: bool = True

    @contextmanager
    def not_reading(self) -> Iterator[None]:
        self.may_read = False
        try:
            yield
        finally:
            self.may_read = True

    def read(self) -> None:
        """All at once, so that a write to one cannot change another that was made before it."""
        if not self.may_read:
            raise _WouldRead
        if not self.is_read:
            self.is_read = True
            self.note_read()
            for member in filter(None, [each() for each in self.members]):
                member.get()


class _Value:
    def __init__(self, family: _Family, compute: Callable[[], Tensor]) -> None:
        self.family, self._found = family, compute
        family.members.append(weakref.ref(self))

    def get(self) -> Tensor:
        if not isinstance(self._found, Tensor):
            with torch.no_grad(), torch.inference_mode(False):
                self._found = self._found()  # type: ignore[assignment]
        return self._found  # type: ignore[return-value]


class LazyLogits(Tensor):
    value: _Value
    formula: Formula

    @staticmethod
    def of(like: Tensor, device: torch.device, value: _Value, formula: Formula) -> "LazyLogits":
        logits: LazyLogits = tensors.new_wrapper(LazyLogits, like, device)
        logits.value, logits.formula = value, formula
        return logits

    @property
    def is_unread(self) -> bool:
        return not self.value.family.is_read

    def read(self) -> Tensor:
        self.value.family.read()
        return self.value.get()

    def then(self, formula: Formula, op: Any, *args: Any, **kwargs: Any) -> "LazyLogits":
        """The result of `op`, which `formula` describes. Nothing may change `args` later."""
        source = self.value
        value = _Value(source.family, lambda: op(source.get(), *args, **kwargs))
        return LazyLogits.of(run_on_meta(op, self, *args, **kwargs), self.device, value, formula)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with tensors.without_subclass_functions():
            if func is functional.cross_entropy and (loss := _fused_loss(*args, **kwargs)) is not None:
                return loss
            if func in ADDITIONS and len(args) == 2 and not kwargs and (biased := _biased(*args)) is not None:
                return biased
            if name in RAW_READS and isinstance(args[0], cls):
                return func(args[0].read().detach().requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
            # The fused loss has no gradient of the logits to show. FSDP2's hook only wants to know the time.
            if name == "retain_grad" or (name == "register_hook" and not _is_fsdps(args[1])):
                args[0].read()
            if dispatch.modes() and args and isinstance(args[0], cls) and args[0].is_unread:
                # A mode that counts bytes or memory must not see a cast or a copy that is only noted.
                with suppress(_WouldRead), dispatch.modes_off(), args[0].value.family.not_reading():
                    return func(*args, **kwargs)
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and first.is_unread:
            is_detached = func is aten.detach.default
            rest = (as_positions(first, args[1]),) if func is aten.index.Tensor else args[1:]
            if formula := first.formula if is_detached else first.formula.after(func, first, *rest, **kwargs):
                is_followed = formula.is_followed and torch.is_grad_enabled() and not is_detached
                return first.then(replace(formula, is_followed=is_followed), func, *rest, **kwargs)
        real_args, real_kwargs = dispatch.tree_map(lambda x: x.read() if isinstance(x, cls) else x, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        return first if isinstance(first, cls) and result is real_args[0] else result


def _is_fsdps(hook: object) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


def lazy_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: Loss, note_read: Callable[[], None]
) -> Tensor:
    """hidden @ weight.T + bias, of tensors in one dtype that nothing else will change."""
    logits: Tensor = _Head.apply(hidden, weight, bias, _Family(loss, note_read))
    return logits


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, family: _Family) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        with dispatch.modes_off():
            like = torch.empty((*hidden.shape[:-1], len(weight)), dtype=hidden.dtype, device="meta")
        value = _Value(family, partial(_product, hidden, weight, bias))
        return LazyLogits.of(like, hidden.device, value, Formula(hidden, weight, bias, hidden.dim() - 1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (hidden, weight), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.flatten(0, -2)
        grad_weight = rows.T @ hidden.flatten(0, -2) if needs[1] else None
        return grad @ weight if needs[0] else None, grad_weight, rows.sum(0) if needs[2] else None, None


def _product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with without_autocast(hidden.device):
        return functional.linear(hidden, weight, bias)


def _biased(one: Any, other: Any) -> Tensor | None:
    """Above autograd, where the formula's bias gets a gradient."""
    logits, bias = (one, other) if isinstance(one, LazyLogits) else (other, one)
    if not logits.is_unread or not (formula := logits.formula.plus(bias, logits)):
        return None
    is_followed = formula.is_followed and torch.is_grad_enabled()
    result: Tensor = _Biased.apply(logits, bias.clone(), replace(formula, is_followed=is_followed))
    return result


class _Biased(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, bias: Tensor, formula: Formula) -> Tensor:
        ctx.set_materialize_grads(False)
        with dispatch.modes_off():
            return logits.then(formula, aten.add.Tensor, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        # Autograd sums a gradient over the axes that were broadcast.
        return grad, grad, None


class _After(torch.autograd.Function):
    """Keeps the logits in the backward pass, with no gradient: FSDP2 and DDP wait for their turn."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, plain_loss: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.plain_loss = plain_loss
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        if not torch.is_grad_enabled():
            return grad, None, None
        # The gradient will be differentiated too, which only torch's own loss allows.
        (logits,) = ctx.saved_tensors
        logits.read()
        return None, torch.autograd.grad(ctx.plain_loss(logits), logits, grad, create_graph=True)[0], None


def _fused_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """It takes the arguments of `cross_entropy`."""
    if not isinstance(input, LazyLogits) or not input.is_unread or not input.formula.is_followed:
        return None
    is_plain = all(each is None for each in (weight, size_average, reduce)) and not label_smoothing
    is_plain &= reduction in ("mean", "sum")
    has_labels = type(target) is Tensor and target.dtype == torch.int64 and target.device == input.device
    fits = input.formula.axis == 1 and target.shape == input.shape[:1] + input.shape[2:] and target.numel() > 0
    if not (is_plain and has_labels and fits and torch.is_grad_enabled() and input.requires_grad):
        return None
    loss = input.value.family.loss(input.formula, target.flatten(), ignore_index, reduction)
    if loss is None:
        return None
    # Autocast runs this loss in float32.
    dtype = torch.float32 if autocast_dtype(input.device) else input.dtype
    plain_loss = partial(functional.cross_entropy, target=target, ignore_index=ignore_index, reduction=reduction)
    result: Tensor = _After.apply(loss.to(dtype), input, plain_loss)
    return result
