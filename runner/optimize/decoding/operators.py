"""The operators of a layer in plain torch. A chip's own class overrides what it can do better.

Activations are matrices with a row for each token.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.devices.base import Device
from runner.optimize.decoding.cache import LayerCache, Lengths
from runner.optimize.decoding.structure import Activation, Attention, Moe, Norm, is_plain

# cuDNN plans anew for each length of prompt, which only a long one repays.
LEAST_CUDNN_TOKENS = 2048
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
LEAST_QUERY_BLOCK = 512


class Operators:
    name: ClassVar[str] = "torch"

    def __init__(self, device: Device, is_step: bool) -> None:
        """One instance serves prompts, and another steps."""
        self.device, self.is_step = device, is_step

    def capture(self, step: Callable[[], object], lengths: Lengths) -> Callable[[], object]:
        return self.device.capture_graph(step)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """residual + norm(x)."""
        unit, weight = functional.rms_norm(x.float(), x.shape[-1:], eps=norm.eps), norm.module.weight
        normed: Tensor = (
            (unit * (weight.float() + norm.offset)).to(x.dtype) if norm.offset else unit.to(x.dtype) * weight
        )
        return normed if residual is None else normed + residual

    def project(
        self,
        x: Tensor,
        linears: Sequence[Any],
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """residual + the linears of norm(x), side by side. With an activation their two halves are gate and up.

        The result may take the residual's place.
        """
        result = self.linears(self.norm(x, norm) if norm else x, linears)
        if activation:
            result = self.gate(result, activation)
        return result if residual is None else residual.add_(result)

    def linears(self, x: Tensor, linears: Sequence[Any]) -> Tensor:
        results = [functional.linear(x, each.weight, each.bias) if is_plain(each) else each(x) for each in linears]
        return torch.cat(results, 1) if len(results) > 1 else results[0]

    def gate(self, both: Tensor, activation: Activation) -> Tensor:
        gate, up = both.chunk(2, 1)
        return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")).mul_(up)

    def experts(self, x: Tensor, norm: Norm, moe: Moe) -> Tensor:
        """x + the chosen experts of norm(x)."""
        normed = self.norm(x, norm)
        _, shares, chosen = moe.router(normed)
        return x.add_(self.chosen_experts(normed, moe, chosen, shares))

    def chosen_experts(self, x: Tensor, moe: Moe, chosen: Tensor, shares: Tensor) -> Tensor:
        mixed: Tensor = moe.experts(x, chosen, shares)
        return mixed

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return torch.addcmul(heads * cos, torch.cat([-high, low], -1), sin)

    def split_heads(self, qkv: Tensor, attention: Attention, cos: Tensor, sin: Tensor) -> list[Tensor]:
        """Queries, keys and values as [batch, tokens, heads, width], for angles of [batch or 1, tokens, 1, width]."""
        heads = qkv.view(-1, cos.shape[1], attention.heads + 2 * attention.key_heads, attention.width)
        query, key, value = heads.split([attention.heads, attention.key_heads, attention.key_heads], 2)
        if attention.query_norm and attention.key_norm:
            query, key = self.norm(query, attention.query_norm), self.norm(key, attention.key_norm)
        return [self.rotate(query, cos, sin), self.rotate(key, cos, sin), value]

    def fill_cache(self, qkv: Tensor, attention: Attention, cache: LayerCache, lengths: Lengths) -> list[Tensor]:
        """Of prompts that are padded on the right. Gives what `split_heads` does."""
        width = len(qkv) // len(lengths.on_host)
        heads = self.split_heads(qkv, attention, cache.cos[None, :width, None], cache.sin[None, :width, None])
        for new, stored in zip(heads[1:], (cache.keys, cache.values), strict=True):
            if width <= cache.slots:
                stored[:, :, :width] = new.transpose(1, 2)
                continue
            for row, length in enumerate(lengths.on_host):
                first = max(length - cache.slots, 0)
                stored[row] = new[row, first : first + cache.slots].roll(first, 0).transpose(0, 1)
        return heads

    def attend_prompt(self, qkv: Tensor, attention: Attention, cache: LayerCache, lengths: Lengths) -> Tensor:
        """Padding on the right needs no mask, since no real token sees it."""
        query, key, value = (each.transpose(1, 2) for each in self.fill_cache(qkv, attention, cache, lengths))
        width, window = query.shape[2], attention.window
        has_band = window is not None and window < width
        # CUDA's kernel for masks and for fp32 takes no groups, and the one after it holds every score.
        if qkv.is_cuda and (has_band or qkv.dtype == torch.float32):
            key, value = (each.repeat_interleave(attention.heads // attention.key_heads, 1) for each in (key, value))
        options: dict[str, Any] = {"scale": attention.scale, "enable_gqa": key.shape[1] != query.shape[1]}
        with sdpa_kernel(WITHOUT_CUDNN) if qkv.is_cuda and (has_band or width < LEAST_CUDNN_TOKENS) else nullcontext():
            if window and has_band:
                mixed = _attend_in_band(query, key, value, window, options)
            else:
                mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, **options)
        return mixed.transpose(1, 2).reshape(len(qkv), -1)

    def attend_step(self, qkv: Tensor, attention: Attention, cache: LayerCache, lengths: Lengths) -> Tensor:
        positions = lengths.on_device
        cos, sin = (table.index_select(0, positions)[:, None, None] for table in (cache.cos, cache.sin))
        query, key, value = self.split_heads(qkv, attention, cos, sin)
        for new, stored in ((key, cache.keys), (value, cache.values)):
            self.store(stored, new.transpose(1, 2), positions % cache.slots)
        return self.attend_cache(query, attention, cache, lengths).reshape(len(qkv), -1)

    def store(self, stored: Tensor, new: Tensor, slots: Tensor) -> None:
        stored.scatter_(2, slots[:, None, None, None].expand_as(new), new)

    def attend_cache(self, query: Tensor, attention: Attention, cache: LayerCache, lengths: Lengths) -> Tensor:
        """The queries of a key head stand in for tokens, so that no key is repeated."""
        # A graph has fixed shapes, so there the mask does it all.
        may_vary = not self.device.is_accelerator
        filled = min(max(lengths.on_host) + 1, cache.slots) if may_vary else cache.slots
        mask = None
        if not may_vary or min(lengths.on_host) + 1 < filled:
            mask = (torch.arange(filled, device=query.device) <= lengths.on_device[:, None])[:, None, None]
        groups = query.reshape(len(query), attention.key_heads, -1, attention.width)
        keys, values = cache.keys[:, :, :filled], cache.values[:, :, :filled]
        return functional.scaled_dot_product_attention(groups, keys, values, mask, scale=attention.scale)


def _attend_in_band(query: Tensor, key: Tensor, value: Tensor, window: int, options: dict[str, Any]) -> Tensor:
    """Each block of queries with the keys that it can see, so that the work grows with the window."""
    width, block, parts = query.shape[2], max(window, LEAST_QUERY_BLOCK), []
    positions = torch.arange(width, device=query.device)
    for start in range(0, width, block):
        asking, seen = slice(start, start + block), slice(max(start - window, 0), start + block)
        distance = positions[asking, None] - positions[seen]
        inputs = (query[:, :, asking], key[:, :, seen], value[:, :, seen], (distance >= 0) & (distance < window))
        parts.append(functional.scaled_dot_product_attention(*inputs, **options))
    return torch.cat(parts, 2)
