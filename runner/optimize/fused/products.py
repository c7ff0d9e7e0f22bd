"""The matrix products inside the fused ops, in the dtype of their operands."""

import torch
from torch import Tensor

from runner.optimize.kernels.portable import Kernels


class Products:
    """Each forward method also gives the tensors that its backward method needs, none of them an op's own input."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def new_peak(self, like: Tensor) -> Tensor | None:
        """Where the kernel that writes an operand leaves its largest magnitude, if these products need it."""
        return None

    def linear(self, x: Tensor, peak: Tensor | None, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        return [torch.nn.functional.linear(x, weight, bias), x]

    def linear_backward(
        self, incoming: Tensor, peak: Tensor | None, weight: Tensor, saved: list[Tensor], of_weight: bool
    ) -> list[Tensor]:
        return [incoming @ weight, *([incoming.T @ saved[0]] if of_weight else [])]

    def accumulates(self, residual: Tensor, weight: Tensor) -> bool:
        """Whether `mlp` can add its result to a copy of the residual inside the last product."""
        return residual.dtype == weight.dtype

    def mlp(self, x: Tensor, peak: Tensor | None, weights: list[Tensor], into: Tensor | None) -> list[Tensor]:
        gate, up, down = weights
        kept = self.kernels.gated_product(x, gate, up)
        return [kept[0] @ down.T if into is None else into.addmm_(kept[0], down.T), x, *kept]

    def mlp_backward(
        self, incoming: Tensor, weights: list[Tensor], saved: list[Tensor], of_weights: bool
    ) -> list[Tensor]:
        """The gradient of the input, then those of the weights: of down, and of gate and up stacked."""
        (gate, up, down), (x, *kept) = weights, saved
        of_gate, of_up = self.kernels.gated_gradients(incoming, down, kept)
        of_x = (of_gate @ gate).addmm_(of_up, up)
        if not of_weights:
            return [of_x]
        stacked = gate.new_empty((2, *gate.shape))
        torch.mm(of_gate.T, x, out=stacked[0])
        torch.mm(of_up.T, x, out=stacked[1])
        return [of_x, incoming.T @ kept[0], stacked]

    def cross_entropy(
        self,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        ignored: int,
        scale: Tensor,
        chunks: list[slice],
        of_x: Tensor | None,
        of_weight: Tensor | None,
    ) -> Tensor:
        """Each row's loss. Fills `of_x` and `of_weight` with the gradients of `scale` times their sum."""
        losses = x.new_empty(len(x), dtype=torch.float32)
        for rows in chunks:
            if of_x is None and of_weight is None:
                self.kernels.cross_entropy(x[rows] @ weight.T, labels[rows], ignored, losses[rows], None)
                continue
            gradients, factors = self.kernels.logit_gradients(x[rows], weight, labels[rows], ignored, losses[rows])
            factors *= scale
            if of_x is not None:
                self.kernels.scale_rows(gradients @ weight, factors, of_x[rows])
            if of_weight is not None:
                # The factors are about 1 / len(x). Float16 could not hold that part, so the product applies it.
                weighted = self.kernels.scale_rows(x[rows], factors * len(x), torch.empty_like(x[rows]))
                of_weight.addmm_(gradients.T, weighted, beta=int(rows.start > 0), alpha=1 / len(x))
            del gradients
        return losses
