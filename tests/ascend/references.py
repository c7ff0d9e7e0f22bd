"""Each torch_npu operator that we call, computed on a CPU. A call outside its documented limits fails.

The sources are the manuals and tests of Ascend/op-plugin at 517f2e7, and for the two backward operators the manuals of
aclnnRmsNormGrad and aclnnSwiGluGrad in hicann/ops-nn at e5c3fa9. The limits are those of an Atlas A2 or A3.
"""

from math import pi

import torch
from torch.utils._pytree import tree_map_only

from tests.ascend import attention_references as attention

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
REFERENCES = {}
"""By schema."""


def operator(schema):
    """Autocast does not reach into a kernel."""
    return lambda function: REFERENCES.setdefault(schema, torch.autocast("cpu", enabled=False)(function))


def normed_dims(x, gamma):
    assert x.dtype in FLOATS and x.dim() <= 8
    assert gamma.dim() > 0 and x.shape[-gamma.dim() :] == gamma.shape
    return tuple(range(-gamma.dim(), 0))


def normed(x, gamma, epsilon):
    assert epsilon >= 0
    rstd = (x.float().square().mean(normed_dims(x, gamma), keepdim=True) + epsilon).rsqrt()
    return (x.float() * rstd * gamma.float()).to(x.dtype).contiguous(), rstd


@operator("npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert x.dim() > gamma.dim() and gamma.dtype in (x.dtype, torch.float32)
    return normed(x, gamma, epsilon)


@operator("npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)")
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert x1.numel() and x1.shape == x2.shape and x1.dtype == x2.dtype == gamma.dtype
    total = (x1 + x2).contiguous()
    return *normed(total, gamma, epsilon), total


@operator("npu_rms_norm_backward(Tensor dy, Tensor input, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)")
def npu_rms_norm_backward(dy, x, gamma, rstd):
    """The weight's gradient is always float32."""
    dims = normed_dims(x, gamma)
    rows = x.shape[: -len(dims)]
    assert rows and (dy.shape, dy.dtype) == (x.shape, x.dtype) and gamma.dtype in (x.dtype, torch.float32)
    assert rstd.dtype == torch.float32 and rstd.shape in (rows, (*rows, *[1] * len(dims)))
    rstd = rstd.reshape(*rows, *[1] * len(dims))
    unit, weighted = x.float() * rstd, dy.float() * gamma.float()
    dx = rstd * (weighted - unit * (weighted * unit).mean(dims, keepdim=True))
    return dx.to(x.dtype).contiguous(), (dy.float() * unit).sum(tuple(range(len(rows))))


@operator('npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode="half") -> Tensor')
def npu_rotary_mul(x, cos, sin, rotary_mode="half"):
    """Only the half mode and the BSND layout, which are what we use."""
    assert rotary_mode == "half"
    assert {x.dtype, cos.dtype, sin.dtype} <= set(FLOATS)
    batch, length, heads, width = x.shape
    assert batch < 1000 and heads < 1000 and width < 896 and width % 2 == 0
    assert cos.shape == sin.shape and cos.shape in ((1, length, 1, width), (batch, length, 1, width), x.shape)
    assert cos.abs().max() <= 1 and sin.abs().max() <= 1
    cos, sin = (table.to(x.dtype).float() for table in (cos, sin))
    low, high = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-high, low], -1) * sin).to(x.dtype).contiguous()


def halves(x, dim):
    assert x.dtype in FLOATS and 1 <= x.dim() <= 8 and x.numel() and x.shape[dim] % 2 == 0
    return x.float().chunk(2, dim)


@operator("npu_swiglu(Tensor input, int dim=-1) -> Tensor")
def npu_swiglu(x, dim=-1):
    assert x.is_contiguous()
    gate, up = halves(x, dim)
    return (gate * gate.sigmoid() * up).to(x.dtype)


@operator("npu_swiglu_backward(Tensor grad_output, Tensor input, int dim=-1) -> Tensor")
def npu_swiglu_backward(grad, x, dim=-1):
    gate, up = halves(x, dim)
    assert (grad.shape, grad.dtype) == (gate.shape, x.dtype) and grad.is_contiguous()
    assert x.shape[-1] * x.itemsize % 64 == 0
    sigmoid = gate.sigmoid()
    return torch.cat([grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid], dim).to(x.dtype)


# The four quantising operators follow their manuals in torch_npu 2.13.0's _op_plugin_docs.py.
HALVES, MOST_LENGTH = FLOATS[:2], 65_535
NIBBLES = torch.arange(0, 32, 4)


@operator("npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor")
def npu_convert_weight_to_int4pack(weight, inner_k_tiles=0):
    """The manual does not give the order of the eight numbers, and our code does not rely on it."""
    assert weight.dtype == torch.int32 and weight.dim() == 2 and weight.is_contiguous() and weight.shape[1] % 8 == 0
    assert weight.min() >= -8 and weight.max() <= 7
    return ((weight.view(len(weight), -1, 8).long() & 15) << NIBBLES).sum(-1).to(torch.int32)


@operator(
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, Tensor? antiquant_offset=None, "
    "Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? bias=None, int antiquant_group_size=0, "
    "int inner_precise=0, int? weight_dtype=None) -> Tensor"
)
def npu_weight_quant_batchmatmul(x, weight, scale, offset=None, _=None, __=None, bias=None, group=0):
    """Only a transposed weight, which is what we use."""
    assert x.dim() == 2 and x.dtype in HALVES and scale.dtype == x.dtype and bias is None
    assert weight.T.is_contiguous() and scale.T.is_contiguous()
    if weight.dtype == torch.int32:
        weight = ((((weight.T[..., None] >> NIBBLES) & 15) ^ 8) - 8).flatten(1).T
    inputs, outputs = weight.shape
    assert x.shape[1] == inputs and max(weight.shape) <= MOST_LENGTH
    assert not group or (group % 32 == 0 and group < inputs)
    assert scale.shape == (inputs // group if group else 1, outputs)
    assert offset is None or (offset.shape, offset.dtype) == (scale.shape, scale.dtype)
    groups = weight.float().reshape(len(scale), -1, outputs) + (0 if offset is None else offset[:, None])
    return (x.float() @ (groups * scale[:, None]).flatten(0, 1)).to(x.dtype)


@operator("npu_dynamic_quant(Tensor input) -> (Tensor, Tensor)")
def npu_dynamic_quant(x):
    assert x.dtype in HALVES and x.dim() > 1
    scale = x.float().abs().amax(-1) / 127
    return (x / scale[..., None]).round().to(torch.int8), scale


@operator(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None, "
    "Tensor? bias=None, int? output_dtype=None) -> Tensor"
)
def npu_quant_matmul(x1, x2, scale, *, pertoken_scale, output_dtype):
    # The schema takes a dtype as its number in c10::ScalarType.
    output_dtype = {5: torch.float16, 15: torch.bfloat16}.get(output_dtype, output_dtype)
    assert x1.dtype == x2.dtype == torch.int8 and max(x2.shape) <= MOST_LENGTH and output_dtype in HALVES
    assert scale.shape == x2.shape[1:] and scale.dtype in (torch.float32, output_dtype) and scale.dtype != torch.half
    assert pertoken_scale.shape == x1.shape[:1] and pertoken_scale.dtype == torch.float32
    return (x1.float() @ x2.float() * scale * pertoken_scale[:, None]).to(output_dtype)


# The three operators of decoding follow their manuals there too.
@operator(
    "npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, "
    "Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, "
    "Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, "
    "Tensor? quant_offset2=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, "
    "Tensor? key_antiquant_scale=None, Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None, "
    "Tensor? value_antiquant_offset=None, Tensor? block_table=None, Tensor? query_padding_size=None, "
    "Tensor? kv_padding_size=None, Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, "
    "SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None, "
    "Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1., int pre_tokens=2147483647, "
    'int next_tokens=2147483647, str input_layout="BSH", int num_key_value_heads=0) -> (Tensor, Tensor)'
)
def npu_fused_infer_attention_score(
    query, key, value, *, actual_seq_lengths_kv, num_heads, scale, input_layout, num_key_value_heads
):
    """Only one query a sequence in the BNSD layout, which is what we use."""
    (batch, heads, length, width), group = query.shape, num_heads // num_key_value_heads
    assert input_layout == "BNSD" and length == 1 and heads == num_heads <= 256 and width <= 512
    assert key.shape == value.shape and key.shape[1] == num_key_value_heads and group * key.shape[1] == heads
    assert all(each.is_contiguous() and each.dtype in HALVES for each in (query, key, value)) and group <= 64
    assert len(actual_seq_lengths_kv) == batch and max(actual_seq_lengths_kv) <= key.shape[2] <= 262_144
    key, value = (each.float().repeat_interleave(group, 1) for each in (key, value))
    unseen = torch.arange(key.shape[2]) >= torch.tensor(actual_seq_lengths_kv)[:, None, None, None]
    scores = (query.float() @ key.mT * scale).masked_fill(unseen, -torch.inf)
    return (scores.softmax(-1) @ value).to(query.dtype), torch.empty(0)


@operator("scatter_update_(Tensor(a!) input, Tensor indices, Tensor updates, int axis) -> Tensor(a!)")
def scatter_update_(data, indices, updates, axis):
    """Each row of the batch gets its updates from its own index on."""
    assert data.dtype == updates.dtype and data.dim() == updates.dim() and indices.shape == data.shape[:1] and axis
    for row, start, new in zip(data, indices.tolist(), updates, strict=True):
        row.narrow(axis - 1, start, new.shape[axis - 1]).copy_(new)
    return data


@operator(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, Tensor? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, int? split_item=0, "
    "int? group_type=None) -> Tensor[]"
)
def npu_grouped_matmul(x, weight, *, group_list, split_item, group_type):
    """Only one input, one weight and one output, with the end of each group. Type 2 groups the summed dimension."""
    (x,), (weight,), ends = x, weight, group_list.tolist()
    assert split_item in (2, 3) and group_list.dtype == torch.int64 and x.dtype == weight.dtype and x.dtype in FLOATS
    assert ends == sorted(ends) and len(ends) <= 1024 and (weight.is_contiguous() or weight.mT.is_contiguous())
    if group_type == 2:
        assert x.T.is_contiguous() and weight.is_contiguous() and ends[-1] == len(weight)
        assert max(len(x), weight.shape[1]) <= MOST_LENGTH
        groups = zip(x.tensor_split(ends[:-1], 1), weight.tensor_split(ends[:-1]), strict=True)
        return [torch.stack([left.float() @ right.float() for left, right in groups]).to(x.dtype)]
    assert group_type == 0 and x.is_contiguous() and x.shape[1] <= MOST_LENGTH
    assert len(ends) == len(weight) and ends[-1] == len(x)
    groups = zip(x.tensor_split(ends[:-1]), weight, strict=True)
    return [torch.cat([rows.float() @ matrix.float() for rows, matrix in groups]).to(x.dtype)]


# The permutations follow op-plugin's tests, and their limits the kernels in hicann/ops-transformer at c29bc10.
MOST_CHOICES = 512


@operator(
    "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, bool padded_mode=False) "
    "-> (Tensor, Tensor)"
)
def npu_moe_token_permute(tokens, indices):
    assert tokens.dtype in FLOATS and indices.dtype in (torch.int32, torch.int64) and tokens.dim() == indices.dim() == 2
    assert len(tokens) == len(indices) and indices.shape[1] <= MOST_CHOICES and indices.numel() < 2**24 - 1
    slot_of_row = indices.flatten().argsort(stable=True)
    return tokens[slot_of_row // indices.shape[1]], slot_of_row.argsort().int()


def by_token(rows, row_of_slot, probs):
    assert rows.dtype in FLOATS and probs.dtype in FLOATS and row_of_slot.dtype == torch.int32
    assert row_of_slot.shape == (len(rows),) == (probs.numel(),) and probs.dim() == 2 and probs.shape[1] <= MOST_CHOICES
    return rows[row_of_slot].unflatten(0, probs.shape).float()


UNPERMUTED = "Tensor sorted_indices, Tensor? probs=None, bool padded_mode=False, int[]? restore_shape=None"


@operator(f"npu_moe_token_unpermute(Tensor permuted_tokens, {UNPERMUTED}) -> Tensor")
def npu_moe_token_unpermute(rows, row_of_slot, probs):
    return (by_token(rows, row_of_slot, probs) * probs[..., None]).sum(1).to(rows.dtype)


@operator(
    f"npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, {UNPERMUTED}) "
    "-> (Tensor, Tensor)"
)
def npu_moe_token_unpermute_grad(rows, grad, row_of_slot, probs):
    assert (grad.shape, grad.dtype) == ((len(probs), rows.shape[1]), rows.dtype)
    of_slots = (grad.float()[:, None] * probs[..., None]).flatten(0, 1).to(rows.dtype)
    return of_slots[row_of_slot.argsort()], (by_token(rows, row_of_slot, probs) * grad[:, None]).sum(2).to(probs.dtype)


# These follow the manuals of aclnnGeluV2, aclnnGeGluV3, aclnnAddLayerNorm and their gradients in hicann/ops-nn.
@operator("npu_gelu(Tensor input, *, str approximate='none') -> Tensor")
def npu_gelu(x, *, approximate="none"):
    assert x.dtype in FLOATS and x.dim() <= 8 and approximate in ("none", "tanh")
    wide = x.float()
    bent = (wide / 2**0.5).erf() if approximate == "none" else ((2 / pi) ** 0.5 * (wide + 0.044715 * wide**3)).tanh()
    return (wide * (1 + bent) / 2).to(x.dtype).contiguous()


@operator("npu_gelu_backward(Tensor grad_output, Tensor input, *, str approximate='none') -> Tensor")
def npu_gelu_backward(grad, x, *, approximate="none"):
    assert (grad.shape, grad.dtype) == (x.shape, x.dtype) and x.dtype in FLOATS
    return torch.ops.aten.gelu_backward(grad, x, approximate=approximate).contiguous()


GEGLU = "int dim=-1, int approximate=1, bool activate_left=False"


@operator(f"npu_geglu(Tensor input, {GEGLU}) -> (Tensor, Tensor)")
def npu_geglu(x, dim=-1, approximate=1, activate_left=False):
    gate, up = halves(x, dim)[:: 1 if activate_left else -1]
    gelu = npu_gelu(gate, approximate=("none", "tanh")[approximate])
    return (gelu * up).to(x.dtype), gelu.to(x.dtype)


@operator(f"npu_geglu_grad(Tensor grad_output, Tensor input, Tensor gelu, {GEGLU}) -> Tensor")
def npu_geglu_grad(grad, x, gelu, dim=-1, approximate=1, activate_left=False):
    gate, up = halves(x, dim)[:: (order := 1 if activate_left else -1)]
    assert (grad.shape, grad.dtype) == (gelu.shape, gelu.dtype) == (gate.shape, x.dtype)
    grads = [npu_gelu_backward(grad * up, gate, approximate=("none", "tanh")[approximate]), grad * gelu.float()]
    return torch.cat(grads[::order], dim).to(x.dtype)


@operator(
    "npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, float epsilon=1e-05, "
    "bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_add_layer_norm(x1, x2, gamma, beta, epsilon=1e-5, additional_output=False):
    """The sum is left unfilled unless it is asked for."""
    assert normed_dims(x1, gamma) == (-1,) and x1.numel() and (x1.shape, x1.dtype) == (x2.shape, x2.dtype)
    assert (gamma.shape, gamma.dtype) == (beta.shape, beta.dtype) and gamma.dtype in (x1.dtype, torch.float32)
    total = (x1.float() + x2).contiguous()
    mean = total.mean(-1, keepdim=True)
    scaled, rstd = normed(total - mean, gamma, epsilon)
    return (scaled + beta).to(x1.dtype), mean, rstd, (total if additional_output else total * torch.nan).to(x1.dtype)


@operator(
    "npu_add_layer_norm_backward(Tensor? dy_opt, Tensor x1, Tensor x2, Tensor rstd, Tensor mean, Tensor gamma, "
    "Tensor? dsum_opt) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_add_layer_norm_backward(dy, x1, x2, rstd, mean, gamma, dsum):
    assert len({(each.shape, each.dtype) for each in (dy, x1, x2, dsum)}) == 1 and mean.shape == rstd.shape
    dx, dgamma = npu_rms_norm_backward(dy.float(), x1.float() + x2 - mean, gamma.float(), rstd)
    dx = (dx - dx.mean(-1, keepdim=True) + dsum).to(dy.dtype)
    return dx, dx, dgamma, dy.float().flatten(0, -2).sum(0)


npu_fusion_attention = operator(attention.FORWARD)(attention.npu_fusion_attention)
npu_fusion_attention_grad = operator(attention.BACKWARD)(attention.npu_fusion_attention_grad)


def example_calls(dtype):
    """The arguments of one call of each, by name. A last one that is a dict holds keywords."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    x, gamma, angles = random(6, 128), random(128), random(1, 3, 1, 64)
    half, integers = dtype if dtype in HALVES else torch.float16, (random(32, 128) * 3).clamp(-8, 7).to(torch.int8)
    per_token = {"pertoken_scale": random(32).float().abs(), "output_dtype": half}
    heads = {"num_heads": 4, "num_key_value_heads": 2, "scale": 0.1, "input_layout": "BNSD"}
    query, cache = random(2, 4, 1, 64).to(half), random(2, 2, 32, 64).to(half)
    groups = {"group_list": torch.tensor([2, 2, 6]), "split_item": 2, "group_type": 0}
    choices, probs = torch.tensor([[2, 0], [1, 2], [0, 2]]), random(3, 2)
    row_of_slot, attended = npu_moe_token_permute(x[:3], choices)[1], [random(2, 16, each, 64) for each in (4, 2, 2)]
    masks = {"pse": random(1, 4, 16, 16), "atten_mask": torch.ones(16, 16).triu(1).bool(), "next_tockens": 0}
    result, tops, totals, *_ = npu_fusion_attention(*attended, 4, "BSND", scale=0.1, **masks)
    kept = {"softmax_max": tops, "softmax_sum": totals, "attention_in": result, "scale_value": 0.1}
    _, mean, rstd, _ = npu_add_layer_norm(x, branch := random(6, 128), gamma, gamma)
    return {
        "npu_fusion_attention": (*attended, 4, "BSND", masks | {"scale": 0.1}),
        "npu_fusion_attention_grad": (*attended, random(2, 16, 4, 64), 4, "BSND", masks | kept),
        "npu_moe_token_permute": (x[:3], choices),
        "npu_moe_token_unpermute": (x, row_of_slot, probs),
        "npu_moe_token_unpermute_grad": (x, random(3, 128), row_of_slot, probs),
        "npu_gelu": (x, {"approximate": "tanh"}),
        "npu_gelu_backward": (random(6, 128), x),
        "npu_geglu": (x, -1, 0, True),
        "npu_geglu_grad": (random(6, 64), x, npu_geglu(x)[1]),
        "npu_add_layer_norm": (x, branch, gamma, -gamma, 1e-5, True),
        "npu_add_layer_norm_backward": (random(6, 128), x, branch, rstd, mean, gamma, random(6, 128)),
        "npu_fused_infer_attention_score": (query, cache, -cache, heads | {"actual_seq_lengths_kv": [7, 32]}),
        "scatter_update_": (cache.clone(), torch.tensor([3, 0]), query[:, :2], 2),
        "npu_grouped_matmul": ([x], [random(3, 32, 128).mT / 8], groups),
        "npu_convert_weight_to_int4pack": (integers.int(),),
        "npu_weight_quant_batchmatmul": (x.to(half), integers.T, (random(32, 1) / 64).to(half).T),
        "npu_dynamic_quant": (integers.to(half),),
        "npu_quant_matmul": (integers, integers.T, random(32).float() / 512, per_token),
        "npu_rms_norm": (x, gamma),
        "npu_add_rms_norm": (x, random(6, 128), gamma),
        "npu_rms_norm_backward": (random(6, 128), x, gamma, normed(x, gamma, 1e-6)[1]),
        "npu_rotary_mul": (random(2, 3, 4, 64), angles.cos(), angles.sin()),
        "npu_swiglu": (x,),
        "npu_swiglu_backward": (random(6, 64), x),
    }


FILLED_RESULTS = {"npu_fused_infer_attention_score": 1, "npu_fusion_attention": 3, "npu_fusion_attention_grad": 3}


def beside_the_real_operators(dtype):
    """For each operator: its name, the results of torch_npu on the host, and the reference's."""
    for name, arguments in example_calls(dtype).items():
        arguments, named = (arguments[:-1], arguments[-1]) if isinstance(arguments[-1], dict) else (arguments, {})
        moved, moved_named = tree_map_only(torch.Tensor, lambda each: each.to("npu"), (arguments, named))
        real, ours = getattr(torch.ops.npu, name)(*moved, **moved_named), globals()[name](*arguments, **named)
        results = [each if isinstance(each, tuple | list) else (each,) for each in (real, ours)]
        results = [each[: FILLED_RESULTS.get(name)] for each in results]
        yield name, [each.cpu() for each in results[0]], list(results[1])
