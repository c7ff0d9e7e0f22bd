"""Private attributes of tensors and modules, and operators that have no public name."""

from collections.abc import Callable
from typing import Any

import torch

from runner.torch_private import attributes_required, find, on_first_use, optional
from runner.undo import UndoLog

PATHS = {
    "version": "torch:Tensor._version",
    "sparse_indices": "torch:Tensor._indices",
    "sparse_values": "torch:Tensor._values",
    "scaled_mm": "torch:_scaled_mm",
    "foreach_mul_": "torch:_foreach_mul_",
    "update_loss_scale": "torch:ops.aten._amp_update_scale_.default",
    "run_backward": "torch.autograd:_engine_run_backward",
    "compiled_call": "torch.nn:Module._compiled_call_impl",
}
__getattr__ = on_first_use(globals(), PATHS)


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write that torch sees."""
    with optional("noticing a write that leaves an input's values as they were"):
        return 0 if tensor.is_inference() else int(find(PATHS["version"]).__get__(tensor))
    return 0


@attributes_required()
def add_weight(module: torch.nn.Module, name: str, weight: Any) -> None:
    """`register_parameter` takes no plain tensor."""
    module._parameters[name] = weight


def can_redirect_calls() -> bool:
    with optional("compiling the models that a whole training step calls"):
        find(PATHS["compiled_call"])
        return True
    return False


def redirect_calls(module: torch.nn.Module, call: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """Have `module(...)` go to `call`, as `Module.compile` does. Gives where it went before."""
    before, vars(module)["_compiled_call_impl"] = module._compiled_call_impl, call
    return before


def watch_backward(note: Callable[[bool], None], undo: UndoLog) -> None:
    """`note` learns of each backward pass, and whether it adds to `.grad`."""
    run_backward = find(PATHS["run_backward"])

    def watched(*args: Any, accumulate_grad: bool, **kwargs: Any) -> Any:
        note(accumulate_grad)
        return run_backward(*args, accumulate_grad=accumulate_grad, **kwargs)

    undo.set_attribute(torch.autograd, "_engine_run_backward", watched)
