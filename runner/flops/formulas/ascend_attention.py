"""torch_npu's attention operators. Layouts and sparse modes follow the documentation in its wheel."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from runner.flops.formulas.pairs import Attention, mask_pairs, visible_pairs
from runner.flops.values import values_of
from runner.flops.work import UNKNOWN_MASK, Formula, Work

UNBOUNDED = 2**31 - 1
DEFAULT_MASK, WHOLE_MASK, CAUSAL_TOP_LEFT, CAUSAL_BOTTOM_RIGHT, BAND, PREFIX, PACKED_PREFIX, CUT_END, CUT_START = range(
    9
)
# What follows the layout where a call gives it by position.
TRAINING_ARGUMENTS = (
    *("pse", "padding_mask", "atten_mask", "scale", "keep_prob", "pre_tockens", "next_tockens", "inner_precise"),
    *("prefix", "actual_seq_qlen", "actual_seq_kvlen", "sparse_mode"),
)

Lengths = Sequence[int] | Tensor | None


@dataclass(frozen=True)
class Call:
    """One call in terms that no layout changes."""

    heads: int
    qk_width: int
    v_width: int
    sequences: list[tuple[int, int]]
    """The query and key length of each."""


def _sizes(tensor: Tensor, layout: str) -> dict[str, int]:
    # BNSD_BSND names the input's layout, then the output's.
    return dict(zip(layout.partition("_")[0], tensor.shape, strict=False))


def _numbers(given: Sequence[int] | Tensor) -> list[int]:
    if not isinstance(given, Tensor):
        return list(given)
    if (values := values_of(given)) is None:
        raise ValueError("The sequence lengths are unknown.")
    return list(values.tolist())


def _lengths(given: Lengths, sizes: dict[str, int], batch: int) -> list[int]:
    if given is None:
        return [sizes["S"]] * batch
    numbers = _numbers(given)
    if "T" in sizes:
        # Running totals, which may be padded with zeros.
        return [max(0, end - start) for start, end in pairwise([0, *numbers])]
    return numbers * batch if len(numbers) == 1 else numbers[:batch]


def _call(tensors: Sequence[Tensor], layout: str, heads: int, lengths: tuple[Lengths, Lengths], paged: bool) -> Call:
    query, key, value = tensors
    sizes = _sizes(query, layout)
    heads = sizes.get("N", heads)
    width = sizes["D"] if "D" in sizes else sizes["H"] // heads
    queries = _lengths(lengths[0], sizes, sizes.get("B", 1))
    # A paged cache has a layout of its own, and plain lengths.
    keys = _lengths(lengths[1], {} if paged else _sizes(key, layout), len(queries))
    # Keys are as wide as queries and values as many as keys, however the two are laid out or packed.
    return Call(heads, width, width * value.numel() // key.numel(), list(zip(queries, keys, strict=True)))


def _attention(query: Tensor, call: Call, options: dict[str, Any]) -> Attention:
    if (rope := options.get("query_rope")) is not None:
        call = replace(call, qk_width=call.qk_width + call.qk_width * rope.numel() // query.numel())
    square = call.heads * sum(queries * keys for queries, keys in call.sequences)
    mask, mode = options.get("atten_mask"), options.get("sparse_mode", DEFAULT_MASK)
    if mask is None:  # the kernel then ignores the mode and the band
        return Attention(square, square, call.qk_width, call.v_width)
    is_dense = mode in (DEFAULT_MASK, WHOLE_MASK) or mode > CUT_START
    if is_dense and mask.ndim > 1 and (hidden := values_of(mask)) is not None:
        return Attention(_unmasked_pairs(call, hidden), square, call.qk_width, call.v_width)
    pairs = sum(_pairs(call.sequences, position, mode, options) for position in range(len(call.sequences)))
    return Attention(call.heads * pairs, square, call.qk_width, call.v_width, UNKNOWN_MASK if is_dense else None)


def _pairs(sequences: list[tuple[int, int]], position: int, mode: int, options: dict[str, Any]) -> int:
    queries, keys = sequences[position]
    before, after = (options.get(f"{end}_tockens", options.get(f"{end}_tokens", UNBOUNDED)) for end in ("pre", "next"))
    if mode in (CUT_END, CUT_START):
        # A causal sequence was cut between devices: its part here is a band, and the others are whole.
        filled = [index for index, (length, _) in enumerate(sequences) if length]
        is_cut = position == (filled[-1] if mode == CUT_END else filled[0])
        mode = BAND if is_cut else CAUSAL_BOTTOM_RIGHT if mode == CUT_END else CAUSAL_TOP_LEFT
    if mode in (DEFAULT_MASK, BAND):
        return visible_pairs(queries, keys, left=before, right=after, bottom_right=mode == BAND)
    if mode in (CAUSAL_TOP_LEFT, CAUSAL_BOTTOM_RIGHT):
        return visible_pairs(queries, keys, right=0, bottom_right=mode == CAUSAL_BOTTOM_RIGHT)
    if mode in (PREFIX, PACKED_PREFIX):
        prefix = min(keys, options["prefix"][position])
        return int(queries * prefix + visible_pairs(queries, keys - prefix, right=0, bottom_right=True))
    return queries * keys


def _unmasked_pairs(call: Call, hidden: Tensor) -> int:
    if hidden.ndim == 2:
        is_one_row_each = all(queries == 1 for queries, _ in call.sequences) and len(hidden) == len(call.sequences)
        hidden = hidden[:, None, None] if is_one_row_each else hidden[None, None]
    elif hidden.ndim == 3:
        hidden = hidden[:, None]
    parts = Counter((position % len(hidden), *lengths) for position, lengths in enumerate(call.sequences))
    return sum(
        copies * mask_pairs(hidden[position, :, :queries, :keys], (call.heads, queries, keys), true_hides=True)[0]
        for (position, queries, keys), copies in parts.items()
    )


def _training(tensors: Sequence[Tensor], heads: int, layout: str, options: dict[str, Any]) -> Attention:
    lengths = (options["actual_seq_qlen"], options["actual_seq_kvlen"]) if layout == "TND" else (None, None)
    call = _call(tensors, layout, heads, lengths, paged=False)
    return _attention(tensors[0], call, options)


def _needed_gradients(attention: Attention, tensors: Sequence[Tensor]) -> Work:
    needed = [tensor.requires_grad for tensor in tensors]
    # Called by hand, the operator sees no gradient flags and computes all three.
    return attention.backward(*needed) if any(needed) else attention.backward()


def fusion(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, *rest: Any, **more: Any
) -> Work:
    options = dict(zip(TRAINING_ARGUMENTS, rest, strict=False)) | more
    return _training((query, key, value), head_num, input_layout, options).forward()


def fusion_backward(
    query: Tensor, key: Tensor, value: Tensor, dy: Tensor, head_num: int, input_layout: str, *_: Any, **options: Any
) -> Work:
    tensors = (query, key, value)
    return _needed_gradients(_training(tensors, head_num, input_layout, options), tensors)


def inference(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Work:
    layout = options.get("input_layout", "BSH")
    heads = options.get("num_heads", options.get("num_query_heads", 1))
    sizes = _sizes(query, layout)
    query_lengths = options.get("actual_seq_lengths", options.get("actual_seq_qlen"))
    key_lengths = options.get("actual_seq_lengths_kv", options.get("actual_seq_kvlen"))
    if sizes.get("S") == 1:
        query_lengths = None
        if options.get("query_rope") is None:  # one token: only a dense mask holds
            options |= {"sparse_mode": WHOLE_MASK}
    call = _call(
        (query, key, value), layout, heads, (query_lengths, key_lengths), options.get("block_table") is not None
    )
    if (shared := options.get("key_shared_prefix")) is not None:
        (extra,) = _lengths(options.get("actual_shared_prefix_len"), _sizes(shared, layout), 1)
        call = replace(call, sequences=[(queries, keys + extra) for queries, keys in call.sequences])
    return _attention(query, call, options).forward()


def prompt(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Work:
    return inference(query, key, value, **{"next_tokens": 0, **options})


def incremental(
    query: Tensor, key: Tensor, value: Tensor, *, actual_seq_lengths: Lengths = None, **options: Any
) -> Work:
    return inference(query, key, value, actual_seq_lengths_kv=actual_seq_lengths, **options)


def _blocks(
    tensors: Sequence[Tensor], mask: Tensor, block: Sequence[int], lengths: tuple[Lengths, Lengths], layout: str
) -> Attention:
    call = _call(tensors, layout, mask.shape[1], lengths, paged=False)
    square = call.heads * sum(queries * keys for queries, keys in call.sequences)
    if (active := values_of(mask)) is None:
        return Attention(square, square, call.qk_width, call.v_width, UNKNOWN_MASK)
    pairs = 0
    for blocks, sequence in zip(active.cpu(), call.sequences, strict=True):
        rows, columns = (
            (length - size * torch.arange(count)).clamp(0, size)
            for length, size, count in zip(sequence, block, blocks.shape[1:], strict=True)
        )
        pairs += int((blocks.ne(0) * rows[:, None] * columns).sum())
    return Attention(pairs, square, call.qk_width, call.v_width)


def block_sparse(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, block: Sequence[int], **options: Any) -> Work:
    lengths = (options.get("actual_seq_lengths"), options.get("actual_seq_lengths_kv"))
    return _blocks((query, key, value), mask, block, lengths, options.get("q_input_layout", "TND")).forward()


def block_sparse_backward(*arguments: Any) -> Work:
    _, query, key, value, _, _, mask, block, query_lengths, key_lengths, layout, *_ = arguments
    tensors = (query, key, value)
    return _needed_gradients(_blocks(tensors, mask, block, (query_lengths, key_lengths), layout), tensors)


ATTENTION_FORMULAS: dict[str, Formula] = {
    **{f"npu_fusion_attention{version}": fusion for version in ("", "_v2", "_v3")},
    **{f"npu_fusion_attention_grad{version}": fusion_backward for version in ("", "_v2", "_v3")},
    "npu_quant_fusion_attention": fusion,
    "npu_quant_fusion_attention_backward": fusion_backward,
    "npu_fused_infer_attention_score": inference,
    "npu_fused_infer_attention_score_v2": inference,
    "npu_prompt_flash_attention": prompt,
    "npu_incre_flash_attention": incremental,
    "npu_block_sparse_attention": block_sparse,
    "npu_block_sparse_attention_backward": block_sparse_backward,
}
