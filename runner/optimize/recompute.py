"""Makes an eager step take less memory, by computing again in the backward pass what it would keep."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.optimize.compile.regions import find_regions
from runner.undo import UndoLog

LOGIT_BYTES_AT_ONCE = 2**28
OTHER_REDUCTIONS = ("weight", "size_average", "reduce")


def recompute(module: object, undo: UndoLog) -> None:
    def recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

    regions = find_regions(module)
    if regions and isinstance(module, nn.Module):
        for block in (module.get_submodule(path) for paths in regions.groups for path in paths):
            undo.set_attribute(block, "forward", partial(recomputed, block.forward))
    undo.set_attribute(nn.functional, "cross_entropy", partial(_cross_entropy, nn.functional.cross_entropy))


def _cross_entropy(whole: Callable[..., Tensor], /, *args: Any, **options: Any) -> Tensor:
    """Torch's backward pass holds three matrices the size of the logits, and this one two."""
    is_plain = len(args) == 2 and all(options.get(name) is None for name in OTHER_REDUCTIONS)
    if not (is_plain and _splits_by_rows(*args)):
        return whole(*args, **options)
    (logits, labels), reduction = args, options.pop("reduction", "mean")
    losses: Tensor = _ByRows.apply(logits, labels, partial(whole, reduction="none", **options))
    if reduction == "none":
        return losses
    return losses.sum() / ((labels != options.get("ignore_index", -100)).sum() if reduction == "mean" else 1)


def _splits_by_rows(logits: Tensor, labels: Tensor) -> bool:
    # Autocast would widen narrower logits in the forward pass, and is off in the backward pass.
    return (logits.dim(), labels.dim()) == (2, 1) and logits.itemsize >= 4 and logits.nbytes > LOGIT_BYTES_AT_ONCE


class _ByRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, losses_of: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(logits, labels)
        ctx.losses_of, ctx.rows = losses_of, max(1, LOGIT_BYTES_AT_ONCE // logits[0].nbytes)
        return torch.cat(list(map(losses_of, logits.split(ctx.rows), labels.split(ctx.rows))))

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor, None, None]:
        logits, labels = ctx.saved_tensors
        if torch.is_grad_enabled():  # The gradient will be differentiated too, which needs its whole graph.
            (grad,) = torch.autograd.grad(ctx.losses_of(logits, labels), logits, grad_losses, create_graph=True)
            return grad, None, None
        grad = torch.empty_like(logits)
        for start in range(0, len(logits), ctx.rows):
            rows = slice(start, start + ctx.rows)
            with torch.enable_grad():
                chunk = logits[rows].detach().requires_grad_()
                (grad[rows],) = torch.autograd.grad(ctx.losses_of(chunk, labels[rows]), chunk, grad_losses[rows])
        return grad, None, None
