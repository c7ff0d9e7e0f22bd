"""`npu_fusion_attention` and its gradient on a CPU, in the layouts and sparse modes that we use.

The sources are the operator's manual and code in Ascend/op-plugin at 517f2e7, and the manual of
aclnnFlashAttentionScoreGrad in hicann/ops-transformer at c29bc10.
"""

from itertools import pairwise

import torch

UNBOUNDED = 2**31 - 1
HEADS = "Tensor query, Tensor key, Tensor value"
MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
BAND = f"float keep_prob=1., int pre_tockens={UNBOUNDED}, int next_tockens={UNBOUNDED}, int inner_precise=0"
LENGTHS = "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0"
FORWARD = (
    f"npu_fusion_attention({HEADS}, int head_num, str input_layout, {MASKS}, float scale=1., {BAND}, {LENGTHS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
)
BACKWARD = (
    f"npu_fusion_attention_grad({HEADS}, Tensor dy, int head_num, str input_layout, *, {MASKS}, "
    "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None, "
    f"float scale_value=1., {BAND}, int seed=0, int offset=0, int numels=0, {LENGTHS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def sequences(layout, ends, *tensors):
    """For each call of the kernel, the tensors as (batch, heads, length, width) in float32."""
    if layout == "BSND":
        assert ends is None
        return [[each.transpose(1, 2).float() for each in tensors]]
    assert layout == "TND" and len(ends) <= 1024 and ends[-1] == len(tensors[0]) <= 2**20
    return [[each[None, start:end].transpose(1, 2).float() for each in tensors] for start, end in pairwise([0, *ends])]


def joined(layout, parts, like):
    whole = torch.cat([each.transpose(1, 2) for each in parts], 1).to(like.dtype).contiguous()
    return whole[0] if layout == "TND" else whole


def require_limits(query, key, value, heads, pse, keep_prob):
    assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert query.shape[-2] == heads <= 256 and heads % key.shape[-2] == 0 and key.shape[:-1] == value.shape[:-1]
    assert value.shape[-1] <= key.shape[-1] == query.shape[-1] <= 768 and 0 < keep_prob <= 1
    assert pse is None or (pse.dtype == query.dtype and query.dim() == 4)


def scores_of(query, key, pse, mask, scale, before, after, inner_precise, mode):
    batch, heads, *square = shape = (*query.shape[:3], key.shape[2])
    assert pse is None or pse.shape in (shape, (1, heads, *square), (batch, heads, 1, square[1]))
    scores = scale * (query @ key.repeat_interleave(heads // key.shape[1], 1).mT + (0 if pse is None else pse))
    if mask is None:
        return scores
    ahead = torch.arange(square[1]) - torch.arange(square[0])[:, None]
    assert mask.dtype in (torch.bool, torch.uint8)
    if mode == 2:
        assert mask.shape == (2048, 2048) and mask[0, 1] and not (mask[0, 0] or mask[1, 0])
        return scores.masked_fill(ahead > 0, -torch.inf)
    assert mode == 0 and mask.shape in (shape, (batch, 1, *square), (1, 1, *square), tuple(square))
    assert mask[..., (ahead > after) | (-ahead > before)].all(), "the band must cover all that the mask shows"
    assert inner_precise == 2 or not mask.all(-1).any()
    return scores.masked_fill(mask, -torch.inf)


def boosts(shape, keep_prob, generator):
    return (torch.rand(shape, generator=generator) < keep_prob) / keep_prob


def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0, keep_prob=1.0,
    pre_tockens=UNBOUNDED, next_tockens=UNBOUNDED, inner_precise=0, prefix=None, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    require_limits(query, key, value, head_num, pse, keep_prob)
    assert padding_mask is prefix is None and actual_seq_qlen == actual_seq_kvlen
    seed = int(torch.randint(2**62, ())) if keep_prob < 1 else 0
    generator, results, by_row, count = torch.Generator().manual_seed(seed), [], [], 0
    for queries, keys, values in sequences(input_layout, actual_seq_qlen, query, key, value):
        scores = scores_of(queries, keys, pse, atten_mask, scale, pre_tockens, next_tockens, inner_precise, sparse_mode)
        top = scores.amax(-1, keepdim=True).clamp(min=torch.finfo().min)
        total = (scores - top).exp().sum(-1, keepdim=True).clamp(min=1)
        weights = (scores - top).exp() / total * boosts(scores.shape, keep_prob, generator)
        results.append(weights @ values.repeat_interleave(head_num // keys.shape[1], 1))
        by_row.append(torch.stack([top.flatten(), total.flatten()]))
        count += scores.numel()
    rows = query.shape[:2] if input_layout == "TND" else queries.shape[:3]
    tops, totals = (each.view(*rows, 1).repeat_interleave(8, -1) for each in torch.cat(by_row, 1))
    return joined(input_layout, results, query), tops, totals, query.new_empty(0), seed, 0, count


def npu_fusion_attention_grad(
    query, key, value, dy, head_num, input_layout, *, softmax_max, softmax_sum, attention_in, pse=None, atten_mask=None,
    scale_value=1.0, keep_prob=1.0, pre_tockens=UNBOUNDED, next_tockens=UNBOUNDED, inner_precise=0, seed=0, offset=0,
    numels=0, actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    """The weights come from the given maxima and sums. CANN leaves the gradient of the bias unfilled."""
    require_limits(query, key, value, head_num, pse, keep_prob)
    rows = query.shape[:2] if input_layout == "TND" else (len(query), head_num, query.shape[1])
    assert softmax_max.shape == softmax_sum.shape == (*rows, 8) and actual_seq_qlen == actual_seq_kvlen
    assert (dy.shape, dy.dtype) == (attention_in.shape, query.dtype) == (dy.shape, attention_in.dtype)
    generator, grads, done = torch.Generator().manual_seed(seed + offset), [], 0
    given = sequences(input_layout, actual_seq_qlen, query, key, value, dy, attention_in)
    for queries, keys, values, grad, result in given:
        band = (pre_tockens, next_tockens, inner_precise, sparse_mode)
        scores, group = scores_of(queries, keys, pse, atten_mask, scale_value, *band), head_num // keys.shape[1]
        these, done, numels = slice(done, done := done + scores[..., 0].numel()), done, numels - scores.numel()
        top, total = (each.reshape(-1, 8)[these, 0].view(*scores.shape[:3], 1) for each in (softmax_max, softmax_sum))
        weights, boost = (scores - top).exp() / total, boosts(scores.shape, keep_prob, generator)
        keys, values = (each.repeat_interleave(group, 1) for each in (keys, values))
        of_scores = scale_value * weights * (grad @ values.mT * boost - (grad * result).sum(-1, keepdim=True))
        shared = [
            each.unflatten(1, (-1, group)).sum(2) for each in (of_scores.mT @ queries, (weights * boost).mT @ grad)
        ]
        grads.append([of_scores @ keys, *shared])
    assert keep_prob == 1 or numels == 0
    unfilled = query.new_empty(0) if pse is None else torch.full_like(pse, torch.nan)
    return *(joined(input_layout, parts, query) for parts in zip(*grads, strict=True)), unfilled, torch.empty(0)
