"""The matmuls inside the fused ops, in the dtype of their operands."""

import torch
from torch import Tensor

from runner.optimize.kernels.portable import NO_FINISH, Finish, Kernels


class Matmuls:
    """Each forward method also gives the tensors that its backward method needs, none of them an op's own input."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def new_amax(self, like: Tensor) -> Tensor | None:
        """Where the kernel that writes an operand leaves its amax, if these matmuls need it."""
        return None

    def linear(self, x: Tensor, amax: Tensor | None, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        return [torch.nn.functional.linear(x, weight, bias), x]

    def linear_backward(
        self, grad_out: Tensor, amax: Tensor | None, weight: Tensor, saved: list[Tensor], needs_dw: bool
    ) -> list[Tensor]:
        return [grad_out @ weight, *([grad_out.T @ saved[0]] if needs_dw else [])]

    def accumulates(self, residual: Tensor, weight: Tensor) -> bool:
        """Whether `mlp` can add its result to a copy of the residual inside the last matmul."""
        return residual.dtype == weight.dtype

    def mlp(self, x: Tensor, amax: Tensor | None, weights: list[Tensor], into: Tensor | None) -> list[Tensor]:
        gate, up, down = weights
        kept = self.kernels.gated_matmul(x, gate, up)
        return [kept[0] @ down.T if into is None else into.addmm_(kept[0], down.T), x, *kept]

    def mlp_backward(
        self, grad_out: Tensor, weights: list[Tensor], saved: list[Tensor], needs_dw: bool
    ) -> list[Tensor]:
        """The gradient of the input, then those of the weights: of down, and of gate and up stacked."""
        (gate, up, down), (x, *kept) = weights, saved
        grad_gate, grad_up = self.kernels.gated_grads(grad_out, down, kept)
        grad_x = (grad_gate @ gate).addmm_(grad_up, up)
        if not needs_dw:
            return [grad_x]
        stacked = gate.new_empty((2, *gate.shape))
        torch.mm(grad_gate.T, x, out=stacked[0])
        torch.mm(grad_up.T, x, out=stacked[1])
        return [grad_x, grad_out.T @ kept[0], stacked]

    def cross_entropy(
        self,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        ignored: int,
        scale: Tensor,
        chunks: list[slice],
        grad_x: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None = None,
        finish: Finish = NO_FINISH,
    ) -> Tensor:
        """Each row's loss. Fills the gradients with those of `scale` times their sum. `grad_bias` starts as zeros."""
        losses = x.new_empty(len(x), dtype=torch.float32)
        for rows in chunks:
            if grad_x is None and grad_weight is None:
                finish.apply(logits := x[rows] @ weight.T)
                self.kernels.cross_entropy(logits, labels[rows], ignored, losses[rows], None)
                del logits
                continue
            grads, factors = self.kernels.logit_grads(x[rows], weight, labels[rows], ignored, losses[rows], (), finish)
            factors *= scale
            if grad_x is not None:
                self.kernels.scale_rows(grads @ weight, factors, grad_x[rows])
            if grad_weight is not None:
                # The factors are about 1 / len(x). Float16 could not hold that part, so the matmul applies it.
                weighted = self.kernels.scale_rows(x[rows], factors * len(x), torch.empty_like(x[rows]))
                self.add_matmul(grad_weight, grads.T, weighted, 1 / len(x), is_first=rows.start == 0)
            if grad_bias is not None:
                grad_bias.add_(((factors * len(x)).to(grads.dtype)[None] @ grads)[0], alpha=1 / len(x))
            del grads
        return losses

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor, alpha: float, is_first: bool) -> None:
        """Adds alpha * left @ right. Before the first, `total` holds anything."""
        total.addmm_(left, right, beta=int(not is_first), alpha=alpha)
