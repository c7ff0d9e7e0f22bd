"""Registering and replacing operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from runner.torch_private import dispatch, find, may_change, process, serves
from runner.undo import ABSENT, UndoLog

OVERLOAD, PACKET = type(torch.ops.aten.add.Tensor), type(torch.ops.aten.add)
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def operator_name(target: Any) -> str | None:
    """`namespace::name`, if this is a registered operator."""
    packet = target.overloadpacket if isinstance(target, OVERLOAD) else target
    return str(packet).replace(".", "::", 1) if isinstance(packet, PACKET) else None


def is_operator(value: object) -> bool:
    return isinstance(value, OVERLOAD | PACKET | torch.library.CustomOpDef)


@may_change()
def arguments_of(overload: Any) -> list[Any]:
    return list(dispatch.schema_of(overload).arguments)


@serves("the direct form of an op that has two", otherwise=lambda: 1)
def mode_counter() -> Callable[[], int]:
    """Gives the function that tells how many dispatch modes are on."""
    counter: Callable[[], int] = process.dispatch_modes
    return counter


@serves("fusing layers", otherwise=True)
def has_hooks(module: torch.nn.Module) -> bool:
    return any(getattr(module, table) for table in HOOK_TABLES)


@may_change()
def dispatch_key(device: str) -> str:
    return str(find("torch._C:_dispatch_key_for_device")(torch.device(device).type))


def open_library(namespace: str, kind: str, undo: UndoLog) -> torch.library.Library:
    library = torch.library.Library(namespace, kind)
    undo.defer(f"ops in {namespace}", partial(_destroy, library))
    return library


@serves("removing custom ops at once")
def _destroy(library: torch.library.Library) -> None:
    """Without it, torch frees the names once the library is collected."""
    find("torch.library:Library._destroy")(library)


def require_overriding() -> None:
    """All that replacing an aten kernel needs. It imports Inductor's tables."""
    find("torch.library:get_kernel")
    dispatch_key("cpu")
    with UndoLog() as undo:
        keep_from_inductor(torch.ops.aten.sin.default, undo)


@may_change()
def keep_from_inductor(overload: Any, undo: UndoLog) -> None:
    """Have compiled code call the operator, where Inductor would write its own kernel for it."""
    lowerings = find("torch._inductor.lowering:lowerings")
    decompositions = find("torch._inductor.decomposition:decompositions")
    call_it = find("torch._inductor.lowering:fallback_handler")(overload, add_to_fallback_set=False)
    undo.set_item(lowerings, overload, call_it)
    for table in (decompositions, find("torch._inductor.decomposition:fast_random_decomps")()):
        undo.set_item(table, overload, ABSENT)
