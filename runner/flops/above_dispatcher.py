"""What a step on meta loses before the dispatcher sees it."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from runner.flops.calls import STATE
from runner.flops.values import Certainty, remember
from runner.flops.work import IGNORED_AUTOCAST
from runner.tensors import tensors_in
from runner.torch_private import dispatch


class MetaFunctions(TorchFunctionMode):
    """Keeps the numbers in `torch.tensor(data, device="meta")` and `x[:, [0, 2]]`, and notices an autocast.

    Any function mode turns torch's fused encoder paths off, so this one is only for work that is all on meta.
    """

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if dispatch.is_any_autocast_enabled() and STATE.tally:
            STATE.tally.notes[IGNORED_AUTOCAST] = None
        if function is torch.Tensor.__getitem__ and args[0].is_meta:
            args = args[0], tuple(map(_as_index, args[1])) if isinstance(args[1], tuple) else _as_index(args[1])
        result = function(*args, **(kwargs or {}))
        if function in (torch.tensor, torch.as_tensor) and result.is_meta and args and not tensors_in(args[0]):
            real = torch.tensor(args[0], dtype=result.dtype, device="cpu")
            remember(result, lambda: real, Certainty.EXACT)
        return result


def _as_index(index: Any) -> Any:
    is_positions = isinstance(index, list) and index and all(isinstance(each, int) for each in index)
    return torch.tensor(index, device="cpu") if is_positions else index
