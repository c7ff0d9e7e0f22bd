"""Each layout and sparse mode against a mask built pair by pair from the rules in torch_npu's documentation."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.flops.formulas.ascend import FORMULAS
from runner.flops.work import UNKNOWN_MASK

HEADS, KV_HEADS, WIDTH, VALUE_WIDTH = 4, 2, 16, 8
PER_PAIR = 2 * HEADS * (WIDTH + VALUE_WIDTH)
COMPRESSED = torch.empty(2048, 2048, dtype=torch.bool, device="meta")
LAYOUTS = ("BNSD", "BSND", "BSH", "SBH")
quick = settings(max_examples=80, deadline=None, derandomize=True)
lengths, bounds = st.integers(1, 9), st.integers(-3, 10)
fusion, infer = FORMULAS["npu::npu_fusion_attention_v3"], FORMULAS["npu::npu_fused_infer_attention_score"]


def tensors(layout, batch, queries, keys):
    def one(length, heads, width):
        sizes = {"B": batch, "S": length, "T": length, "N": heads, "D": width, "H": heads * width}
        return torch.empty([sizes[axis] for axis in layout], device="meta")

    return one(queries, HEADS, WIDTH), one(keys, KV_HEADS, WIDTH), one(keys, KV_HEADS, VALUE_WIDTH)


def visible(queries, keys, mode, before=0, after=0, prefix=0):
    shift = keys - queries
    rule = {
        0: lambda i, j: -before <= j - i <= after,
        2: lambda i, j: j <= i,
        3: lambda i, j: j <= i + shift,
        4: lambda i, j: -before <= j - i - shift <= after,
        5: lambda i, j: j <= i + shift or j < prefix,
        6: lambda i, j: j <= i + shift or j < prefix,
    }[mode]
    return sum(rule(i, j) for i in range(queries) for j in range(keys))


@quick
@given(st.sampled_from(LAYOUTS), st.sampled_from([0, 2, 3, 4, 5, 6]), lengths, lengths, bounds, bounds, lengths)
def test_every_layout_and_mode(layout, mode, queries, keys, before, after, prefix):
    options = {"pre_tockens": before, "next_tockens": after, "prefix": [prefix, 0], "sparse_mode": mode}
    work = fusion(*tensors(layout, 2, queries, keys), HEADS, layout, atten_mask=COMPRESSED, **options)
    assert work.flops == PER_PAIR * sum(visible(queries, keys, mode, before, after, each) for each in (prefix, 0))
    assert work.square == PER_PAIR * 2 * queries * keys


@quick
@given(st.lists(st.tuples(lengths, lengths), min_size=1, max_size=4), st.sampled_from([2, 3, 4]), st.booleans())
def test_packed_sequences(sequences, mode, as_tensors):
    queries, keys = ([*accumulate(column), 0] for column in zip(*sequences, strict=True))
    given_lengths = map(torch.tensor, (queries, keys)) if as_tensors else (queries, keys)
    by_position = (None, None, COMPRESSED, 1.0, 1.0, 2, 1, 0, None, *given_lengths, mode)
    work = fusion(*tensors("TND", 1, max(queries), max(keys)), HEADS, "TND", *by_position)
    assert work.flops == PER_PAIR * sum(visible(*sequence, mode, 2, 1) for sequence in sequences)


def packed(queries, keys, **options):
    options |= {"atten_mask": COMPRESSED, "actual_seq_qlen": queries, "actual_seq_kvlen": keys}
    return fusion(*tensors("TND", 1, queries[-1], keys[-1]), HEADS, "TND", **options).flops


def test_a_sequence_cut_between_devices_adds_up_to_the_whole():
    # The two examples of the documentation.
    first = packed([3, 5], [3, 9], sparse_mode=7, pre_tockens=6, next_tockens=-2)
    second = packed([2, 7, 11], [6, 11, 15], sparse_mode=3)
    assert first + second == PER_PAIR * sum(visible(*each, 3) for each in [(3, 3), (4, 6), (5, 5), (4, 4)])
    first = packed([3, 5], [3, 7], sparse_mode=2)
    second = packed([3, 8, 12], [4, 9, 13], sparse_mode=8, pre_tockens=4, next_tockens=1)
    assert first + second == PER_PAIR * sum(visible(*each, 2) for each in [(3, 3), (5, 4), (5, 5), (4, 4)])


@pytest.mark.parametrize("shape", [(5, 7), (1, 1, 5, 7), (2, 1, 5, 7), (2, HEADS, 5, 7)])
@pytest.mark.parametrize("mode", [0, 1])
def test_a_dense_mask_hides_where_it_is_true(shape, mode):
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.4
    work = fusion(*tensors("BSH", 2, 5, 7), HEADS, "BSH", atten_mask=mask, sparse_mode=mode)
    assert work.flops == PER_PAIR // HEADS * (~mask).expand(2, HEADS, 5, 7).sum()
    assert work.note is None


def test_an_unknown_dense_mask_counts_the_square_and_says_so():
    work = fusion(*tensors("BSH", 1, 5, 7), HEADS, "BSH", atten_mask=COMPRESSED[:5, :7], sparse_mode=1)
    assert (work.flops, work.note) == (PER_PAIR * 35, UNKNOWN_MASK)


def test_without_a_mask_the_mode_is_ignored():
    assert fusion(*tensors("BNSD", 1, 8, 8), HEADS, "BNSD", sparse_mode=2).flops == PER_PAIR * 64


def test_backward_is_twice_the_forward_and_recomputes_the_scores():
    inputs, options = tensors("BSND", 1, 8, 8), {"atten_mask": COMPRESSED, "sparse_mode": 3}
    work = FORMULAS["npu::npu_fusion_attention_grad"](*inputs, inputs[0], HEADS, "BSND", **options)
    assert (work.flops, work.recomputed) == (2 * PER_PAIR * 36, 2 * HEADS * 36 * WIDTH)


def test_backward_counts_only_the_gradients_that_are_needed():
    query, key, value = tensors("BSND", 1, 8, 8)
    work = FORMULAS["npu::npu_fusion_attention_grad_v3"](query, key, value.requires_grad_(), query, HEADS, "BSND")
    assert work.flops == 2 * HEADS * 64 * VALUE_WIDTH


def test_decoding_from_a_paged_cache_counts_the_filled_part():
    query = tensors("BSH", 2, 1, 1)[0]
    key, value = (torch.empty(10, 128, KV_HEADS * width, device="meta") for width in (WIDTH, VALUE_WIDTH))
    options = {"num_heads": HEADS, "block_table": torch.zeros(2, 5), "block_size": 128}
    assert infer(query, key, value, actual_seq_lengths_kv=[200, 37], **options).flops == PER_PAIR * 237
    incremental = FORMULAS["npu::npu_incre_flash_attention"]
    assert incremental(query, key, value, actual_seq_lengths=[50], **options).flops == PER_PAIR * 100


def test_rope_widens_the_scores_and_a_shared_prefix_adds_keys():
    query, key, value = tensors("BNSD", 2, 3, 5)
    options = {"input_layout": "BNSD_BSND", "num_heads": HEADS}
    assert infer(query, key, value, query_rope=query[..., :4], **options).flops == (PER_PAIR + 2 * HEADS * 4) * 30
    assert infer(query, key, value, key_shared_prefix=key[:1, :, :2], **options).flops == PER_PAIR * 2 * 3 * 7


def test_prompt_attention_is_causal_by_default_and_honours_lengths():
    options = {"num_heads": HEADS, "atten_mask": COMPRESSED[:6, :6], "actual_seq_lengths": [6, 3]}
    assert FORMULAS["npu::npu_prompt_flash_attention"](*tensors("BSH", 2, 6, 6), **options).flops == PER_PAIR * (21 + 6)
