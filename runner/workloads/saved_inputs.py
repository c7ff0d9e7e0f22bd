"""Copies of a step's inputs, for a step that writes to them."""

from collections.abc import Iterable

import numpy
import torch

from runner.tensors import plain_parts
from runner.torch_private.tensors import version_of


class SavedInputs:
    def __init__(
        self, tensors: Iterable[torch.Tensor], originals: Iterable[torch.Tensor] | None = None, *, on_host: bool = False
    ) -> None:
        """`originals` hold the same values, and must until `keep_written`. Only what is written is then copied."""
        parts = _parts(tensors)
        pairs = zip(parts, parts if originals is None else _parts(originals), strict=True)
        self._saved = [_Saved(part, original, on_host) for part, original in pairs]

    def __bool__(self) -> bool:
        return bool(self._saved)

    def copies(self) -> list[torch.Tensor]:
        return [saved.copy for saved in self._saved]

    def written(self) -> list[torch.Tensor]:
        return [saved.tensor for saved in self._saved if saved.was_written()]

    def keep_written(self) -> None:
        """Let go of the inputs that the calls so far have left alone."""
        self._saved = [saved for saved in self._saved if saved.was_written()]
        for saved in self._saved:
            saved.own_the_copy()

    def restore(self) -> None:
        for saved in self._saved:
            saved.restore()


def _parts(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(part): part for tensor in tensors for part in plain_parts(tensor) if not part.is_meta}.values())


class _Saved:
    def __init__(self, tensor: torch.Tensor, original: torch.Tensor, on_host: bool) -> None:
        self.tensor, self._as_given, self._version = tensor, tensor.detach(), version_of(tensor)
        self.copy, self._is_lent, self._on_host = _unexpanded(original.detach()), True, on_host
        if original.untyped_storage() is tensor.untyped_storage():
            self.own_the_copy()

    def own_the_copy(self) -> None:
        if self._is_lent:
            self.copy, self._is_lent = self.copy.to("cpu" if self._on_host else self.copy.device, copy=True), False

    def was_written(self) -> bool:
        if version_of(self.tensor) != self._version or self.tensor.shape != self._as_given.shape:
            return True
        # A Triton kernel, or a write through `.data`, leaves the version as it was.
        return not _same_bits(_unexpanded(self._as_given).to(self.copy.device), self.copy)

    def restore(self) -> None:
        with torch.inference_mode(self._as_given.is_inference()):
            _unexpanded(self._as_given).copy_(self.copy)
        if not self.tensor.is_set_to(self._as_given):  # as after `unsqueeze_`
            self.tensor.data = self._as_given


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.is_complex() or one.is_quantized:
        return torch.equal(one, other)
    # As integers, so that a NaN equals itself. On a CPU, NumPy compares ten times as fast as torch.
    one, other = (each.view(getattr(torch, f"int{8 * each.itemsize}")) for each in (one, other))
    return numpy.array_equal(one.numpy(), other.numpy()) if one.is_cpu else torch.equal(one, other)
