"""What this stage needs of torch that torch does not make public."""

from typing import Any

import torch

from runner.undo import ABSENT, UndoLog


def operator_names() -> set[str]:
    return set(torch._C._dispatch_get_all_op_names())


def is_operator(value: object) -> bool:
    return isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket | torch.library.CustomOpDef)


def in_dispatch_mode() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def dispatch_key(device: str) -> str:
    return str(torch._C._dispatch_key_for_device(torch.device(device).type))


def is_composite(overload: Any) -> bool:
    return bool(overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def open_library(namespace: str, kind: str, undo: UndoLog) -> torch.library.Library:
    library = torch.library.Library(namespace, kind)
    # Nothing else frees a name at a known moment.
    undo.defer(f"ops in {namespace}", library._destroy)
    return library


def inductor_tables() -> list[dict[Any, Any]]:
    """Its lowerings, then its decompositions."""
    from torch._inductor import decomposition, lowering

    return [lowering.lowerings, decomposition.decompositions, decomposition.fast_random_decomps()]


def keep_from_inductor(overload: Any, undo: UndoLog) -> None:
    """Have compiled code call the operator, where Inductor would write its own kernel for it."""
    from torch._inductor.lowering import fallback_handler

    lowerings, *decompositions = inductor_tables()
    undo.set_item(lowerings, overload, fallback_handler(overload, add_to_fallback_set=False))
    for table in decompositions:
        undo.set_item(table, overload, ABSENT)
