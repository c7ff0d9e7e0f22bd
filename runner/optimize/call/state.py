"""Has Adam make its state in one piece of memory.

Left alone, the state fills the gaps between the first step's gradients. The gaps that those leave later are of no use
to CUDA graphs, which have a pool of their own, and cannot be given back either.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from runner.optimize.compile.chain import free_blocks
from runner.optimize.compile.replays import why_no_room
from runner.undo import UndoLog

MOMENTS = 2


def keep_state_together(owns: Callable[[Tensor], bool], undo: UndoLog) -> None:
    plugs: list[Tensor] = []

    def before(optimizer: Optimizer, *_: Any) -> None:
        if optimizer.state or not isinstance(optimizer, Adam | AdamW) or torch.compiler.is_compiling():
            return
        weights = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        if not (weights and all(each.is_cuda and owns(each) and _is_plain(each.grad) for each in weights)):
            return
        device = weights[0].device
        if torch.cuda.is_current_stream_capturing() or why_no_room(device):
            return
        torch.cuda.empty_cache()
        grads = {each.grad.untyped_storage().data_ptr() for each in weights}
        gaps = free_blocks(lambda segment: any(block["address"] in grads for block in segment["blocks"]))
        with suppress(torch.OutOfMemoryError):
            plugs.extend(torch.empty(size, dtype=torch.uint8, device=device) for size in gaps)
            # The allocator keeps this when it is freed, and cuts the state from it.
            torch.empty(MOMENTS * sum(each.nbytes for each in weights), dtype=torch.uint8, device=device)

    undo.enter(register_optimizer_step_pre_hook(before))
    undo.enter(register_optimizer_step_post_hook(lambda *_: plugs.clear()))


def _is_plain(grad: Tensor) -> bool:
    return type(grad) is Tensor and not grad.is_sparse
