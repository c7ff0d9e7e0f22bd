"""torch.distributed's functional collectives, its fake back end, and the operators below every collective."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.torch_private import find, may_change, on_first_use
from runner.undo import UndoLog

FUNCTIONAL = "torch:ops._c10d_functional"
PATHS = {
    "all_gather": f"{FUNCTIONAL}.all_gather_into_tensor.default",
    "reduce_scatter": f"{FUNCTIONAL}.reduce_scatter_tensor.default",
    "all_reduce": f"{FUNCTIONAL}.all_reduce.default",
    "all_to_all": f"{FUNCTIONAL}.all_to_all_single.default",
    "wait": f"{FUNCTIONAL}.wait_tensor.default",
    "derivatives": "torch.distributed._functional_collectives:all_gather_into_tensor_backward",
    "FakeStore": "torch.testing._internal.distributed.fake_pg:FakeStore",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
}
__getattr__ = on_first_use(globals(), PATHS)

OPERATORS = {
    "_allgather_base_": "all_gather",
    "allgather_into_tensor_coalesced_": "all_gather",
    "_reduce_scatter_base_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter",
    "alltoall_base_": "all_to_all",
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce",
    "broadcast_": "broadcast",
}
IN_PLACE = ("all_reduce", "broadcast")

Listener = Callable[[str, list[Tensor], list[Tensor], torch.distributed.ProcessGroup], None]
"""Gets a collective's name, its outputs, its inputs and its group, before the back end does."""

_listeners: list[Listener] = []


def listen(listener: Listener, undo: UndoLog) -> None:
    """Unlike a dispatch mode, this sees compiled code and DDP's reducer too, and slows no other operator."""
    if not _listeners:
        _add_kernels(undo)
    _listeners.append(listener)
    undo.defer("a listener to collectives", partial(_listeners.remove, listener))


@may_change()
def _add_kernels(undo: UndoLog) -> None:
    library = torch.library.Library("c10d", "IMPL")
    undo.defer("the kernels that listen to collectives", library._destroy)
    below = find("torch._C:_dispatch_keyset_full_after")(torch.DispatchKey.BackendSelect)

    def kernel(op: Any, name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        outputs, inputs, group = (args[0], *args[:2]) if name in IN_PLACE else args[:3]
        for listener in _listeners:
            listener(name, _listed(outputs), _listed(inputs), torch.distributed.ProcessGroup.unbox(group))
        return op.redispatch(keys & below, *args, **kwargs)

    for operator, name in OPERATORS.items():
        op = find(f"torch:ops.c10d.{operator}.default")
        library.impl(operator, partial(kernel, op, name), "BackendSelect", with_keyset=True)


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors
