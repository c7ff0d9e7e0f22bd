"""What a decoder does, whichever code runs the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from runner.errors import InputError
from runner.tensors import bytes_of

Method = TypeVar("Method", bound=Callable[..., Any])


def on_its_device(method: Method) -> Method:
    """Kernels and graphs go to the current device, which need not be the model's."""

    @wraps(method)
    def run(self: "Decoder", *arguments: object, **options: object) -> object:
        api = torch.get_device_module(self.where)
        with torch.no_grad(), nullcontext() if self.where.type == "cpu" else api.device(self.where):
            return method(self, *arguments, **options)

    return cast(Method, run)


class Decoder(ABC):
    """A fixed number of sequences, each of up to `capacity` tokens. Logits are [batch, vocabulary]."""

    path: str
    """`triton`, `torch_npu` or `torch` for our own loop, else `static_cache`."""
    reason: str | None = None
    """Why no faster path runs."""
    has_graph: bool = False
    batch: int
    capacity: int
    where: torch.device

    @property
    @abstractmethod
    def cache_tensors(self) -> list[Tensor]: ...

    @property
    def cache_bytes(self) -> int:
        return bytes_of(self.cache_tensors)

    @abstractmethod
    def prefill(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Start afresh from prompts, which may be padded on the left. Gives the logits after their last token."""

    @abstractmethod
    def step(self, tokens: Tensor) -> Tensor:
        """Add a token to each sequence. Does not wait for the device. The next step may overwrite the logits."""

    @abstractmethod
    def rewind(self) -> None:
        """Take back the last step, if one was taken since the last prefill or rewind."""

    @abstractmethod
    def capture(self) -> None:
        """Make each step one device graph. Call it after a prefill, and prefill again."""

    @abstractmethod
    def keys_and_values(self, layer: int, padding: Tensor, width: int) -> list[Tensor]:
        """Copies of [batch, key heads, width, head width], with each sequence's `padding` on the left."""

    @abstractmethod
    def close(self) -> None:
        """Free the cache and the graph."""

    def require_room(self, batch: int, tokens: int) -> None:
        if batch != self.batch or not 0 < tokens <= self.capacity:
            raise InputError(
                f"This decoder holds {self.batch} sequences of 1 to {self.capacity} tokens, not {batch} of {tokens}."
            )
