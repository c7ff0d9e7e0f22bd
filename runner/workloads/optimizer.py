"""The optimizer of a `train` step."""

from collections.abc import Callable, Sequence

import torch

from runner.errors import RunError
from runner.torch_private import needed_for, tensors

FIRST_LOSS_SCALE = 2.0**10
LEAST_LOSS_SCALE = 2.0**-14


def adamw(weights: Sequence[torch.Tensor]) -> torch.optim.Optimizer:
    # A small rate and a wide epsilon keep half-precision weights finite; NaNs would change the timing.
    return torch.optim.AdamW(weights, lr=1e-5, eps=1e-6, fused=not any(weight.is_meta for weight in weights))


class ScaledTraining:
    """Training in fp16: a scaled loss, and AdamW on fp32 master weights.

    `torch.amp.GradScaler` refuses fp16 gradients. It also leaves unscaling and skipping to a fused AdamW, and not
    every device's does those.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.scale = FIRST_LOSS_SCALE
        self._pairs = [(each, each.detach().float() if each.dtype == torch.float16 else each) for each in weights]
        self.optimizer = adamw([master for _, master in self._pairs])

    def step(self, backward: Callable[[float], torch.Tensor]) -> torch.Tensor:
        """`backward(scale)` gives the loss. After an overflow it is called again, so every step updates the weights."""
        loss = backward(self.scale)
        while not self._update():
            self.scale /= 2
            if self.scale < LEAST_LOSS_SCALE or loss.isnan():
                raise RunError("Not finite: the gradients are NaN or overflow fp16 at any loss scale. Try dtype=bf16.")
            loss = backward(self.scale)
        return loss

    @torch.no_grad()
    def _update(self) -> bool:
        grads, copied = [], []
        for weight, master in self._pairs:
            if weight.grad is not None:
                master.grad = weight.grad.to(master.dtype)
                grads.append(master.grad)
                copied += [(weight, master)] if master is not weight else []
        with needed_for("training in fp16"):
            tensors.foreach_mul_(grads, 1 / self.scale)
        norm = torch.nn.utils.get_total_norm(grads)
        # A captured graph cannot ask the host. It keeps the scale that the calls before it have found.
        is_finite = self.optimizer.param_groups[0]["capturable"] or bool(norm.isfinite())
        if is_finite:
            self.optimizer.step()
        for weight, master in copied:
            weight.copy_(master)
            master.grad = None
        return is_finite
