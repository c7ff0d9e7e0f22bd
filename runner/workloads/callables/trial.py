"""One trial call of a user's function, to learn what kind of step it is."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch

from runner.dtypes import TORCH_NAMES, short_name
from runner.flops.counter import count
from runner.tensors import storages_of, tensors_in
from runner.torch_private import dispatch
from runner.torch_private import tensors as private
from runner.undo import UndoLog
from runner.workloads.instance import named_loss, named_loss_or_sum, sum_of_floating_outputs


@dataclass(frozen=True)
class Trial:
    """It holds no tensor, so it serves every build of the function."""

    own_step: str | None = None
    """backward or train, where the function runs that itself."""
    calls_backward: bool = False
    """As against `autograd.grad` or `torch.func.grad` alone."""
    loss: Callable[[Any], torch.Tensor] = sum_of_floating_outputs
    matmul_dtype: str | None = None
    """The float format of most of its matrix work."""
    output_dtypes: frozenset[torch.dtype] = frozenset()
    has_hidden_weights: bool = False
    """Its result depends on parameters that are not among those given."""


def try_step(step: Callable[[], Any], leaves: Sequence[torch.Tensor], *, with_gradients: bool) -> Trial:
    """Call `step` eagerly, up to three times. It may train `leaves`, the weights and inputs that take a gradient."""
    try:
        call = _Call(step, with_gradients)
    except Exception:
        if with_gradients:
            raise
        call = _Call(step, True)  # It may need a graph for a backward pass of its own.
    outputs = tensors_in(call.outputs)
    dtypes = frozenset(output.dtype for output in outputs)
    # A gradient penalty calls `autograd.grad` on the way to a loss, which is still ours to differentiate.
    returns_a_loss = with_gradients and not any(call.backwards) and any(output.requires_grad for output in outputs)
    if call.backwards and not returns_a_loss:
        own_step = "train" if _updates(step, leaves) else "backward"
        return Trial(own_step, any(call.backwards), matmul_dtype=call.matmul_dtype, output_dtypes=dtypes)
    behind = _leaves_behind(outputs)
    hidden = behind.keys() - set(map(id, leaves))
    has_hidden = any(isinstance(behind[key], torch.nn.Parameter) for key in hidden)
    return Trial(None, False, _find_loss(call.outputs), call.matmul_dtype, dtypes, has_hidden)


class _Call:
    def __init__(self, step: Callable[[], Any], with_gradients: bool) -> None:
        self.outputs: Any = None
        self.backwards: list[bool] = []
        """For each backward pass, whether it adds to `.grad`."""
        enter_autocast, autocasts = torch.autocast.__enter__, []

        def note_autocast(context: Any) -> Any:
            entered = enter_autocast(context)
            if torch.is_autocast_enabled(context.device):
                autocasts.append(torch.get_autocast_dtype(context.device))
            return entered

        def call() -> Any:
            self.outputs = step()
            return self.outputs

        with UndoLog() as undo, torch.set_grad_enabled(with_gradients):
            private.watch_backward(self.backwards.append, undo)
            undo.set_attribute(torch.autocast, "__enter__", note_autocast)
            shares = count(call).hardware_by_dtype or {}
        most = max(shares.items(), key=itemgetter(1), default=(None, 0))[0]
        # Torch has no autocast on meta.
        most = short_name(autocasts[0]) if most == "fp32" and autocasts else most
        self.matmul_dtype = most if most in TORCH_NAMES else None


def _find_loss(outputs: Any) -> Callable[[Any], torch.Tensor]:
    """A scalar is the loss if it trains all that the outputs do. A router's auxiliary loss does not."""
    if named_loss(outputs) is not None:
        return named_loss_or_sum
    tensors = tensors_in(outputs)
    everything = _leaves_behind(tensors).keys()
    scalars = [
        position
        for position, tensor in enumerate(tensors)
        if tensor.numel() == 1 and tensor.requires_grad and _leaves_behind([tensor]).keys() == everything
    ]
    if not scalars or len(tensors) == 1:
        return sum_of_floating_outputs
    # Of a total and its terms, the total has the most behind it.
    position = max(scalars, key=lambda position: len(_nodes_behind([tensors[position]])))
    return lambda outputs: tensors_in(outputs)[position]


def _nodes_behind(tensors: Iterable[torch.Tensor]) -> set[Any]:
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    found = set()
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def _leaves_behind(tensors: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    return {id(node.variable): node.variable for node in _nodes_behind(tensors) if hasattr(node, "variable")}


def _updates(step: Callable[[], Any], weights: Sequence[torch.Tensor]) -> bool:
    """By the operators that run, which show an update on meta too, and one through `.data`."""
    before, updates, update_loss_scale = storages_of(weights), [], private.update_loss_scale

    class Writes(dispatch.TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            # A GradScaler skips its first updates.
            updates.append(op is update_loss_scale or not before.isdisjoint(_written_by(op, args, kwargs)))
            return op(*args, **kwargs)

    with torch.compiler.set_stance("force_eager"), torch.enable_grad(), Writes():
        step()
    return any(updates) or before != storages_of(weights)


def _written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[torch.UntypedStorage]:
    arguments = schema.arguments if (schema := dispatch.schema_of(op)) else []
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    return storages_of(tensors_in(written))
