"""The autograd engine's state, and checkpointing."""

from collections.abc import Iterable
from typing import Any

from runner.torch_private import on_first_use

WRAPPERS = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
PATHS = {
    "current_node": "torch._C:_current_autograd_node",
    "current_task": "torch._C:_current_graph_task_id",
    "will_execute": "torch._C:_will_engine_execute_node",
    "next_node_number": "torch.autograd:_get_sequence_nr",
    "StopRecomputation": "torch.utils.checkpoint:_StopRecomputationError",
    "CheckpointWrapper": f"{WRAPPERS}:CheckpointWrapper",
    "checkpoint_wrapper": f"{WRAPPERS}:checkpoint_wrapper",
    "apply_checkpointing": f"{WRAPPERS}:apply_activation_checkpointing",
}
__getattr__ = on_first_use(globals(), PATHS)


def replays_attention(modes: Iterable[object]) -> bool:
    """Whether one of these is a selective checkpoint's recomputation, which has kept the results of attention."""
    replays = (mode for mode in modes if type(mode).__name__ == "_CachedTorchDispatchMode")
    return any("attention" in str(op) for mode in replays for op in getattr(mode, "storage", ()))


def number_of(node: Any) -> int:
    return int(node._sequence_nr())
