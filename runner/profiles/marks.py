"""A range in the profile for each call of a module. It is for an untimed step, and leaves nothing behind."""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from runner.profiles.lines import marking_lines
from runner.profiles.owners import MODULE_RANGE, ModuleMap, Stack, common_path, range_name
from runner.reach import reachable
from runner.torch_private import modules as internals
from runner.torch_private import optional

WRAPPED = "_orig_mod"
MOST_MERGED = 3
FUNCTION = "(your function)"
"""A callable workload's own code, which we wrap in a module."""
MARKED: ContextVar[dict[nn.Module, str] | None] = ContextVar("marked", default=None)
"""The modules' paths, inside `marking`."""


def modules_of(holder: object) -> dict[nn.Module, str]:
    """Every module that can be reached from `holder`, with its path."""
    return paths_of(item for _, item in reachable(holder, closed=(nn.Module,)) if isinstance(item, nn.Module))


def paths_of(modules: Iterable[nn.Module]) -> dict[nn.Module, str]:
    """A model is named by its class. The paths in the largest one leave that name out, but before a number."""
    paths: dict[nn.Module, str] = {}
    for model in sorted(modules, key=lambda each: -sum(1 for _ in each.modules())):
        unwrapped = dict(model.named_children()).get(WRAPPED, model)
        name = FUNCTION if type(model).__module__.startswith("runner.workloads.") else type(unwrapped).__name__
        _name_tree(model, name, f"{name}." if paths or isinstance(unwrapped, nn.Sequential) else "", paths)
    return paths


def _name_tree(module: nn.Module, path: str, prefix: str, paths: dict[nn.Module, str]) -> None:
    if module in paths:
        return
    paths[module] = path
    children = dict(module.named_children())
    kinds = [type(child) for name, child in children.items() if name.isdigit()]
    is_repeated = len(set(kinds)) == 1 and (len(kinds) > 1 or isinstance(module, nn.ModuleList))
    for name, child in children.items():
        if name == WRAPPED:
            _name_tree(child, path, prefix, paths)
        else:
            inner = prefix + ("*" if is_repeated and name.isdigit() else name)
            _name_tree(child, inner, f"{inner}.", paths)


def map_of(paths: dict[nn.Module, str]) -> ModuleMap:
    found = ModuleMap(next(iter(paths.values()), None))
    for module, path in paths.items():
        if code := _code_of(type(module)):
            found.sources[path] = f"{code.co_filename}:{code.co_firstlineno}"
            for line in filter(None, {line for _, _, line in code.co_lines()}):
                found.by_line[code.co_filename, line].add(path)
        if "attention" in (name := type(module).__name__.lower()) or "attn" in name:
            found.attentions.add(path)
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            if not nn.parameter.is_lazy(weight) and weight.dim() == 2:
                found.by_weight[tuple(sorted(weight.shape))].add(path)
        for sizes in _merged_weights(module):
            found.by_merged_weight[sizes].add(path)
    return found


def _code_of(kind: type[nn.Module]) -> CodeType | None:
    return getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)


def _merged_weights(module: nn.Module) -> Iterator[tuple[int, ...]]:
    """A fusion may join the weights of linear layers that follow each other, as of queries, keys and values."""
    linears = [each for each in module.children() if isinstance(each, nn.Linear)][:MOST_MERGED]
    for end, last in enumerate(linears[1:], 2):
        if all(each.in_features == last.in_features for each in linears[:end]):
            yield tuple(sorted((sum(each.out_features for each in linears[:end]), last.in_features)))


@contextmanager
def marking(paths: dict[nn.Module, str]) -> Iterator[None]:
    """Compiled code runs as it is, so the modules inside it get no range. Nothing is compiled meanwhile."""
    with ExitStack() as stack:
        with optional("time by module"):
            watched, ranges = list(_watchable(paths)), _Ranges(internals.quick_range())
            if internals.has_compiled():
                watched = list(filter(internals.can_take_a_hook_unseen, watched))
            stack.enter_context(internals.compiling_nothing())
            for module in watched:
                stack.enter_context(module.register_forward_pre_hook(partial(ranges.begin, paths[module])))
                stack.enter_context(module.register_forward_hook(ranges.end, always_call=True))
            stack.callback(MARKED.reset, MARKED.set(paths))
        yield


def work_of(*modules: nn.Module) -> AbstractContextManager[object]:
    """For code that does these modules' work without calling them. The range is of the module that holds them all."""
    if not (paths := MARKED.get()) or not all(module in paths for module in modules):
        return nullcontext()
    name = range_name(MODULE_RANGE, common_path(paths[module] for module in modules))
    mark: AbstractContextManager[object] = internals.quick_range()(name)
    return mark


@contextmanager
def marking_in_a_job(paths: dict[nn.Module, str], stacks: dict[str, Stack]) -> Iterator[None]:
    """Its modules and its lines. A job may copy or save a module at any time, so none gets a hook of its own.

    Compiled code guards on the global hooks. Where there is any, the modules are marked as the lines are.
    """
    with ExitStack() as stack:
        with optional("time by module"):
            if internals.has_compiled():
                stack.enter_context(marking_lines(stacks, paths))
            else:
                ranges, by_id = _Ranges(internals.quick_range()), {id(each): path for each, path in paths.items()}

                def begin(module: nn.Module, inputs: object) -> None:
                    if path := by_id.get(id(module)):
                        ranges.begin(path, module, inputs)

                stack.enter_context(internals.compiling_nothing())
                stack.enter_context(register_module_forward_pre_hook(begin))
                stack.enter_context(register_module_forward_hook(ranges.end, always_call=True))
                stack.enter_context(marking_lines(stacks))
        yield


def _watchable(paths: dict[nn.Module, str]) -> Iterator[nn.Module]:
    # Any hook inside such a layer turns its fused inference kernel off.
    fast = (each for each in paths if isinstance(each, nn.TransformerEncoderLayer) and not each.training)
    left_alone = {inner for each in fast for inner in each.modules()}
    return (each for each in paths if each not in left_alone and not isinstance(each, torch.jit.ScriptModule))


class _Ranges(threading.local):
    def __init__(self, new_range: Callable[[str], Any]) -> None:
        self._new_range = new_range
        self._open: list[tuple[nn.Module, Any]] = []

    def begin(self, path: str, module: nn.Module, _: object) -> None:
        self._open.append((module, mark := self._new_range(range_name(MODULE_RANGE, path))))
        mark.__enter__()

    def end(self, module: nn.Module, *_: object) -> None:
        if self._open and self._open[-1][0] is module:
            self._open.pop()[1].__exit__(None, None, None)
