"""Copies of a step's inputs, for a step that writes to them."""

from collections.abc import Iterable

import torch

from runner.tensors import plain_parts


class SavedInputs:
    def __init__(self, tensors: Iterable[torch.Tensor], *, on_host: bool = False) -> None:
        parts = {id(part): part for tensor in tensors for part in plain_parts(tensor)}
        self._saved = [_Saved(part, on_host) for part in parts.values() if not part.is_meta]

    def __bool__(self) -> bool:
        return bool(self._saved)

    def copies(self) -> list[torch.Tensor]:
        return [saved.copy for saved in self._saved]

    def written(self) -> list[torch.Tensor]:
        return [saved.tensor for saved in self._saved if saved.was_written()]

    def keep_written(self) -> None:
        """Let go of the inputs that the calls so far have left alone."""
        self._saved = [saved for saved in self._saved if saved.was_written()]

    def restore(self) -> None:
        for saved in self._saved:
            saved.restore()


class _Saved:
    def __init__(self, tensor: torch.Tensor, on_host: bool) -> None:
        self.tensor, self._as_given, self._version = tensor, tensor.detach(), _version_of(tensor)
        self.copy = _unexpanded(self._as_given).to("cpu" if on_host else tensor.device, copy=True)

    def was_written(self) -> bool:
        # A Triton kernel, or a write through `.data`, leaves the version as it was.
        now = _unexpanded(self._as_given).to(self.copy.device)
        return _version_of(self.tensor) != self._version or not torch.equal(_bits(now), _bits(self.copy))

    def restore(self) -> None:
        with torch.inference_mode(self._as_given.is_inference()):
            _unexpanded(self._as_given).copy_(self.copy)
        if not self.tensor.is_set_to(self._as_given):  # as after `unsqueeze_`
            self.tensor.data = self._as_given


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Floats as integers, so that a NaN equals itself."""
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")) if tensor.is_floating_point() else tensor
