"""Where a counted call is: in which phase and which module.

Both are read from the Python stack. Hooks on every module would cost more, and would lose their place when
checkpointing ends a forward pass early.
"""

import inspect
import sys
import threading
from collections.abc import Iterator
from types import FrameType

import torch
import torch.utils.checkpoint

from runner.flops.work import Entry, Work
from runner.torch_private import autograd, dispatch

NO_MODULE = "(no module)"
# Only public functions, with their documented parameters, are looked for.
MODULE_CALL = inspect.unwrap(torch.nn.Module.__call__).__code__
BACKWARD, GRAD = (inspect.unwrap(function).__code__ for function in (torch.autograd.backward, torch.autograd.grad))
CHECKPOINT_FILE = torch.utils.checkpoint.__file__
OPTIMIZER_FILE = sys.modules[torch.optim.Optimizer.__module__].__file__


class Engine:
    creates_graph = False
    """Of the backward pass that is running, for the engine's own threads, whose stack does not show it."""


def _frames() -> Iterator[FrameType]:
    """The stack, innermost first, up to and with the frame of the backward pass that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = None if frame.f_code is BACKWARD or frame.f_code is GRAD else frame.f_back


def is_recomputing() -> bool:
    """Whether this is forward work, done again inside a backward pass."""
    if autograd.current_task() == -1:
        return False
    for frame in _frames():
        if (code := frame.f_code) is MODULE_CALL or code.co_filename == CHECKPOINT_FILE:
            return True
    # Other checkpointers turn gradients on, as otherwise only `create_graph` does.
    creates_graph = frame.f_locals["create_graph"] if code is BACKWARD or code is GRAD else Engine.creates_graph
    return torch.is_grad_enabled() and not creates_graph


def _modules() -> Iterator[torch.nn.Module]:
    return (frame.f_locals[MODULE_CALL.co_varnames[0]] for frame in _frames() if frame.f_code is MODULE_CALL)


def is_probing_shapes() -> bool:
    """DTensor tries each operator on fake tensors of the global shape, before it runs it on the real shards."""
    return any(dispatch.is_dtensor_probing_shapes(frame.f_code) for frame in _frames())


class Locator:
    def __init__(self) -> None:
        self._paths: dict[int, tuple[str, torch.nn.Module]] = {}
        self._roots: dict[str, int] = {}
        self._node_owners: dict[int, dict[int, Entry]] = {}

    def locate(self, name: str, work: Work, dtype: str) -> Entry:
        """The call with its phase and its innermost module. Backward work belongs to the module that caused it."""
        node = autograd.current_node()
        if node is not None and not is_recomputing():
            # Each thread numbers its own nodes.
            owners = self._node_owners.get(autograd.number_of(node), {})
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
        self.put_down_to(entry, [autograd.next_node_number() - 1])
        return entry

    def module_here(self) -> str:
        module = next(_modules(), None)
        return NO_MODULE if module is None else self._path(module)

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
