"""Builds a model without the memory of its matrices, so that they can be sharded before they are filled."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


@contextmanager
def matrices_on_meta() -> Iterator[None]:
    """Vectors and buffers stay real. They are small, and only the model's own code knows their values."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        # Most are made by torch.empty, whose pages are never touched.
        return None if weight.is_meta or weight.dim() < 2 else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
