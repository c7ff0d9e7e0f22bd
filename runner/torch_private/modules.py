"""What it takes to watch modules without changing what a compiler has made of them."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch

from runner.torch_private import find, may_change, options, serves
from runner.torch_private.operators import HOOK_TABLES
from runner.undo import UndoLog

REPLICATE = "_replicate_for_data_parallel"


class Parts:
    """The modules inside a module, for a look at each call that takes microseconds."""

    @may_change()
    def __init__(self, root: torch.nn.Module) -> None:
        every = list(root.modules())
        self._children = [module._modules for module in every]
        self._hooks = [getattr(module, table) for module in every[1:] for table in HOOK_TABLES]
        self._hooks += [find(f"torch.nn.modules.module:_global{table}") for table in HOOK_TABLES]
        self._inner, self._weights = every[1:], [module._parameters for module in every]
        self._seen = self._look()

    def _look(self) -> list[object]:
        children = [child for each in self._children for child in each.values()]
        forwards = [vars(module).get("forward") for module in self._inner]
        return [*children, *map(type, self._inner), *forwards, *(each.get("bias") is None for each in self._weights)]

    def are_unchanged(self) -> bool:
        return self._look() == self._seen

    def hooks(self) -> list[Callable[..., Any]]:
        return [hook for table in filter(None, self._hooks) for hook in table.values()]


@may_change()
def hide_gradient_hooks(tensors: Iterable[torch.Tensor], undo: UndoLog) -> None:
    """Autograd holds on to each tensor's table of hooks, so the table itself is emptied."""
    for table in filter(None, (tensor._backward_hooks for tensor in tensors)):
        undo.defer("the hooks of a weight", partial(table.update, dict(table)))
        table.clear()


@serves("noticing torch.func's transforms", otherwise=False)
def is_transforming() -> bool:
    return bool(_transforms_are_active()())


@cache
def _transforms_are_active() -> Callable[[], bool]:
    found: Callable[[], bool] = find("torch._C:_are_functorch_transforms_active")
    return found


@serves("noticing a profiler", otherwise=False)
def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def quick_range() -> Callable[[str], Any]:
    """Like `record_function`, which takes ten times as long and passes through the dispatcher."""
    found: Callable[[str], Any] = find("torch._C._profiler:_RecordFunctionFast")
    return found


@may_change()
def has_compiled() -> bool:
    return "torch._dynamo" in sys.modules and find("torch._dynamo.convert_frame:FRAME_COUNTER") > 0


@may_change()
def can_take_a_hook_unseen(module: torch.nn.Module) -> bool:
    """Dynamo guards on a module's hooks only where it had some, unless the user has asked for more."""
    return options.read("dynamo.skip_nnmodule_hook_guards") and not (module._forward_hooks or module._forward_pre_hooks)


@may_change()
def compiling_nothing() -> AbstractContextManager[object]:
    """Code that is compiled runs, and any other runs eagerly."""
    return torch.compiler.set_stance("eager_on_recompile") if "torch._dynamo" in sys.modules else nullcontext()


def has_inductor() -> bool:
    return "torch._inductor.codecache" in sys.modules


@may_change()
def line_maps() -> Mapping[str, Sequence[Any]]:
    """By each file that Inductor generated: where in it each operator begins, and the operators' stack traces."""
    return find("torch._inductor.codecache:PyCodeCache").linemaps if has_inductor() else {}
