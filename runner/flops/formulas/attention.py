"""Torch's attention operators. Formulas in `NAMED` take the schema's names."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import prod
from typing import Any

from torch import Tensor

from runner.flops.formulas.pairs import Attention, lengths, mask_pairs, visible_pairs
from runner.flops.values import values_of
from runner.flops.work import DENSE_MASK, UNKNOWN_LENGTHS, Formula, Work


def _heads_first(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, bottom_right: bool = False
) -> Attention:
    """(..., heads, length, width). The key may have fewer heads, and any leading dimension may broadcast."""
    if query.is_nested:
        parts = [_heads_first(*each, None, causal) for each in zip(query, key, value, strict=True)]
        return replace(parts[0], pairs=sum(part.pairs for part in parts), square=sum(part.square for part in parts))
    leading = [(1,) * (query.dim() - each.dim()) + each.shape[:-2] for each in (query, key, value)]
    outer, q_len, k_len = (
        [max(sizes) if all(sizes) else 0 for sizes in zip(*leading, strict=True)],
        query.shape[-2],
        key.shape[-2],
    )
    note = None
    if mask is None:
        pairs = prod(outer) * visible_pairs(q_len, k_len, None, 0 if causal else None, bottom_right)
    else:
        pairs, note = mask_pairs(mask, (*outer, q_len, k_len), causal=causal)
        note = note or DENSE_MASK
    return Attention(pairs, prod(outer) * q_len * k_len, query.shape[-1], value.shape[-1], note)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *_: Any,
    **__: Any,
) -> Work:
    """With the arguments of `scaled_dot_product_attention`."""
    return _heads_first(query, key, value, attn_mask, is_causal).both(query, key, value, attn_mask)


def length_first(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: tuple[int | None, int | None],
    bottom_right: bool = True,
    packed: tuple[Tensor | None, Tensor | None, int, int] = (None, None, 0, 0),
    used: Tensor | int | None = None,
) -> Attention:
    """(batch, length, heads, width), or sequences packed end to end. `used` gives the keys in use in a cache."""
    q_starts, k_starts, longest_q, longest_k = packed
    is_packed = q_starts is not None and q_starts.numel() > 0
    if q_starts is not None and is_packed:
        batch, q_lens, k_lens = len(q_starts) - 1, lengths(q_starts), None if k_starts is None else lengths(k_starts)
    else:
        batch, longest_q, longest_k = len(query), query.shape[1], key.shape[1]
        q_lens, k_lens = [longest_q] * batch, [longest_k] * batch
    if isinstance(used, Tensor):
        known = values_of(used)
        k_lens = None if known is None else known.tolist()
    note = UNKNOWN_LENGTHS if q_lens is None or k_lens is None else None
    sequences = list(zip(q_lens or [longest_q] * batch, k_lens or [longest_k] * batch, strict=True))
    heads = query.shape[-2]
    pairs = sum(visible_pairs(q_len, k_len, *window, bottom_right) for q_len, k_len in sequences)
    square = sum(q_len * k_len for q_len, k_len in sequences)
    return Attention(heads * pairs, heads * square, query.shape[-1], value.shape[-1], note)


def flash_window(causal: bool, left: int | None, right: int | None) -> tuple[int | None, int | None]:
    """Flash kernels write no limit as -1."""
    return (None if left is None or left < 0 else left), (
        0 if causal else None if right is None or right < 0 else right
    )


def _fused(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, **named: Any) -> Attention:
    mask = named.get("attn_bias", named.get("attn_mask"))
    if query.dim() == 3 and named.get("cum_seq_q") is not None:
        packed = named["cum_seq_q"], named["cum_seq_k"], named["max_q"], named["max_k"]
        return length_first(query, key, value, flash_window(is_causal, None, None), False, packed)
    return _heads_first(query, key, value, mask, is_causal)


def _fused_flash(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, **_: Any) -> Attention:
    return _heads_first(query, key, value, None, is_causal, bottom_right=True)


def _flash(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, **named: Any) -> Attention:
    left, right = named.get("window_size") or (named.get("window_size_left"), named.get("window_size_right"))
    q_starts, k_starts = (named.get(f"cum_seq_{side}", named.get(f"cu_seq_{side}")) for side in "qk")
    packed = q_starts, k_starts, named["max_q"], named["max_k"]
    return length_first(query, key, value, flash_window(is_causal, left, right), True, packed, named.get("seqused_k"))


def _efficient(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, **named: Any) -> Attention:
    kind, size = named["custom_mask_type"], named.get("window_size")  # 1 is causal from the top left, 2 from the end
    if bias is not None:
        return _heads_first(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), bias, kind == 1)
    packed = named["cu_seqlens_q"], named["cu_seqlens_k"], named["max_seqlen_q"], named["max_seqlen_k"]
    window = size - 1 if size else None, 0 if kind else None
    return length_first(query, key, value, window, kind == 2, packed, named.get("seqlen_k"))


def forward_of(describe: Callable[..., Attention]) -> Formula:
    return lambda **named: describe(**named).forward()


def backward_of(describe: Callable[..., Attention], inputs: Iterable[str] = ("query", "key", "value")) -> Formula:
    def formula(**named: Any) -> Work:
        needed = named.get("grad_input_mask") or [named[name].requires_grad for name in inputs]
        return describe(**named).backward(*(needed if any(needed) else ()))

    return formula


def _rows(tensor: Tensor) -> list[int]:
    """The length of each sequence of a (batch, length, width) tensor, nested or not."""
    return [len(sequence) for sequence in tensor] if tensor.is_nested else [tensor.shape[1]] * len(tensor)


def _multi_head(
    query: Tensor, key: Tensor, embed_dim: int, num_head: int, mask: Tensor | None = None, **named: Any
) -> Work:
    q_lens, k_lens = _rows(query), _rows(key)
    square = pairs = num_head * sum(q_len * k_len for q_len, k_len in zip(q_lens, k_lens, strict=True))
    note = None
    # To return the weights, the slow path multiplies whole matrices too.
    if mask is not None and not named.get("need_weights", True):
        if named.get("mask_type") == 1:
            mask = mask[:, None, None, :]  # (batch, keys)
        pairs, note = mask_pairs(mask, (len(q_lens), num_head, q_lens[0], k_lens[0]), true_hides=True)
    width = embed_dim // num_head
    projections = Work(4 * embed_dim**2 * (sum(q_lens) + sum(k_lens)))
    return projections + Attention(pairs, square, width, width, note).forward()


def _encoder_layer(src: Tensor, num_heads: int, ffn_weight_1: Tensor, **named: Any) -> Work:
    feed_forward = Work(4 * sum(_rows(src)) * ffn_weight_1.numel())
    return feed_forward + _multi_head(src, src, num_head=num_heads, need_weights=False, **named)


KERNELS: list[tuple[Callable[..., Attention], str, str]] = [
    (_fused_flash, "aten::_scaled_dot_product_flash_attention", ""),
    (_fused, "aten::_scaled_dot_product_flash_attention_for_cpu", ""),
    (_fused, "aten::_scaled_dot_product_efficient_attention", ""),
    (_fused, "aten::_scaled_dot_product_cudnn_attention", ""),
    (_fused, "aten::_scaled_dot_product_fused_attention_overrideable", ""),
    (_fused, "aten::_cudnn_attention", "_forward"),
    (_flash, "aten::_flash_attention", "_forward"),
    (_flash, "torch_attn::_varlen_attn", ""),
    (_efficient, "aten::_efficient_attention", "_forward"),
]
NAMED: dict[str, Formula] = {
    **{stem + suffix: forward_of(describe) for describe, stem, suffix in KERNELS},
    **{f"{stem}_backward": backward_of(describe) for describe, stem, _ in KERNELS},
    "aten::_scaled_dot_product_attention_math_for_mps": forward_of(_fused),
    "aten::_flash_attention_forward_no_dropout_inplace": forward_of(_flash),
    "torch_attn::_varlen_attn_out": forward_of(_flash),
    "aten::_native_multi_head_attention": _multi_head,
    "aten::_triton_multi_head_attention": _multi_head,
    "aten::_transformer_encoder_layer_fwd": _encoder_layer,
}
FORMULAS: dict[str, Formula] = {
    "aten::scaled_dot_product_attention": attention,
    "aten::_triton_scaled_dot_attention": lambda q, k, v, *_: attention(q, k, v),
}
