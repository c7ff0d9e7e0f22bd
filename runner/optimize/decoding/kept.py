"""The decoder that `model.generate` keeps between calls, for as long as it still stands for the model."""

from contextlib import suppress
from itertools import chain
from typing import Any

from torch import Tensor
from transformers import GenerationMixin

from runner.errors import OUT_OF_MEMORY, first_cause
from runner.optimize.decoding.base import Decoder
from runner.optimize.decoding.decoder import open_loop, open_static_cache
from runner.optimize.decoding.merging import merge_weights
from runner.optimize.decoding.static_cache import why_no_static_cache
from runner.optimize.decoding.structure import Stack, UnknownModelError, read_stack, why_touched
from runner.undo import UndoLog

CAPACITY_STEP = 256
FIRST_NEW_TOKENS = 1024
"""Most requests end long before their limit. The cache starts with room for this many, and doubles when it is full."""
KNOWN_PACKAGES = ("torch.", "transformers.", "runner.")


class NoDecoderError(Exception):
    """The model's own code must run, and the message says why."""


class KeptDecoder:
    """A graph reads the weights where they lie, so training needs no new one. Moved or replaced weights do."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._decoder: Decoder | None = None
        self._state: object = None
        self._stack: Stack | str = "it was not read yet"
        """Or why our loop cannot run the model."""
        self._refusal: str | None = None

    def prepare(self, undo: UndoLog) -> None:
        """Weights may move only now: later, a graph of the training step may hold their addresses."""
        with suppress(UnknownModelError):
            merge_weights(read_stack(self.model), undo)

    def close(self) -> None:
        if self._decoder:
            self._decoder.close()
        self._decoder = None

    def refresh(self) -> str | None:
        """Look at the model as it is now. Gives why its own code must run, if it must."""
        stack: Stack | str
        try:
            stack = read_stack(self.model)
        except UnknownModelError as unknown:
            stack = str(unknown)
        modules = list(self.model.modules())
        tensors = chain(self.model.parameters(), self.model.buffers())
        state = (stack, modules, [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in tensors])
        if state != self._state:
            self.close()
            self._state, self._stack = state, stack
            self._refusal = self._why_no_static_cache(stack) if isinstance(stack, str) else None
        elif self._decoder and self._decoder.has_graph and not all(map(_is_known, modules)):
            # Such as LoRA's linears: a graph would miss that an adapter was switched off.
            self.close()
        return self._refusal

    def _why_no_static_cache(self, unknown: str) -> str | None:
        """It pays only as a graph, which would skip hooks and whatever the model does between tokens."""
        prepares = type(self.model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation
        is_spread = any(weight.device != self.model.device for weight in self.model.parameters())
        cannot = prepares or is_spread or why_touched(self.model) or why_no_static_cache(self.model)
        return unknown if cannot or self.model.device.type == "cpu" else None

    def holding(self, ids: Tensor, most_tokens: int) -> Decoder:
        """A decoder with room for these tokens and some of those to come."""
        batch, tokens = ids.shape
        wanted = max(min(tokens + max(tokens, FIRST_NEW_TOKENS), most_tokens), tokens)
        if not (self._decoder and self._decoder.batch == batch and self._decoder.capacity >= wanted):
            self.close()
            self._decoder = self._open(batch, wanted + -wanted % CAPACITY_STEP)
        return self._decoder

    def _open(self, batch: int, capacity: int) -> Decoder:
        try:
            if isinstance(self._stack, Stack):
                return open_loop(self.model, self._stack, batch, capacity)
            decoder = open_static_cache(self.model, self._stack, batch, capacity)
        except Exception as error:
            # The model's own cache starts smaller, so it may fit. The next call may be smaller too.
            reason = "a static cache does not fit in memory" if OUT_OF_MEMORY.search(str(error)) else None
            self._refusal = None if reason else first_cause(error)
            raise NoDecoderError(reason or self._refusal) from error
        if not decoder.has_graph:
            self._refusal = decoder.reason
            raise NoDecoderError(self._refusal)
        return decoder


def _is_known(module: object) -> bool:
    return type(module).__module__.startswith(KNOWN_PACKAGES)
