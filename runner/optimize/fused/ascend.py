"""The matmuls of the fused ops on Ascend.

CANN's `addmm` of 16-bit matrices is a matmul into float32 and then a sum, so nothing here accumulates in a matmul.
"""

import torch
from torch import Tensor

from runner.optimize.fused.matmuls import Matmuls
from runner.optimize.kernels.npu import supports_swiglu, swiglu, swiglu_backward


class AscendMatmuls(Matmuls):
    def accumulates(self, residual: Tensor, weight: Tensor) -> bool:
        return False

    def mlp(self, x: Tensor, amax: Tensor | None, weights: list[Tensor], into: Tensor | None) -> list[Tensor]:
        """SwiGLU's result is not kept. It is a fifth of a layer's activations, and one pass makes it again."""
        gate, up, down = weights
        if not supports_swiglu(gate):
            return super().mlp(x, amax, weights, into)
        both = x @ torch.cat([gate, up]).T
        return [swiglu(both) @ down.T, x, both]

    def mlp_backward(
        self, grad_out: Tensor, weights: list[Tensor], saved: list[Tensor], needs_dw: bool
    ) -> list[Tensor]:
        gate, up, down = weights
        if not supports_swiglu(gate):
            return super().mlp_backward(grad_out, weights, saved, needs_dw)
        x, both = saved
        grad_down = [grad_out.T @ swiglu(both)] if needs_dw else []
        grads = swiglu_backward(grad_out @ down, both)
        stacked = [(grads.T @ x).unflatten(0, (2, -1))] if needs_dw else []
        return [grads @ torch.cat([gate, up]), *grad_down, *stacked]

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor, alpha: float, is_first: bool) -> None:
        # A float16 product may overflow before `alpha` shrinks it. CANN keeps it in float32 only where beta is not 0.
        if total.dtype == torch.float16:
            super().add_matmul(total.zero_() if is_first else total, left, right, alpha, is_first=False)
        elif is_first:
            torch.mm(left, right, out=total).mul_(alpha)
        else:
            total.add_(left @ right, alpha=alpha)
