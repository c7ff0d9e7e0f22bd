"""Run an operator on meta: quickly, and even where its result depends on values."""

from collections.abc import Callable
from typing import Any

import torch

from runner.flops.operators import SCALAR_TYPES, Operator, plain_tensors
from runner.flops.values import (
    KNOWN,
    MOST_BYTES,
    Certainty,
    Replay,
    certainty_of,
    forget,
    is_known,
    remember,
    storage_id,
    values_of,
)
from runner.tensors import tensors_in
from runner.torch_private import dispatch
from runner.undo import UndoLog

META = torch.device("meta")
JOIN_A_BIAS = {"aten::add", "aten::add_", "aten::where", "aten::masked_fill", "aten::masked_fill_"}
KEEP_A_MASK = JOIN_A_BIAS | {"aten::clone", "aten::_to_copy", "aten::repeat", "aten::cat", "aten::constant_pad_nd"}
KEEP_A_MASK |= {"aten::index"}
WEIGH_A_CHOICE = JOIN_A_BIAS | {"aten::mul", "aten::mul_", "aten::div", "aten::scatter", "aten::scatter_"}
WEIGH_A_CHOICE |= {"aten::scatter_add", "aten::scatter_add_", "aten::index_put", "aten::index_put_"}
OVERWRITE = {"aten::fill_", "aten::zero_", "aten::copy_"}
READS_A_VALUE = "aten::_local_scalar_dense"
NEEDS_VALUES = (
    "The step needs the values of a tensor on meta. They are known for tensors that the step makes from constants, "
    "positions and real tensors, and for those made earlier inside `with on_meta():`."
)


class MetaRunner:
    """Most meta kernels are written in Python, and a model calls each with few shapes, so results are memoised."""

    def __init__(self) -> None:
        self._layouts: dict[Any, Callable[[tuple[Any, ...]], Any]] = {}
        self.used_assumption = False
        self.guesses: int | None = None
        """Set it to 0 to take 1 for each unknown number that the host reads, such as a logged loss. It counts them."""

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> Any:
        needs_values = operator.needs_values and operator.name not in KERNELS
        if needs_values or (operator.is_copy and not _lands_on_meta(args, kwargs)):
            return self._with_values(operator, args, kwargs, inputs)
        # Most calls have only weights and activations for arguments, and so nothing to keep or to forget.
        touches_values = not inputs or any(map(is_known, inputs)) or operator.name in OVERWRITE
        replay = _replay(operator, args, kwargs, inputs) if touches_values else None
        result = self._memoised(operator, args, kwargs)
        if touches_values and operator.writes:
            for written in operator.written(args, kwargs):
                forget(written)
        if replay and operator.is_in_place:
            replay.writes(args[0])
        elif replay:
            replay.gives(plain_tensors((result,)))
        elif operator.name == "aten::topk":
            _assume_top_k(args[0], result[0], result[1], args[2] if len(args) > 2 else -1)
        elif operator.name in ("aten::argmax", "aten::max") and len(args) > 1 and isinstance(args[1], int):
            _spread_evenly(plain_tensors((result,))[-1], args[0].shape, args[1])
        return result

    def _memoised(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kernel = KERNELS.get(operator.name, operator.op)
        if not operator.is_pure:
            return kernel(*args, **kwargs)
        key = (operator, torch.get_default_dtype(), _key(args), (*kwargs, _key(kwargs.values())) if kwargs else ())
        if rebuild := self._layouts.get(key):
            return rebuild(args)
        result = kernel(*args, **kwargs)
        if operator.is_in_place:
            self._layouts[key] = (lambda _: None) if result is None else (lambda given: given[0])
        elif _is_fresh(result, args):
            self._layouts[key] = _rebuilder(result)
        return result

    def _with_values(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor]
    ) -> Any:
        if operator.name == "aten::index":
            # A boolean index is the positions that it selects, whatever the table holds.
            indices = [part for index in args[1] for part in self._positions(index)]
            args, inputs = (args[0], indices), tensors_in((args[0], indices))
        replay = _replay(operator, args, kwargs, inputs)
        try:
            result = operator.op(*args, **kwargs)
        except (RuntimeError, NotImplementedError) as error:
            real = {id(tensor): self._use(tensor) for tensor in inputs}
            if any(value is None for value in real.values()):
                if self.guesses is not None and operator.name == READS_A_VALUE and args[0].is_floating_point():
                    self.guesses += 1
                    return 1.0
                error.add_note(NEEDS_VALUES)
                raise
            args, kwargs = dispatch.tree_map_only(torch.Tensor, lambda tensor: real[id(tensor)], (args, kwargs))
            result = operator.op(*args, **kwargs)
            worst = max(map(certainty_of, inputs))
            return (
                result
                if operator.is_copy
                else dispatch.tree_map_only(torch.Tensor, lambda t: _on_meta(t, worst), result)
            )
        if replay:
            replay.gives(plain_tensors((result,)))
        return result

    def _positions(self, index: torch.Tensor | None) -> list[torch.Tensor | None]:
        if index is None or index.dtype != torch.bool or not index.dim() or (real := self._use(index)) is None:
            return [index]
        return [_on_meta(positions, certainty_of(index)) for positions in real.nonzero(as_tuple=True)]

    def _use(self, tensor: torch.Tensor) -> torch.Tensor | None:
        certainty = certainty_of(tensor)
        self.used_assumption |= certainty == Certainty.ASSUMED
        return None if certainty == Certainty.BIAS_LEFT_OUT else values_of(tensor, certainty)


def answer_for_autocast_on_meta(undo: UndoLog) -> None:
    """Some releases of transformers ask whether it is on, and torch raises."""
    is_on = torch.is_autocast_enabled

    def answer(*args: Any, **kwargs: Any) -> bool:
        return "meta" not in (*args, *kwargs.values()) and is_on(*args, **kwargs)

    undo.set_attribute(torch, "is_autocast_enabled", answer)


def _lands_on_meta(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return bool((kwargs.get("device") or args[0].device) == META)


def _on_meta(real: torch.Tensor, certainty: Certainty) -> torch.Tensor:
    twin = torch.empty_like(real, device=META)
    remember(twin, lambda: real, certainty)
    return twin


def _replay(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor]
) -> Replay | None:
    """How to get the call's values later, if they can be got."""
    unknown = [tensor for tensor in inputs if tensor.is_meta and storage_id(tensor) not in KNOWN]
    if unknown and operator.name in OVERWRITE and _fills_storage(args[0]) and all(map(is_known, inputs[1:])):
        target = args[0]
        remember(target, lambda shape=target.shape: torch.zeros(shape, device="cpu"), Certainty.EXACT)  # type: ignore[misc]
    elif unknown and operator.name in WEIGH_A_CHOICE and _could_be_routing_weights(inputs, unknown):
        return Replay(operator.op, args, kwargs, Certainty.ASSUMED)
    elif unknown and not (operator.name in JOIN_A_BIAS and _could_be_mask(inputs, unknown)):
        return None
    if not operator.is_replayable or any(not tensor.is_meta and not _is_worth_keeping(tensor) for tensor in inputs):
        return None
    # Nothing but a mask may be made of values that were left out.
    certainties = {certainty_of(tensor) for tensor in inputs}
    if Certainty.BIAS_LEFT_OUT in certainties or not all(map(is_known, unknown)):
        stays_float = (kwargs.get("dtype") or torch.float32).is_floating_point
        if operator.name not in KEEP_A_MASK or not stays_float or Certainty.ASSUMED in certainties:
            return None
    return Replay(operator.op, args, kwargs, Certainty.BIAS_LEFT_OUT)


def _could_be_mask(inputs: list[torch.Tensor], unknown: list[torch.Tensor]) -> bool:
    return len(unknown) < len(inputs) and all(tensor.is_floating_point() and tensor.dim() >= 3 for tensor in unknown)


def _could_be_routing_weights(inputs: list[torch.Tensor], unknown: list[torch.Tensor]) -> bool:
    """Activations are larger than the choice that routes them."""
    choices = [tensor.numel() for tensor in inputs if certainty_of(tensor) == Certainty.ASSUMED]
    return bool(choices) and all(tensor.is_floating_point() and tensor.numel() <= max(choices) for tensor in unknown)


def _is_worth_keeping(real: torch.Tensor) -> bool:
    # Large floating-point inputs are data, and no mask is worth a copy of each.
    return real.nbytes <= (MOST_BYTES // 8 if real.is_floating_point() else MOST_BYTES)


def _fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _spread_evenly(indices: torch.Tensor, scores: torch.Size, dim: int) -> Callable[[], torch.Tensor]:
    """A dropless mixture of experts does the same work however it routes, so any valid choice gives its count."""
    last = dim if indices.dim() == len(scores) > 0 else None
    shape = (indices if last is None else indices.movedim(last, -1)).shape

    def chosen() -> torch.Tensor:
        in_turn = (torch.arange(shape.numel(), device="cpu") % (scores[dim] if scores else 1)).view(shape)
        return in_turn if last is None else in_turn.movedim(-1, last)

    remember(indices, chosen, Certainty.ASSUMED)
    return chosen


def _assume_top_k(scores: torch.Tensor, values: torch.Tensor, indices: torch.Tensor, dim: int) -> None:
    if not scores.dim():
        return
    if certainty_of(scores) == Certainty.BIAS_LEFT_OUT:
        # Sparse attention chooses among the keys that its mask leaves, and as many whichever they are.
        top_k = Replay(torch.ops.aten.topk.default, (scores, indices.shape[dim], dim), {}, Certainty.BIAS_LEFT_OUT)
        top_k.certainty = Certainty.ASSUMED
        top_k.gives([values, indices])
        return
    whole, chosen = scores.shape, _spread_evenly(indices, scores.shape, dim)
    remember(values, lambda: torch.full(chosen().shape, 2.0, device="cpu"), Certainty.ASSUMED)
    # Some routers keep the scores that reach the last chosen one.
    if _fills_storage(scores):
        remember(scores, lambda: torch.ones(whole, device="cpu").scatter(dim, chosen(), 2.0), Certainty.ASSUMED)


def _key(values: Any) -> tuple[Any, ...]:
    return tuple(
        [
            (value.shape, value.stride(), value.dtype, value.is_meta)
            if type(value) not in SCALAR_TYPES and isinstance(value, torch.Tensor)
            else _key(value)
            if type(value) is list
            else (type(value), value)
            for value in values
        ]
    )


def _is_fresh(result: Any, args: tuple[Any, ...]) -> bool:
    outputs = result if isinstance(result, tuple) else (result,)
    tensors = [output for output in outputs if output is not None]
    if not all(type(each) is torch.Tensor and each.is_meta and each.layout is torch.strided for each in tensors):
        return False
    return {storage_id(each) for each in tensors}.isdisjoint(map(storage_id, tensors_in(args)))


def _rebuilder(result: Any) -> Callable[[tuple[Any, ...]], Any]:
    if result is None:
        return lambda _: None
    if isinstance(result, tuple):
        parts = [_rebuilder(part) for part in result]
        return lambda args: tuple([part(args) for part in parts])
    shape, stride, dtype = result.shape, result.stride(), result.dtype
    return lambda _: torch.empty_strided(shape, stride, dtype=dtype, device=META)


def _grouped_product(
    left: torch.Tensor, right: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> torch.Tensor:
    """Torch's meta kernel refuses all but bf16, though the real ones take more."""
    both = left.dim() == right.dim()
    groups = () if not both else (len(offs),) if left.dim() == 2 else (len(left),)
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=out_dtype or left.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    "aten::_grouped_mm": _grouped_product,
    # Some torches give the gradients of grouped keys and values as many heads as the queries have.
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": lambda _, query, key, value, *__, **___: tuple(
        torch.empty_permuted(each.shape, (0, 2, 1, 3), dtype=each.dtype, device=META) for each in (query, key, value)
    ),
    # Torch has none for CTC, since the size of a workspace that only its backward reads depends on the targets.
    "aten::_ctc_loss": lambda scores, *_: (scores.new_empty(scores.shape[1]), scores.new_empty(0)),
    "aten::_ctc_loss_backward": lambda _, scores, *__: torch.empty_like(scores),
}
