"""Makes `meta` choose operators as an accelerator does: its attention kernel, its dropout and its autocast."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.flops.calls import STATE
from runner.torch_private import dispatch, kernels
from runner.torch_private.operators import open_library
from runner.undo import UndoLog

aten = torch.ops.aten
KEY = "AutogradMeta"
HALVES = (torch.bfloat16, torch.float16)
WIDEST_FLASH_HEAD = 256
# The lists of torch.amp's manual for CUDA. torch_npu's are the same for these.
NARROWED = """
    linear matmul mm bmm addmm baddbmm addbmm mv addmv einsum conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d prelu lstm_cell gru_cell
"""
WIDENED = """
    layer_norm group_norm softmax log_softmax pow exp expm1 log log1p log2 log10 reciprocal rsqrt softplus sum prod
    cumsum cumprod logsumexp norm cosine_similarity cdist nll_loss nll_loss2d mse_loss l1_loss smooth_l1_loss huber_loss
    kl_div binary_cross_entropy_with_logits upsample_nearest2d upsample_bilinear2d
"""


class Target:
    """`kind` is a preset's. Any autocast is kept as the CPU's, which does nothing on meta, and checkpoints restore."""

    def __init__(self, kind: str, undo: UndoLog, *, takes_any_mask: bool = False) -> None:
        self._takes_any_mask = takes_any_mask
        self._kind, self._undo = kind, undo
        self._casts: dict[Tensor, Tensor] = {}
        self._has_autocast = False
        self._library = open_library("aten", "IMPL", undo)
        undo.set_attribute(STATE, "meta_attention", partial(self._narrowed, self._attend))
        self._replace(aten.dropout.default, _dropout)
        if kind == "cuda":
            self._replace(aten.rms_norm.default, _rms_norm)
        self._redirect_autocast()

    def _replace(self, op: Any, kernel: Callable[..., Any]) -> None:
        original = dispatch.composites_kernel(op, KEY)

        def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
            return kernel(partial(original, keys), *args, **kwargs)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            self._library.impl(op, call, KEY, with_keyset=True)

    def _redirect_autocast(self) -> None:
        start, is_on, dtype_of = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype

        def on_cpu(context: Any, device_type: str, dtype: Any = None, enabled: bool = True, **options: Any) -> None:
            usual = torch.bfloat16 if device_type == "cpu" else torch.float16
            start(context, "cpu", dtype or (dtype_of("cpu") if is_on("cpu") else usual), enabled, **options)
            if enabled and not self._has_autocast:
                self._add_casts()

        self._undo.set_attribute(torch.autocast, "__init__", on_cpu)
        self._undo.set_attribute(torch, "is_autocast_enabled", lambda *_, **__: is_on("cpu"))
        self._undo.set_attribute(torch, "get_autocast_dtype", lambda *_, **__: dtype_of("cpu"))
        self._undo.set_attribute(torch, "clear_autocast_cache", self._casts.clear)

    def _add_casts(self) -> None:
        self._has_autocast = True
        for names, kernel in ((NARROWED, self._narrowed), (WIDENED, self._widened)):
            for packet in (getattr(aten, name) for name in names.split()):
                for op in (getattr(packet, overload) for overload in packet.overloads()):
                    if kernels.is_autocast_on_cuda(op) and kernels.can_wrap(op):
                        self._replace(op, kernel)

    def _narrowed(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._in(torch.get_autocast_dtype("cpu"), original, args, kwargs)

    def _widened(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._in(torch.float32, original, args, kwargs)

    def _in(self, dtype: torch.dtype, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not torch.is_autocast_enabled("cpu"):
            return function(*args, **kwargs)
        args, kwargs = dispatch.tree_map_only(Tensor, partial(self._cast, dtype), (args, kwargs))
        torch.set_autocast_enabled("cpu", False)
        try:
            return function(*args, **kwargs)
        finally:
            torch.set_autocast_enabled("cpu", True)

    def _cast(self, dtype: torch.dtype, tensor: Tensor) -> Tensor:
        if not (tensor.is_meta and tensor.is_floating_point()) or tensor.dtype in (dtype, torch.float64):
            return tensor
        if not (dtype in HALVES and tensor.requires_grad and tensor.is_leaf and torch.is_autocast_cache_enabled()):
            return tensor.to(dtype)
        if tensor not in self._casts:
            self._casts[tensor] = tensor.to(dtype)
        return self._casts[tensor]

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        is_fused = self._has_kernel(query, key, attn_mask)
        if is_fused and attn_mask is None and query.dtype in HALVES and key.shape == value.shape:
            return kernels.flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
        if (
            attn_mask is not None
            and attn_mask.dtype == torch.bool
            and not (is_fused and (self._kind == "npu" or self._takes_any_mask))
        ):
            attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -torch.inf))
        if not is_fused:
            options = {"scale": scale, "enable_gqa": enable_gqa}
            return kernels.plain_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
        if query.shape[1] != key.shape[1]:
            # On meta, only this one takes both a mask and shared keys.
            return dispatch.cpu_flash_attention(query, key, value, dropout_p, is_causal, attn_mask=attn_mask)[0]
        bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
        keeps_sums = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
        return kernels.efficient_attention(query, key, value, bias, keeps_sums, dropout_p, is_causal, scale=scale)[0]

    def _has_kernel(self, query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
        switches = torch.backends.cuda
        if query.dim() != 4 or query.dtype == torch.float64 or len(query) != len(key):
            return False
        if self._kind == "npu":
            # torch_npu's attention takes no additive mask.
            return mask is None or mask.dtype == torch.bool
        if mask is not None and mask.stride(-1) != 1 and not self._takes_any_mask:
            return False  # such as T5's bias, whose heads come last in memory
        is_flash = query.dtype in HALVES and query.shape[3] <= WIDEST_FLASH_HEAD and switches.flash_sdp_enabled()
        return is_flash or (query.shape[1] == key.shape[1] and switches.mem_efficient_sdp_enabled())


def with_device_strides(name: str, args: tuple[Any, ...], result: Any) -> Any:
    """A convolution keeps the channels last where its image or its filter has them so. On meta it may not."""
    operands = args[:2] if name == "aten::convolution" else args[1:3] if name == "aten::convolution_backward" else ()
    images = [each for each in operands if each.is_meta and each.dim() == 4]
    if not any(each.stride(1) == 1 < each.shape[1] <= each.stride(3) for each in images):
        return result
    return dispatch.tree_map_only(Tensor, _channels_last, result)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def _dropout(original: Callable[..., Tensor], input: Tensor, p: float, train: bool) -> Any:
    """One kernel and a mask of bytes, where the plain form has three and a mask of numbers."""
    return torch.native_dropout(input, p, train)[0] if train and 0 < p < 1 else original(input, p, train)


def _rms_norm(original: Callable[..., Tensor], input: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Any:
    """CUDA has one kernel for it, which moves and keeps what a layer norm does."""
    if weight is None or weight.dtype == input.dtype:
        return torch.native_layer_norm(input, shape, weight, None, eps or 0.0)[0]
    return original(input, shape, weight, eps)
