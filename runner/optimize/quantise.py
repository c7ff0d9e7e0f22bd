"""dtype=w8, w4 and w8a8. torchao chooses the integers, which every device then holds as plain tensors."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.formats import WeightFormat
from runner.torch_private import tensors

INT8_MAX, UINT4_MAX, INT4_SHIFT = 127, 15, 8
# CUDA's int8 matmul takes more than 16 rows.
LEAST_INT8_ROWS = 32
# torchao works on an fp32 copy, so a large weight is quantised in parts.
ELEMENTS_AT_ONCE = 2**26
ASCEND_MOST_OUTPUTS = 65_280
"""Its operators take up to 65,535."""


class QuantisedWeight(nn.Module):
    """A matrix of N outputs and K inputs, or a stack of them.

    8 bits: `data` is int8 [N, K], `scales` is [N, 1], and a weight is data * scale.
    4 bits: `data` is uint8 [N, K / 2], with an even column in the high half of a byte. `scales` and `offsets` are
    [N, K / group], and a weight is (data + offset) * scale.
    """

    def __init__(self, format: WeightFormat, data: Tensor, scales: Tensor, offsets: Tensor | None = None) -> None:
        super().__init__()
        self.format, self.group = format, format.group or 0
        self.data, self.scales = nn.Parameter(data, requires_grad=False), nn.Parameter(scales, requires_grad=False)
        self.offsets = None if offsets is None else nn.Parameter(offsets, requires_grad=False)

    @classmethod
    def of(cls, weight: Tensor, format: WeightFormat) -> Self:
        rows = weight.detach().flatten(0, -2)
        parts = [cls._quantised(part, format) for part in rows.split(max(1, ELEMENTS_AT_ONCE // rows.shape[1]))]
        return cls(format, *(torch.cat(each).unflatten(0, weight.shape[:-1]) for each in zip(*parts, strict=True)))

    @classmethod
    def cat(cls, weights: Sequence["QuantisedWeight"]) -> "QuantisedWeight":
        """One matrix with the outputs of all."""
        parts = zip(*(weight.parameters() for weight in weights), strict=True)
        return type(weights[0])(weights[0].format, *(torch.cat(each, -2) for each in parts))

    @classmethod
    def _quantised(cls, rows: Tensor, format: WeightFormat) -> tuple[Tensor, ...]:
        from torchao.quantization import MappingType, choose_qparams_affine, quantize_affine

        is_wide, block = format.width == 8, (1, format.group or rows.shape[1])
        mapping = MappingType.SYMMETRIC if is_wide else MappingType.ASYMMETRIC
        dtype, low, high = (torch.int8, -INT8_MAX, INT8_MAX) if is_wide else (torch.int32, 0, UINT4_MAX)
        wide, least = rows.float().contiguous(), torch.finfo(rows.dtype).smallest_normal
        scales, zeros = choose_qparams_affine(wide, mapping, block, dtype, low, high, least, rows.dtype)
        integers = quantize_affine(wide, block, scales.float(), zeros, dtype, low, high)
        scales, zeros = scales.view(len(rows), -1), zeros.view(len(rows), -1)
        return (integers, scales) if is_wide else cls._packed(integers, scales, -zeros.to(rows.dtype))

    @staticmethod
    def _packed(integers: Tensor, scales: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
        return (integers[:, ::2] * 16 + integers[:, 1::2]).to(torch.uint8), scales, offsets

    def dequantise(self) -> Tensor:
        if self.offsets is None:
            return self.data * self.scales
        groups = torch.stack([self.data // 16, self.data % 16], -1).view(*self.scales.shape, self.group)
        return ((groups + self.offsets[..., None]) * self.scales[..., None]).flatten(-2)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self._product(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], self.data.shape[0])
        return y if bias is None else y + bias

    def _product(self, x: Tensor) -> Tensor:
        if self.format.math:
            x_scales = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / INT8_MAX
            integers = (x / x_scales).round().to(torch.int8)
            padded = functional.pad(integers, (0, 0, 0, max(0, LEAST_INT8_ROWS - len(x)))) if x.is_cuda else integers
            sums: Tensor = tensors.int_mm(padded, self.data.T)[: len(x)]
            return (sums * x_scales * self.scales.T).to(x.dtype)
        # Unscaled sums of integers would overflow fp16.
        if self.offsets is None and x.dtype != torch.float16:
            return x @ self.data.T.to(x.dtype) * self.scales.T
        return x @ self.dequantise().T


class AscendWeight(QuantisedWeight):
    """A matrix for torch_npu's operators. With 4 bits, `data` is signed and packed by the chip: int32 [N, K / 8]."""

    @staticmethod
    def _packed(integers: Tensor, scales: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
        return torch.ops.npu.npu_convert_weight_to_int4pack(integers - INT4_SHIFT), scales, offsets + INT4_SHIFT

    def dequantise(self) -> Tensor:
        if self.offsets is None:
            return super().dequantise()
        return self._product(torch.eye(8 * self.data.shape[1], dtype=self.scales.dtype, device=self.data.device)).T

    def _product(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float32:
            # The operators have no fp32, which only a check's reference asks for.
            return self._product(x.bfloat16()).float()
        parts = list(zip(*(each.split(ASCEND_MOST_OUTPUTS) for each in self.parameters()), strict=True))
        if self.format.math:
            integers, x_scales = torch.ops.npu.npu_dynamic_quant(x)
            products = [self._int8_product(integers, x_scales, x.dtype, *part) for part in parts]
        else:
            # One group a row is their per-channel mode.
            group = self.group if self.group < x.shape[1] else 0
            products = [
                torch.ops.npu.npu_weight_quant_batchmatmul(
                    x, data.T, *(each.to(x.dtype).T for each in scaling), antiquant_group_size=group
                )
                for data, *scaling in parts
            ]
        return torch.cat(products, 1) if len(products) > 1 else products[0]

    @staticmethod
    def _int8_product(x: Tensor, x_scales: Tensor, dtype: torch.dtype, data: Tensor, scales: Tensor) -> Any:
        scales = scales.flatten().to(dtype if dtype == torch.bfloat16 else torch.float32)
        return torch.ops.npu.npu_quant_matmul(x, data.T, scales, pertoken_scale=x_scales, output_dtype=dtype)


def quantised(module: nn.Module, name: str = "weight") -> QuantisedWeight | None:
    return getattr(module, f"quantised_{name}", None)


def convert(module: nn.Module, name: str, format: WeightFormat, is_transposed: bool = False) -> None:
    """Quantise a weight for good. Reading the attribute then dequantises it, for code that does its own matmul."""
    weight = module.get_parameter(name)
    kind = AscendWeight if weight.device.type == "npu" and weight.dim() == 2 else QuantisedWeight
    module.add_module(f"quantised_{name}", kind.of(weight.mT if is_transposed else weight, format))
    delattr(module, name)
    base: Any = type(module)
    module.__class__ = _with_quantised(base, name, is_transposed, weight.dim() == 2)


@cache
def _with_quantised(base: Any, name: str, is_transposed: bool, is_linear: bool) -> Any:
    """One class for all layers of a kind, so that they share compiled code."""

    def read(module: nn.Module) -> Tensor:
        weight: Tensor = getattr(module, f"quantised_{name}").dequantise()
        return weight.mT if is_transposed else weight

    members = {name: property(read), **({"forward": _linear} if is_linear else {})}
    return type(base.__name__, (base,), members)


def _linear(module: Any, x: Tensor) -> Any:
    return module.quantised_weight(x, module.bias)
