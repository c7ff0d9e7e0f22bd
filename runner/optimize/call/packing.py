"""Spares a transformers model its search for packed documents in positions that it has numbered itself.

The search reads its answer on the host, so the device runs dry once a step. With a KV cache the model skips it too.
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.optimize.stand_ins import stand_in
from runner.undo import UndoLog

SEARCH = "find_packed_sequence_indices"

_has_own_positions = ContextVar("has_own_positions", default=False)


def skip_needless_search(model: nn.Module, undo: UndoLog) -> None:
    masking = sys.modules.get("transformers.masking_utils")
    for module in filter(_makes_a_causal_mask, model.modules()) if hasattr(masking, SEARCH) else ():
        stand_in(module, partial(_forward, masking, module, module.forward), undo)


def _makes_a_causal_mask(module: nn.Module) -> bool:
    """A user's own forward may find the documents by their tokens."""
    forward = type(module).forward
    if not forward.__module__.startswith("transformers.models."):
        return False
    code = inspect.unwrap(forward).__code__
    return "create_causal_mask" in code.co_names and "position_ids" in code.co_varnames[: code.co_argcount]


def _forward(masking: Any, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not module.training:
        return forward(*args, **kwargs)
    # Another thread's call may be under way, so the replacement asks whose call it serves.
    search = getattr(masking, SEARCH)
    search = search.args[0] if getattr(search, "func", None) is _search else search
    token = _has_own_positions.set(len(args) <= 1 and kwargs.get("position_ids") is None)
    setattr(masking, SEARCH, partial(_search, search))
    try:
        return forward(*args, **kwargs)
    finally:
        setattr(masking, SEARCH, search)
        _has_own_positions.reset(token)


def _search(search: Callable[[Tensor], Tensor | None], position_ids: Tensor) -> Tensor | None:
    return None if not torch.compiler.is_compiling() and _has_own_positions.get() else search(position_ids)
