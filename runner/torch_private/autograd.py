"""The autograd engine's state, and checkpointing."""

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
    "apply_checkpointing": f"{WRAPPERS}:apply_activation_checkpointing",
}
__getattr__ = on_first_use(globals(), PATHS)


def number_of(node: Any) -> int:
    return int(node._sequence_nr())
