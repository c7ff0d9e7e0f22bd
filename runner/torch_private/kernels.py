"""The operators among which an accelerator's composites choose."""

import torch

from runner.torch_private import dispatch, find, on_first_use

ATTENTION = "torch:ops.aten._scaled_dot_product_{}.default"
PATHS = {
    "flash_attention": ATTENTION.format("flash_attention"),
    "efficient_attention": ATTENTION.format("efficient_attention"),
    "plain_attention": ATTENTION.format("attention_math"),
}
__getattr__ = on_first_use(globals(), PATHS)


def is_autocast_on_cuda(op: dispatch.OpOverload) -> bool:
    key = find("torch._C:DispatchKey.AutocastCUDA")
    return bool(dispatch.has_kernel(op.name()) and dispatch.has_kernel_for_key(op.name(), key))


def can_wrap(op: dispatch.OpOverload) -> bool:
    """Whether `dispatch.composites_kernel` gives a kernel that makes the operator's gradient."""
    return hasattr(torch.library, "get_kernel") or bool(dispatch.has_kernel_for_key(op.name(), dispatch.COMPOSITE))


def is_view(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "_base", None) is not None
