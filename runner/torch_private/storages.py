"""Memory that a tensor uses and does not own."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from runner.torch_private import find, on_first_use, serves
from runner.undo import UndoLog

PATHS = {
    "at_address": "torch._C:_construct_storage_from_data_pointer",
    "use_count": "torch._C:_storage_Use_Count",
    "free_in_place": "torch._C:_free_And_Remove_DeleterFn",
}
__getattr__ = on_first_use(globals(), PATHS)


@serves("CUDA graphs for the blocks of an optimized model", otherwise=False)
def can_lend() -> bool:
    return all(find(path) for path in (*PATHS.values(), "torch:UntypedStorage._share_cuda_"))


def identity(storage: UntypedStorage) -> int:
    """What `use_count` and `free_in_place` take."""
    return int(storage._cdata)


def watch_addresses(note: Callable[[UntypedStorage], None], undo: UndoLog) -> None:
    """`note` comes before each call that shows a tensor's memory to another stream, library or process."""

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(self, UntypedStorage):
                note(self)
            elif type(self) in (Tensor, torch.nn.Parameter) and self.layout is torch.strided:
                note(self.untyped_storage())
            return method(self, *args, **kwargs)

        return call

    for owner, name in ((Tensor, "record_stream"), (Tensor, "__dlpack__"), (UntypedStorage, "_share_cuda_")):
        undo.set_attribute(owner, name, watched(getattr(owner, name)))
    interface = "__cuda_array_interface__"
    undo.set_attribute(Tensor, interface, property(watched(getattr(Tensor, interface).fget)))
