"""On Ascend, torch_npu's fused operators where it has them. Cross-entropy stays with the Triton kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from runner.optimize.kernels.launch import holds_data
from runner.optimize.kernels.portable import Kernels, Normed

# On sequences and on heads, from npu_rotary_mul's documentation.
ROTARY_MUL_LIMIT = 1000
# A row of the input must be a multiple of this, by aclnnSwiGluGrad's documentation.
SWIGLU_ROW_BYTES = 64


@dataclass(frozen=True)
class AscendKernels(Kernels):
    """The operators take one dtype throughout. Under autocast the dtypes differ, and the Triton kernels run."""

    loss_bytes: int = 2**30
    """The loss is where a step's memory peaks, and a 910B4 has only 32 GiB."""

    def rms_norm(
        self,
        x: Tensor,
        branch: Tensor | None,
        weight: Tensor,
        eps: float,
        dtype: torch.dtype,
        copy: Tensor | None = None,
        amax: Tensor | None = None,
    ) -> Normed:
        if amax is not None or not holds_data(x) or not x.dtype == weight.dtype == dtype:
            return super().rms_norm(x, branch, weight, eps, dtype, copy, amax)
        if branch is None:
            total, (normed, inverse_rms) = x, torch.ops.npu.npu_rms_norm(x, weight, eps)
        else:
            normed, inverse_rms, total = torch.ops.npu.npu_add_rms_norm(x, branch, weight, eps)
        if copy is not None:
            copy.copy_(total)
        return Normed(normed, total, inverse_rms.flatten())

    def rms_norm_backward(
        self, grad_out: Tensor, grad_skip: Tensor, total: Tensor, weight: Tensor, inverse_rms: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not holds_data(total) or not grad_out.dtype == total.dtype == weight.dtype:
            return super().rms_norm_backward(grad_out, grad_skip, total, weight, inverse_rms)
        grad, grad_weight = torch.ops.npu.npu_rms_norm_backward(grad_out, total, weight, inverse_rms[:, None])
        return grad.add_(grad_skip), grad_weight.to(weight.dtype)

    def rope(self, merged: Tensor, cos: Tensor, sin: Tensor, key_width: int) -> list[Tensor]:
        if not _supports_rotary_mul(merged, cos):
            return super().rope(merged, cos, sin, key_width)
        query, key, value = merged.split([merged.shape[1] - 2 * key_width, key_width, key_width], 1)
        return [_rotary_mul(query, cos, sin), _rotary_mul(key, cos, sin), value.contiguous()]

    def rope_backward(self, separate: list[Tensor], cos: Tensor, sin: Tensor, amax: Tensor | None) -> Tensor:
        query, key, value = separate
        if amax is not None or not _supports_rotary_mul(query, cos):
            return super().rope_backward(separate, cos, sin, amax)
        # The transpose of the rotation is a rotation too, with the sine's halves exchanged and negated.
        back = -sin.roll(sin.shape[1] // 2, 1)
        return torch.cat([_rotary_mul(query, cos, back), _rotary_mul(key, cos, back), value], 1)


def supports_swiglu(gate_weight: Tensor) -> bool:
    return 2 * len(gate_weight) * gate_weight.element_size() % SWIGLU_ROW_BYTES == 0


def swiglu(both: Tensor) -> Tensor:
    """Of the gate and up projections, side by side."""
    return torch.ops.npu.npu_swiglu(both) if holds_data(both) else both.new_empty((both.shape[0], both.shape[1] // 2))


def swiglu_backward(grad_out: Tensor, both: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu_backward(grad_out, both) if holds_data(both) else torch.empty_like(both)


def _supports_rotary_mul(x: Tensor, cos: Tensor) -> bool:
    sequences, heads = len(x) // len(cos), x.shape[1] // cos.shape[1]
    return holds_data(x) and x.dtype == cos.dtype and max(sequences, heads) < ROTARY_MUL_LIMIT


def _rotary_mul(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    positions, head_width = cos.shape
    heads = x.reshape(-1, positions, x.shape[1] // head_width, head_width)
    rotated: Tensor = torch.ops.npu.npu_rotary_mul(heads, cos[None, :, None], sin[None, :, None])
    return rotated.view(x.shape)


def kernels_on(device: torch.device) -> Kernels:
    return AscendKernels(norm_programs=torch.get_device_module(device).get_device_properties(device).vector_core_num)
