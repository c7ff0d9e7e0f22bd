"""An open case: the tensors, and the step that is counted and timed."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import torch

from runner.dtypes import DType
from runner.errors import RunError
from runner.layout import Share
from runner.tensors import tensors_in
from runner.workloads.optimizer import Norm, Trainer, total_norm


def sum_of_floating_outputs(outputs: object, total: Callable[[torch.Tensor], torch.Tensor] = torch.sum) -> torch.Tensor:
    sums = [total(output) for output in tensors_in(outputs) if output.is_floating_point()]
    if not sums:
        raise RunError("The workload returns no floating-point tensor, so it has no loss. Use workload.step=forward.")
    return sum(sums[1:], sums[0])


def _sum_for_fp16(output: torch.Tensor) -> torch.Tensor:
    """The gradients of a sum overflow fp16, and those of a mean vanish in it. This lies halfway."""
    return output.sum(dtype=torch.promote_types(output.dtype, torch.float32)) / math.sqrt(output.numel() or 1)


def named_loss(outputs: object) -> torch.Tensor | None:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    return loss if isinstance(loss, torch.Tensor) else None


def named_loss_or_sum(outputs: object, total: Callable[[torch.Tensor], torch.Tensor] = torch.sum) -> torch.Tensor:
    loss = named_loss(outputs)
    if loss is None or loss.dim():
        return sum_of_floating_outputs(outputs if loss is None else loss, total)
    return loss


def autocast_of(dtype: DType) -> torch.dtype | None:
    return getattr(torch, dtype.autocast) if dtype.autocast else None


def _nothing(*_: object) -> None:
    return None


@dataclass(frozen=True)
class GradientSync:
    """What a layout adds to a step. The defaults suit one device."""

    loss_weight: float = 1.0
    """This rank's part in the loss of the batch that it shares with others."""
    accumulating: Callable[[], AbstractContextManager[object]] = nullcontext
    """Surrounds each micro-batch but the last."""
    finish: Callable[[], None] = _nothing
    """After the last backward pass."""
    norm: Norm = total_norm


@dataclass(frozen=True)
class DecoderCache:
    """Measuring memory finds the tensors through this, since it does not look into our own objects."""

    tensors: list[torch.Tensor]


@dataclass
class Instance:
    runs_own_backward: ClassVar[bool] = False
    """Whether the workload's function is the whole step. We then add no loss, backward pass or optimizer."""

    module: Callable[..., Any]
    """The module or function as built. It owns the parameters."""
    call: Callable[..., Any]
    """What the step calls: `module`, until a transform wraps it."""
    device: str
    kind: str = "forward"
    """forward, backward, train, prefill, decode or generate."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    loss: Callable[[Any], torch.Tensor] = sum_of_floating_outputs
    autocast: torch.dtype | None = None
    rewind: Callable[[], None] = _nothing
    """Puts the inputs back before each call, such as a KV cache that the last one advanced."""
    around_step: list[Callable[[], AbstractContextManager[object]]] = field(default_factory=list)
    """Process-wide changes that hold only while this instance runs, since another form may be open beside it."""
    seed: int = 0
    on_outputs: Callable[[Any], None] = _nothing
    """Sees the outputs of every forward pass."""
    held_inputs: list[torch.Tensor] = field(default_factory=list)
    """Tensors that the step reads like inputs, from a closure or from inside an object."""
    preallocated_bytes: int = 0
    """What it holds beyond the memory that building it took, such as an input made at import."""
    calls_are_alike: bool = False
    """Whether we built it so that every call does the same work. A user's code may keep state."""
    in_fp16: bool = False
    """Fixed when it is built, so that the loss stays the same when a check widens the tensors."""
    master_weights: bool = False
    accumulation: int = 1
    """How many times a step takes the inputs forward and backward."""
    clip_norm: float | None = None
    sync: GradientSync = GradientSync()
    share: Share = field(default_factory=Share)
    """Of this unsharded step's work, the part that this rank will do."""
    once_filled: Callable[["Instance"], None] = _nothing
    """The rest of a build that left its weights to be sharded first."""
    prompt: torch.Tensor | None = None
    """Of a prefill, decode or generate step: all its token ids, those in the cache included."""
    new_tokens: int = 0
    decoder_cache: DecoderCache | None = None
    requests: list[list[float]] = field(default_factory=list)
    """For each generate step so far, the seconds from its start to each token."""

    @property
    def needs_gradients(self) -> bool:
        return self.kind in ("backward", "train")

    def parameters(self) -> list[torch.nn.Parameter]:
        return list(self.module.parameters()) if isinstance(self.module, torch.nn.Module) else []

    @cached_property
    def leaves(self) -> list[torch.Tensor]:
        """The parameters and inputs that get a gradient. Read it only once the transforms are done."""
        tensors = dict.fromkeys((*self.parameters(), *tensors_in((self.args, self.kwargs))))
        return [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]

    def inputs(self) -> list[torch.Tensor]:
        """What every call must find as the first one did."""
        trained = {id(weight) for weight in self._trained()} if self.kind == "train" else set()
        return [each for each in (*tensors_in((self.args, self.kwargs)), *self.held_inputs) if id(each) not in trained]

    @property
    def adds_optimizer(self) -> bool:
        return self.kind == "train" and not self.runs_own_backward

    def _trained(self) -> list[torch.Tensor]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad] or self.leaves

    @cached_property
    def _trainer(self) -> Trainer:
        return Trainer(
            self._trained(),
            scales_loss=self.in_fp16 and self.device != "meta",
            keeps_masters=self.in_fp16 or self.master_weights,
            clip_norm=self.clip_norm,
            norm=self.sync.norm,
        )

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._trainer.optimizer

    def step(self, inspect: Callable[[Any], None] = _nothing) -> Any:
        """One step. Returns the loss where we run a backward pass, else the outputs."""
        return self._trainer.step(partial(self.evaluate, inspect)) if self.adds_optimizer else self.evaluate(inspect)

    def evaluate(self, inspect: Callable[[Any], None] = _nothing, loss_scale: float | None = None) -> Any:
        """The step without our optimizer. `inspect` sees the outputs; gradients stay on `leaves`."""
        self.rewind()
        if not self.around_step:  # An ExitStack costs as much as a small operator.
            return self._run(inspect, loss_scale)
        with ExitStack() as contexts:
            for context in self.around_step:
                contexts.enter_context(context())
            return self._run(inspect, loss_scale)

    def _run(self, inspect: Callable[[Any], None], loss_scale: float | None) -> Any:
        with torch.set_grad_enabled(needs_gradients := self.needs_gradients):
            return self._differentiate(inspect, loss_scale) if needs_gradients else self._forward(inspect)

    def _differentiate(self, inspect: Callable[[Any], None], loss_scale: float | None) -> Any:
        self.drop_gradients()
        earlier = []
        for _ in range(self.accumulation - 1):
            with self.sync.accumulating():
                earlier.append(self._micro_batch(_nothing, loss_scale))
            self.rewind()
        loss = self._micro_batch(inspect, loss_scale)
        self.sync.finish()
        return torch.stack([*earlier, loss]).sum() if earlier else loss

    def _micro_batch(self, inspect: Callable[[Any], None], loss_scale: float | None) -> torch.Tensor:
        # The outputs are not kept through the backward pass: logits can take gigabytes.
        loss = self._loss_of(self._forward(inspect))
        if (weight := self.sync.loss_weight / self.accumulation) != 1:
            loss = loss * weight
        (loss if loss_scale is None else loss.float() * loss_scale).backward()
        return loss.detach()

    def _loss_of(self, outputs: Any) -> torch.Tensor:
        is_ours = self.loss in (sum_of_floating_outputs, named_loss_or_sum)
        return named_loss_or_sum(outputs, _sum_for_fp16) if is_ours and self.in_fp16 else self.loss(outputs)

    def _forward(self, inspect: Callable[[Any], None]) -> Any:
        if self.autocast is None or self.device == "meta":  # torch has no autocast on meta
            outputs = self._call()
        else:
            with torch.autocast(torch.device(self.device).type, self.autocast):
                outputs = self._call()
        self.on_outputs(outputs)
        inspect(outputs)
        return outputs

    def _call(self) -> Any:
        return self.call(*self.args, **self.kwargs)

    def drop_gradients(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    def reset(self) -> None:
        """Drop gradients and optimizer state, and seed the random numbers again. Trained weights stay trained."""
        self.drop_gradients()
        vars(self).pop("_trainer", None)
        torch.manual_seed(self.seed)

    def twin(self) -> Self:
        """An instance on the same tensors that transforms can change without changing this one."""
        return replace(self, kwargs=dict(self.kwargs), around_step=list(self.around_step))

    def release(self) -> None:
        """Let go of every tensor, even while a `with ... as instance` name lives on."""
        vars(self).clear()
