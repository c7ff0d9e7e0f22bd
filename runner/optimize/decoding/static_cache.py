"""For a model that our loop does not know: its own forward, on transformers' static cache."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

from runner.devices.base import Device
from runner.errors import first_cause
from runner.optimize.decoding.base import Decoder, on_its_device


def cache_name(takes_it: Callable[..., Any]) -> str | None:
    """What a function of this transformers calls the KV cache."""
    return next(filter(inspect.signature(takes_it).parameters.__contains__, ("past_key_values", "cache")), None)


def why_no_static_cache(model: Any) -> str | None:
    name = type(model).__name__
    if not getattr(model, "can_generate", bool)() or model.config.is_encoder_decoder:
        return f"{name} is not a decoder-only language model"
    if not model._can_compile_fullgraph or not cache_name(model.forward):
        return f"transformers has no static cache for {name}"
    try:
        kinds = {type(layer) for layer in StaticCache(model.config, 1).layers}
    except Exception as error:
        return f"transformers has no static cache for {name} ({first_cause(error)})"
    return None if kinds <= {StaticLayer, StaticSlidingWindowLayer} else f"{name} keeps more than keys and values"


class _ScalarsWithoutCopies(TorchFunctionMode):
    """transformers' mask for eager attention copies a 0 from the host, which no graph can capture."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_scalar = func is torch.tensor and len(args) == 1 and isinstance(args[0], int | float)
        return torch.full((), *args, **kwargs or {}) if is_scalar else func(*args, **kwargs or {})


class StaticCacheDecoder(Decoder):
    path = "static_cache"

    def __init__(self, model: Any, batch: int, capacity: int, device: Device) -> None:
        self.model, self.batch, self.capacity, self._device = model, batch, capacity, device
        self.where, self._cache = model.device, StaticCache(model.config, capacity)
        # transformers' sliding layer counts on the host, which a graph would not repeat. The masks keep the window.
        self._cache.layers = [StaticLayer(capacity) for _ in self._cache.layers]
        self._tokens = torch.zeros(batch, 1, dtype=torch.int64, device=model.device)
        self._positions, self._slot = torch.zeros_like(self._tokens), self._tokens.new_zeros(1)
        self._mask = self._tokens.new_ones(batch, capacity)
        self._accepted = inspect.signature(model.forward).parameters
        self._logits = torch.empty(0)
        self._run: Callable[[], object] | None = None
        self._length, self._has_stepped = 0, False

    @property
    def cache_tensors(self) -> list[Tensor]:
        layers = [layer for layer in self._cache.layers if layer.is_initialized]
        return [tensor for layer in layers for tensor in (layer.keys, layer.values)]

    @on_its_device
    def prefill(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        batch, width = input_ids.shape
        self.require_room(batch, width)
        self._cache.reset()
        self._mask.fill_(1)
        if attention_mask is not None:
            self._mask[:, :width] = attention_mask
        positions = (self._mask[:, :width].cumsum(1) - 1).clamp(min=0)
        self._positions.copy_(positions[:, -1:] + 1)
        self._slot.fill_(width)
        self._length, self._has_stepped = width, False
        return self._forward(input_ids, positions, torch.arange(width, device=input_ids.device))

    @on_its_device
    def step(self, tokens: Tensor) -> Tensor:
        self.require_room(len(tokens), self._length + 1)
        self._tokens.copy_(tokens[:, None])
        (self._run or self._step)()
        self._length, self._has_stepped = self._length + 1, True
        return self._logits

    def rewind(self) -> None:
        if self._has_stepped:
            counts = [getattr(layer, "cumulative_length", None) for layer in self._cache.layers]
            for count in (self._positions, self._slot, *(each for each in counts if isinstance(each, Tensor))):
                count.sub_(1)
            self._length, self._has_stepped = self._length - 1, False

    @on_its_device
    def capture(self) -> None:
        with _ScalarsWithoutCopies():
            self._run = self._device.capture_graph(self._step)
        self.has_graph = True

    def keys_and_values(self, layer: int, padding: Tensor, width: int) -> list[Tensor]:
        return [
            each[:, :, :width].clone() for each in (self._cache.layers[layer].keys, self._cache.layers[layer].values)
        ]

    def close(self) -> None:
        self._run, self._cache.layers, self._logits = None, [], torch.empty(0)

    def _step(self) -> None:
        self._logits = self._forward(self._tokens, self._positions, self._slot)
        self._positions.add_(1)
        self._slot.add_(1)

    def _forward(self, input_ids: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        inputs = {"attention_mask": self._mask, "position_ids": positions, "cache_position": slots, "logits_to_keep": 1}
        inputs |= {"past_key_values": self._cache, "cache": self._cache, "use_cache": True}
        taken = {name: value for name, value in inputs.items() if name in self._accepted}
        # Compiled parts of the model would compile again for this cache, and may hold graphs of their own.
        with torch.compiler.set_stance("force_eager"):
            logits: Tensor = self.model(input_ids, **taken).logits[:, -1]
        return logits
