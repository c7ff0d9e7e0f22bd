"""The functions of flash-attn, which are hooked, and the operators under them, which compiled code calls."""

from typing import Any

from torch import Tensor

from runner.flops.formulas.attention import backward_of, flash_window, forward_of, length_first
from runner.flops.formulas.pairs import Attention
from runner.flops.work import Formula, Work


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    *_: Any,
    packed: Any = (None, None, 0, 0),
    **__: Any,
) -> Work:
    """With the arguments of flash-attn's `flash_attn_func`."""
    return length_first(q, k, v, flash_window(causal, *window_size), packed=packed).both(q, k, v)


def flash_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> Work:
    """With the arguments of flash-attn's `flash_attn_varlen_func`."""
    return flash_attention(q, k, v, *args, packed=(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), **kwargs)


def _flash_qkv(qkv: Tensor, *args: Any, **kwargs: Any) -> Work:
    q, k, v = qkv.unbind(-3)
    return flash_attention(q, k, v, *args, **kwargs)


def _flash_kv(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Work:
    k, v = kv.unbind(-3)
    return flash_attention(q, k, v, *args, **kwargs)


def _flash_varlen_qkv(qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any) -> Work:
    q, k, v = qkv.unbind(-3)
    return flash_attention_varlen(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def _flash_varlen_kv(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Work:
    k, v = kv.unbind(-3)
    return flash_attention_varlen(q, k, v, *args, **kwargs)


def _of_operator(q: Tensor, k: Tensor, v: Tensor, causal: bool, **named: Any) -> Attention:
    window = flash_window(causal, named.get("window_size_left"), named.get("window_size_right"))
    packed: Any = [named.get(name) for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
    return length_first(q, k, v, window, packed=packed, used=named.get("seqused_k"))


NAMED: dict[str, Formula] = {
    **{f"flash_attn::_flash_attn{kind}_forward": forward_of(_of_operator) for kind in ("", "_varlen")},
    **{f"flash_attn::_flash_attn{kind}_backward": backward_of(_of_operator, "qkv") for kind in ("", "_varlen")},
}
FORMULAS: dict[str, Formula] = {
    "flash_attn:flash_attn_func": flash_attention,
    "flash_attn:flash_attn_qkvpacked_func": _flash_qkv,
    "flash_attn:flash_attn_kvpacked_func": _flash_kv,
    "flash_attn:flash_attn_varlen_func": flash_attention_varlen,
    "flash_attn:flash_attn_varlen_qkvpacked_func": _flash_varlen_qkv,
    "flash_attn:flash_attn_varlen_kvpacked_func": _flash_varlen_kv,
}
