"""Convolutions: every tap at every output position, or for a transposed one at every input position."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from torch import Tensor

from runner.flops.work import Formula, Work

Sizes = int | Sequence[int]


def _per_dimension(sizes: Sizes, dimensions: int) -> Sequence[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * dimensions if len(listed) == 1 else listed[-dimensions:]


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    *_: Any,
    **__: Any,
) -> int:
    """With the arguments of `torch.nn.functional.conv2d`, in any number of dimensions."""
    kernel = weight.shape[2:]
    sizes = list(input.shape[-len(kernel) :])
    if padding != "same":
        given = stride, 0 if isinstance(padding, str) else padding, dilation
        settings = [_per_dimension(each, len(kernel)) for each in given]
        sizes = [
            (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
            for size, taps, step, pad, gap in zip(sizes, kernel, *settings, strict=True)
        ]
    return 2 * prod(input.shape[: -len(kernel) - 1]) * prod(sizes) * weight.numel()


def transposed_convolution(input: Tensor, weight: Tensor, *_: Any) -> int:
    return 2 * input.numel() * prod(weight.shape[1:])


def _first(named: dict[str, Any], *names: str) -> Any:
    return next(named[name] for name in names if name in named)


def _forward(transposed: bool = False, **named: Any) -> int:
    """Some thirty operators differ only in the order and spelling of the same arguments."""
    input, weight = _first(named, "input", "self", "X", "qx"), _first(named, "weight", "W", "qw")
    if transposed:
        return transposed_convolution(input, weight)
    return convolution(input, weight, None, named.get("stride", 1), named.get("padding", 0), named.get("dilation", 1))


def _backward(output_mask: Sequence[bool], **named: Any) -> int:
    return _forward(**named) * sum(output_mask[:2])


def _packed(qx: Tensor, **named: Any) -> Work:
    packed = _first(named, "packed_weight", "weight")
    weight = packed.unpack()[0]
    if packed.transpose():
        return Work(transposed_convolution(qx, weight), dtype="int8")
    # A 1-D convolution is packed as a 2-D one of height 1.
    weight = weight.squeeze(2) if weight.dim() > qx.dim() else weight
    return Work(convolution(qx, weight, None, packed.stride(), packed.padding(), packed.dilation()), dtype="int8")


def _time_batch_channel(self: Tensor, weight: Tensor, pad: int = 0, **_: Any) -> int:
    return 2 * (len(self) + 2 * pad - len(weight) + 1) * self.shape[1] * weight.numel()


PLAIN = """
    convolution _convolution convolution_overrideable _conv_depthwise2d conv_depthwise3d _slow_conv2d_forward
    slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d _nnpack_spatial_convolution mkldnn_convolution
    cudnn_convolution cudnn_convolution_relu cudnn_convolution_add_relu miopen_convolution miopen_convolution_relu
    miopen_convolution_add_relu miopen_depthwise_convolution _mps_convolution
"""
TRANSPOSED = """
    slow_conv_transpose2d slow_conv_transpose3d cudnn_convolution_transpose miopen_convolution_transpose
    _mps_convolution_transpose
"""
BACKWARD = "convolution_backward convolution_backward_overrideable _slow_conv2d_backward mps_convolution_backward"
NAMED: dict[str, Formula] = {
    **{f"aten::{name}": _forward for name in PLAIN.split()},
    **{f"aten::{name}": partial(_forward, transposed=True) for name in TRANSPOSED.split()},
    **{f"aten::{name}": _backward for name in BACKWARD.split()},
    **{f"onednn::qconv{rank}_pointwise": _forward for rank in ("", "1d", "2d", "3d")},
    **{
        f"{namespace}::conv{kind}{rank}d{ending}": _packed
        for namespace in ("quantized", "_quantized")
        for kind in ("", "_transpose")
        for rank in (1, 2, 3)
        for ending in ("", "_relu", "_add", "_add_relu", "_dynamic")
    },
    "aten::mps_convolution_transpose_backward": partial(_backward, transposed=True),
    "aten::conv_tbc": _time_batch_channel,
    "mkldnn::_convolution_pointwise": _forward,
    "mkldnn::_convolution_pointwise_": _forward,
    "mkldnn::_convolution_transpose_pointwise": partial(_forward, transposed=True),
}
