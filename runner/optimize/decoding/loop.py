"""Our own loop over a model's layers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from runner.errors import InputError
from runner.optimize.decoding.base import Decoder, on_its_device
from runner.optimize.decoding.cache import LayerCache, Lengths, allocate
from runner.optimize.decoding.operators import Operators
from runner.optimize.decoding.structure import Mlp, Norm, Stack
from runner.profiles.marks import MARKED, work_of

PROMPT_TOKENS_AT_ONCE = 16384
"""Bounds the activations of a large batch. One prompt is never split."""


def left_padded_lengths(mask: Tensor) -> list[int] | None:
    """None if a row is empty, or has a gap or padding on the right."""
    kept = mask.cpu() != 0
    is_left_padded = kept[:, -1].all() and not (kept[:, :-1] & ~kept[:, 1:]).any()
    return kept.sum(1).tolist() if is_left_padded else None


class LoopDecoder(Decoder):
    @torch.no_grad()
    def __init__(self, stack: Stack, batch: int, capacity: int, for_prompts: Operators, for_steps: Operators) -> None:
        self.stack, self.batch, self.capacity, self.path = stack, batch, capacity, for_steps.name
        self._for_prompts, self._for_steps, self.where = for_prompts, for_steps, stack.device
        self._caches = allocate(stack, batch, capacity)
        self._tokens = torch.zeros(batch, dtype=torch.int64, device=stack.device)
        self._lengths = Lengths(torch.zeros_like(self._tokens), [0] * batch)
        self._logits = torch.empty(0)
        self._run: Callable[[], object] | None = None
        self._has_stepped = False

    @property
    def cache_tensors(self) -> list[Tensor]:
        return [tensor for cache in self._caches for tensor in (cache.keys, cache.values)]

    @on_its_device
    def prefill(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        batch, width = input_ids.shape
        lengths = [width] * batch if attention_mask is None else left_padded_lengths(attention_mask)
        if lengths is None:
            raise InputError("Each prompt needs a token, and padding only on its left.")
        self.require_room(batch, max(lengths))
        self._lengths.on_host, self._has_stepped = lengths, False
        on_device = self._lengths.on_device
        if min(lengths) == width:
            on_device.fill_(width)
        else:
            on_device.copy_(torch.tensor(lengths))
            columns = torch.arange(width, device=on_device.device) + (width - on_device)[:, None]
            input_ids = input_ids.gather(1, columns.clamp(max=width - 1))
        last, at_once = [], max(PROMPT_TOKENS_AT_ONCE // max(lengths), 1)
        for rows in (slice(first, first + at_once) for first in range(0, batch, at_once)):
            some = Lengths(on_device[rows], lengths[rows])
            ids, caches = input_ids[rows, : max(some.on_host)], [cache.of_sequences(rows) for cache in self._caches]
            hidden = self._layers(self._for_prompts, ids.flatten(), caches, some)
            ends = torch.arange(len(ids), device=ids.device) * ids.shape[1] + some.on_device - 1
            last.append(hidden.index_select(0, ends))
        return self._head(torch.cat(last))

    @on_its_device
    def step(self, tokens: Tensor) -> Tensor:
        self.require_room(len(tokens), max(self._lengths.on_host) + 1)
        self._tokens.copy_(tokens)
        # A graph's replay hides whose kernels it runs.
        (self._run if self._run and not MARKED.get() else self._step)()
        self._lengths.on_host = [length + 1 for length in self._lengths.on_host]
        self._has_stepped = True
        return self._logits

    def rewind(self) -> None:
        if self._has_stepped:
            self._lengths.on_device.sub_(1)
            self._lengths.on_host = [length - 1 for length in self._lengths.on_host]
            self._has_stepped = False

    @on_its_device
    def capture(self) -> None:
        self._run = self._for_steps.capture(self._step, self._lengths)
        self.has_graph = True

    def keys_and_values(self, layer: int, padding: Tensor, width: int) -> list[Tensor]:
        slots = self._caches[layer].slots
        index = ((torch.arange(width, device=padding.device) - padding[:, None]) % slots)[:, None, :, None]
        return [each.take_along_dim(index, 2) for each in self._caches[layer][:2]]

    def close(self) -> None:
        self._run, self._caches, self._logits = None, [], torch.empty(0)

    def _step(self) -> None:
        self._logits = self._head(self._layers(self._for_steps, self._tokens, self._caches, self._lengths))
        self._lengths.on_device.add_(1)

    def _layers(self, ops: Operators, tokens: Tensor, caches: list[LayerCache], lengths: Lengths) -> Tensor:
        def add(x: Tensor, branch: Tensor, linear: nn.Module, norm: Norm | None) -> Tensor:
            with work_of(linear):
                if norm:
                    return ops.norm(ops.project(branch, [linear]), norm, x)
                return ops.project(branch, [linear], residual=x)

        x: Tensor = self.stack.embedding(tokens)
        attend = ops.attend_step if ops.is_step else ops.attend_prompt
        for layer, cache in zip(self.stack.layers, caches, strict=True):
            attention, mlp = layer.attention, layer.mlp
            with work_of(*attention.inputs, attention.output):
                qkv = ops.project(x, attention.inputs, layer.before_attention)
                x = add(x, attend(qkv, attention, cache, lengths), attention.output, layer.after_attention)
            if isinstance(mlp, Mlp):
                with work_of(*mlp.inputs, mlp.output):
                    gated = ops.project(x, mlp.inputs, layer.before_mlp, mlp.activation)
                    x = add(x, gated, mlp.output, layer.after_mlp)
            else:
                with work_of(mlp.router, mlp.experts):
                    x = ops.experts(x, layer.before_mlp, mlp)
        return x

    def _head(self, x: Tensor) -> Tensor:
        with work_of(self.stack.head):
            logits, cap = self._for_steps.project(x, [self.stack.head], self.stack.norm), self.stack.logit_cap
            return logits if cap is None else torch.tanh(logits / cap) * cap
