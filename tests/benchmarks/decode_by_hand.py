"""A decode step as an expert writes it with torch.compile, in gpt-fast's manner.

Merged weights, a static cache, each layer compiled, and one CUDA graph. The cache is exactly as long as the context,
so attention needs no mask and gets torch's fastest kernel.
"""

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from runner.devices.cuda import Cuda


def rotated(heads, gain, cos, sin, eps):
    heads = heads if gain is None else rms_norm(heads, heads.shape[-1:], gain, eps)
    low, high = heads.chunk(2, -1)
    return heads * cos + torch.cat([-high, low], -1) * sin


def layer(x, weights, keys, values, position, cos, sin, eps):
    first_gain, qkv, query_gain, key_gain, out, second_gain, gate_up, down = weights
    batch, key_heads, _, width = keys.shape
    heads = linear(rms_norm(x, x.shape[-1:], first_gain, eps), qkv).view(batch, -1, 1, width)
    query, key, value = heads.split([heads.shape[1] - 2 * key_heads, key_heads, key_heads], 1)
    keys[:, :, position] = rotated(key, key_gain, cos, sin, eps)
    values[:, :, position] = value
    mixed = scaled_dot_product_attention(rotated(query, query_gain, cos, sin, eps), keys, values, enable_gqa=True)
    x = x + linear(mixed.reshape(batch, -1), out)
    gate, up = linear(rms_norm(x, x.shape[-1:], second_gain, eps), gate_up).chunk(2, -1)
    return x + linear(silu(gate) * up, down)


def head(x, gain, weight, eps):
    return linear(rms_norm(x, x.shape[-1:], gain, eps), weight)


def joined(*linears):
    """The model's own weights become views of the result, so that the card holds them once."""
    whole = torch.cat([each.weight.data for each in linears])
    for each, part in zip(linears, whole.split([each.out_features for each in linears]), strict=True):
        each.weight.data = part
    return whole


def merged(block):
    attention, mlp = block.self_attn, block.mlp
    qkv, gate_up = joined(attention.q_proj, attention.k_proj, attention.v_proj), joined(mlp.gate_proj, mlp.up_proj)
    gains = [getattr(attention, name).weight if hasattr(attention, name) else None for name in ("q_norm", "k_norm")]
    first, second = block.input_layernorm.weight, block.post_attention_layernorm.weight
    return first, qkv, *gains, attention.o_proj.weight, second, gate_up, mlp.down_proj.weight


@torch.no_grad()
def steps_by_hand(model, weights, tokens, caches):
    """The last token of a full cache, for a Llama or a Qwen3. Each step gives its logits.

    One has cuBLAS's matmuls. For one sequence another has gpt-fast's setting, which makes Inductor write them itself.
    """
    eps = model.config.rms_norm_eps
    position = torch.tensor([caches[0][0].shape[2] - 1], device=model.device)
    angles = [each[0] for each in model.model.rotary_emb(caches[0][0], position[None])]

    def captured(options):
        torch.compiler.reset()
        fast_layer, fast_head = (torch.compile(each, dynamic=False, options=options) for each in (layer, head))
        logits = []

        def step():
            x = model.model.embed_tokens(tokens)
            for own, cache in zip(weights, caches, strict=True):
                x = fast_layer(x, own, *cache, position, *angles, eps)
            logits[:] = [fast_head(x, model.model.norm.weight, model.lm_head.weight, eps)]

        step()
        replay = Cuda(model.device.index).capture_graph(step)
        # Holding `step` keeps alive the tensors that the graph reads.
        return lambda alive=step: replay() or logits[0]

    return [captured(options) for options in [{}, *([{"coordinate_descent_tuning": True}] if len(tokens) == 1 else [])]]
