"""Where a counted call is: in which phase and which module.

Both are read from the Python stack. Hooks on every module would cost more, and would lose their place when
checkpointing ends a forward pass early.
"""

import sys
import threading
from collections.abc import Iterator
from types import FrameType

import torch
import torch.utils.checkpoint

from runner.flops.work import Entry, Work

NO_MODULE = "(no module)"
MODULE_CALL = torch.nn.Module._call_impl.__code__
ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__
CHECKPOINT_FILE = torch.utils.checkpoint.__file__
OPTIMIZER_FILE = sys.modules[torch.optim.Optimizer.__module__].__file__


def _frames() -> Iterator[FrameType]:
    """The stack, innermost first, up to and with the frame of the backward pass that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = None if frame.f_code is ENGINE_CALL else frame.f_back


def is_recomputing() -> bool:
    """Whether this is forward work, done again inside a backward pass."""
    if torch._C._current_graph_task_id() == -1:
        return False
    for frame in _frames():
        if (code := frame.f_code) is MODULE_CALL or code.co_filename == CHECKPOINT_FILE:
            return True
    # Other checkpointers turn gradients on, as otherwise only `create_graph` does.
    return torch.is_grad_enabled() and not (code is ENGINE_CALL and frame.f_locals["args"][2])


def _modules() -> Iterator[torch.nn.Module]:
    return (frame.f_locals["self"] for frame in _frames() if frame.f_code is MODULE_CALL)


def is_probing_shapes() -> bool:
    """DTensor tries each operator on fake tensors of the global shape, before it runs it on the real shards."""
    return any(frame.f_code.co_filename.endswith("_sharding_prop.py") for frame in _frames())


class Locator:
    def __init__(self) -> None:
        self._paths: dict[int, tuple[str, torch.nn.Module]] = {}
        self._roots: dict[str, int] = {}
        self._node_owners: dict[int, dict[int, Entry]] = {}

    def locate(self, name: str, work: Work, dtype: str) -> Entry:
        """The call with its phase and its innermost module. Backward work belongs to the module that caused it."""
        node = torch._C._current_autograd_node()
        if node is not None and not is_recomputing():
            # Each thread numbers its own nodes.
            owners = self._node_owners.get(node._sequence_nr(), {})
            owner = owners.get(threading.get_ident()) or next(iter(owners.values()), None)
            return Entry(name, work, dtype, "backward", owner.module if owner else NO_MODULE, owner)
        module = next(_modules(), None)
        if node is not None:
            phase = "recompute"
        elif module is None and any(frame.f_code.co_filename == OPTIMIZER_FILE for frame in _frames()):
            phase = "optimizer"
        else:
            phase = "forward"
        entry = Entry(name, work, dtype, phase, NO_MODULE if module is None else self._path(module))
        # The call's node, or that of the autograd.Function around it, was the last one made.
        self.put_down_to(entry, [torch.autograd._get_sequence_nr() - 1])
        return entry

    def put_down_to(self, entry: Entry, node_numbers: list[int]) -> None:
        for number in node_numbers:
            self._node_owners.setdefault(number, {}).setdefault(threading.get_ident(), entry)

    def _path(self, innermost: torch.nn.Module) -> str:
        if id(innermost) not in self._paths:
            for module in reversed(list(_modules())):
                self._name_tree(module)
        return self._paths[id(innermost)][0]

    def _name_tree(self, root: torch.nn.Module) -> None:
        if id(root) in self._paths:
            return
        named = getattr(root, "_orig_mod", root)
        name = type(named).__name__
        seen = self._roots[name] = self._roots.get(name, 0) + 1
        prefix = name if seen == 1 else f"{name}#{seen}"
        for path, module in [(prefix, root), *named.named_modules(prefix=prefix)]:
            self._paths.setdefault(id(module), (path.replace("._orig_mod", ""), module))
