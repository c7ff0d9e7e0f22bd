"""The optimizer of a `train` step."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from runner.errors import RunError
from runner.tensors import local_part
from runner.torch_private import needed_for, tensors

FIRST_LOSS_SCALE = 2.0**10
LEAST_LOSS_SCALE = 2.0**-14

Norm = Callable[[dict[Tensor, Tensor]], Tensor]
"""The norm of all the model's gradients, from this rank's part of each, by weight."""


def total_norm(grads: dict[Tensor, Tensor]) -> Tensor:
    return torch.nn.utils.get_total_norm(list(grads.values()))


class Trainer:
    """AdamW on this rank's part of each weight, with fp32 master weights, a loss scale and clipping where asked.

    `torch.amp.GradScaler` refuses fp16 gradients. It also leaves unscaling and skipping to a fused AdamW, and not
    every device's does those.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        *,
        scales_loss: bool = False,
        keeps_masters: bool = False,
        clip_norm: float | None = None,
        norm: Norm = total_norm,
    ) -> None:
        self.scale = FIRST_LOSS_SCALE if scales_loss else None
        self._weights, self._keeps_masters, self._clip_norm, self._norm = weights, keeps_masters, clip_norm, norm

    @cached_property
    def _masters(self) -> dict[Tensor, Tensor]:
        """By weight, what the optimizer updates. FSDP2 may move a shard in its first step, so this comes after."""
        parts = {weight: local_part(weight) for weight in self._weights}
        return {weight: part.detach().float() if self._is_copied(weight) else part for weight, part in parts.items()}

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        masters = list(self._masters.values())
        # A small rate and a wide epsilon keep half-precision weights finite; NaNs would change the timing.
        return torch.optim.AdamW(masters, lr=1e-5, eps=1e-6, fused=not any(each.is_meta for each in masters))

    @cached_property
    def _only_steps(self) -> bool:
        return not (self.scale or self._clip_norm) and all(weight is each for weight, each in self._masters.items())

    def step(self, backward: Callable[[float | None], Tensor]) -> Tensor:
        """`backward(scale)` gives the loss. After an overflow it is called again, so every step updates the weights."""
        loss = backward(self.scale)
        if self._only_steps:
            self.optimizer.step()
            return loss
        while not self._update() and self.scale:
            self.scale /= 2
            if self.scale < LEAST_LOSS_SCALE or loss.isnan():
                raise RunError("Not finite: the gradients are NaN or overflow fp16 at any loss scale. Try dtype=bf16.")
            loss = backward(self.scale)
        return loss

    def _is_copied(self, weight: Tensor) -> bool:
        return self._keeps_masters and weight.itemsize == 2

    @torch.no_grad()
    def _update(self) -> bool:
        masters, grads = self._masters, {}
        for weight, master in masters.items():
            if weight.grad is not None:
                grads[weight] = master.grad = local_part(weight.grad).to(master.dtype)
        if is_finite := self._unscale_and_clip(grads):
            self.optimizer.step()
        for weight in grads:
            if masters[weight] is not weight:
                masters[weight].grad = None
        if copied := list(filter(self._is_copied, grads)):
            with needed_for("master weights"):
                tensors.foreach_copy_([*map(local_part, copied)], [masters[weight] for weight in copied])
        return is_finite

    def _unscale_and_clip(self, grads: dict[Tensor, Tensor]) -> bool:
        """Whether the gradients can be used."""
        if not (self.scale or self._clip_norm):
            return True
        if self.scale:
            with needed_for("training in fp16"):
                tensors.foreach_mul_(list(grads.values()), 1 / self.scale)
        norm = self._norm(grads)
        if self._clip_norm:
            torch.nn.utils.clip_grads_with_norm_(self._masters.values(), self._clip_norm, norm)
        # A captured graph cannot ask the host. It keeps the scale that the calls before it have found.
        return not self.scale or self.optimizer.param_groups[0]["capturable"] or bool(norm.isfinite())
