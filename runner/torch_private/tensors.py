"""Private attributes of tensors and modules, and operators that have no public name."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from runner.torch_private import find, may_change, needed_for, on_first_use, optional, serves
from runner.undo import UndoLog

PATHS = {
    "version": "torch:Tensor._version",
    "sparse_indices": "torch:Tensor._indices",
    "sparse_values": "torch:Tensor._values",
    "scaled_mm": "torch:_scaled_mm",
    "int_mm": "torch:_int_mm",
    "foreach_mul_": "torch:_foreach_mul_",
    "foreach_copy_": "torch:_foreach_copy_",
    "update_loss_scale": "torch:ops.aten._amp_update_scale_.default",
    "run_backward": "torch.autograd:_engine_run_backward",
    "to_copy": "torch:ops.aten._to_copy.default",
    "unsafe_view": "torch:ops.aten._unsafe_view.default",
    "without_subclass_functions": "torch._C:DisableTorchFunctionSubclass",
    "make_wrapper": "torch:Tensor._make_wrapper_subclass",
    "compiled_call": "torch.nn:Module._compiled_call_impl",
}
__getattr__ = on_first_use(globals(), PATHS)


@serves("noticing a write that leaves an input's values as they were")
def version_of(tensor: torch.Tensor) -> int | None:
    """It grows with each write that torch sees."""
    return None if tensor.is_inference() else int(find(PATHS["version"]).__get__(tensor))


@needed_for("sparse tensors")
def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The public methods refuse a tensor that is not coalesced."""
    return find(PATHS["sparse_indices"])(tensor), find(PATHS["sparse_values"])(tensor)


@may_change()
def add_weight(module: torch.nn.Module, name: str, weight: Any) -> None:
    """`register_parameter` takes no plain tensor."""
    module._parameters[name] = weight


@serves("compiling the models that a whole training step calls", otherwise=False)
def can_redirect_calls() -> bool:
    find(PATHS["compiled_call"])
    return True


def redirect_calls(module: torch.nn.Module, call: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """Have `module(...)` go to `call`, as `Module.compile` does. Gives where it went before."""
    before, vars(module)["_compiled_call_impl"] = module._compiled_call_impl, call
    return before


@serves("logits that are computed only when they are read", otherwise=False)
def can_defer() -> bool:
    for name in ("to_copy", "unsafe_view", "without_subclass_functions", "make_wrapper"):
        find(PATHS[name])
    return True


def new_wrapper(kind: type, like: torch.Tensor, device: torch.device) -> Any:
    """A tensor of this subclass that holds no data."""
    return find(PATHS["make_wrapper"])(
        kind, like.shape, strides=like.stride(), storage_offset=like.storage_offset(), dtype=like.dtype, device=device
    )


@serves("our kernel for AdamW")
def wrap_fused_adamw(around: Callable[..., None], undo: UndoLog) -> None:
    """`around` gets the operator and its arguments. Dynamo traces the operator itself."""
    original = find("torch:_fused_adamw_")

    def step(*args: Any, **kwargs: Any) -> None:
        (original if torch.compiler.is_compiling() else partial(around, original))(*args, **kwargs)

    undo.set_attribute(torch, "_fused_adamw_", step)


@serves("CUDA graphs for the blocks of an optimized model", otherwise=False)
def saves_plainly() -> bool:
    """Whether a forward pass keeps its activations itself: no checkpoint is around it, and it is no recomputation."""
    top_hooks, current_task, _ = _engine_state()
    return top_hooks(True) is None and current_task() == -1


def keeps_graph() -> bool:
    """In a backward pass, its `retain_graph`."""
    return bool(_engine_state()[2]())


@cache
def _engine_state() -> list[Any]:
    names = ("_autograd._top_saved_tensors_default_hooks", "_current_graph_task_id")
    return [find(f"torch._C:{name}") for name in (*names, "_autograd._get_current_graph_task_keep_graph")]


def watch_backward(note: Callable[[bool], None], undo: UndoLog) -> None:
    """`note` learns of each backward pass, and whether it adds to `.grad`."""

    def watch(name: str, function: Callable[..., Any]) -> None:
        def watched(*args: Any, **kwargs: Any) -> Any:
            note(kwargs.get("accumulate_grad", name == "backward"))
            return function(*args, **kwargs)

        undo.set_attribute(torch.autograd, name, watched)

    with optional("noticing a backward pass whose function was imported by name"):
        watch("_engine_run_backward", find(PATHS["run_backward"]))
        return
    watch("backward", torch.autograd.backward)
    watch("grad", torch.autograd.grad)
